"""A convolutional training step split by height, beside the same step in one single-threaded process."""

import argparse
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import Step, check_agreement, on_first_rank, peak_bytes, race, report, start
from torch import Tensor, nn

import shardwright as sw

SIDE, WIDTH = 384, 48


def network(width: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    down = [*block(3, width), *block(width, width), nn.MaxPool2d(2), *block(width, 2 * width)]
    up = [*block(2 * width, 2 * width), nn.ConvTranspose2d(2 * width, width, 2, 2), *block(width, width)]
    return nn.Sequential(*down, *up, nn.Conv2d(width, 3, 1))


def trainer(model: nn.Module, images: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> float:
        loss = F.mse_loss(model(images), images)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    options = parser.parse_args()
    mesh = start()
    model = network(WIDTH).to(mesh.device_type)
    images = torch.randn(1, 3, SIDE, SIDE).to(mesh.device_type)
    steps = {
        "one device": on_first_rank(trainer(model, images)),
        "shardwright": trainer(sw.parallelize(copy.deepcopy(model), mesh), sw.shard(images, mesh, "S2")),
    }
    check_agreement(steps)
    workload = f"Convolutions split by height on {mesh.size()} ranks"
    if options.what == "time":
        report(f"{workload}, step", race(steps, turns=7), "one device")
    else:
        peaks = {name: peak_bytes(step, [images, *model.parameters()]) for name, step in steps.items()}
        report(f"{workload}, peak memory", peaks, "one device", "B")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
