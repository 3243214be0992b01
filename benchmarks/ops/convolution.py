"""A convolutional training step split by height, beside the same step in one single-threaded process.

torchrun --nproc-per-node 4 benchmarks/ops/convolution.py
"""

import argparse
import copy
import itertools
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import shardwright as sw


def network(width: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    down = [*block(3, width), *block(width, width), nn.MaxPool2d(2), *block(width, 2 * width)]
    up = [*block(2 * width, 2 * width), nn.ConvTranspose2d(2 * width, width, 2, 2), *block(width, width)]
    return nn.Sequential(*down, *up, nn.Conv2d(width, 3, 1))


def trainer(model: nn.Module, images: Tensor) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> float:
        loss = F.mse_loss(model(images), images)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def peak_bytes(step: Callable[[], float], model: nn.Module, images: Tensor) -> int:
    """The most tensor memory that is live during a step, from the profiler's record of each allocation."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)) + sum(sw.local(t).nbytes for t in (images, *model.parameters()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--side", type=int, default=384)
    parser.add_argument("--width", type=int, default=48)
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh = sw.mesh(height=-1)
    first = dist.get_rank() == 0

    model = network(options.width).to(mesh.device_type)
    images = torch.randn(1, 3, options.side, options.side).to(mesh.device_type)
    setups = {
        "one device": (model, images),
        "split": (sw.parallelize(copy.deepcopy(model), mesh), sw.shard(images, mesh, "S2")),
    }
    steps = {name: trainer(*setup) for name, setup in setups.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    losses = {}
    for _, (name, step) in itertools.product(range(options.turns + 1), steps.items()):
        dist.barrier()
        if first or name == "split":
            start = time.perf_counter()
            losses[name] = step()
            seconds[name].append(time.perf_counter() - start)

    peak = torch.tensor(peak_bytes(steps["split"], *setups["split"]))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if first:
        torch.testing.assert_close(losses["split"], losses["one device"], rtol=1e-3, atol=0)
        alone, split = (statistics.median(times[1:]) for times in seconds.values())
        share = peak.item() / peak_bytes(steps["one device"], *setups["one device"])
        print(
            json.dumps({"ranks": mesh.size(), "seconds": split, "speed-up": alone / split, "memory": share})
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
