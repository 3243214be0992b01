"""Tensor-parallel training and decoding, beside hand-written Megatron code and DTensor."""

import copy
import functools

import torch
import torch.distributed as dist
from llama import COLUMNS, HEAD, PLAN, ROWS, Decoder, by_hand
from measure import Step, check_agreement, race, report, start
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwright as sw

#: Width, layers, the length of each of two samples, and turns. The last has the width of Llama 3.2 1B.
SIZES = [(256, 4, 32, 25), (832, 4, 32, 25), (2048, 2, 128, 7)]


def contenders(width: int, layers: int, mesh: DeviceMesh) -> dict[str, nn.Module]:
    whole = Decoder(width, layers).to(mesh.device_type)
    styles = {
        f"layers.*.{name}": ColwiseParallel() if name in COLUMNS else RowwiseParallel()
        for name in COLUMNS + ROWS
    }
    shared = dist.new_group(backend="shardwright")
    torch.compiler.reset()  # Otherwise the second width would make all sizes symbolic.
    return {
        "by hand on gloo": by_hand(whole),
        "by hand on gloo, compiled": torch.compile(by_hand(whole), dynamic=False, fullgraph=True),
        "by hand": by_hand(whole, shared),
        "by hand, compiled": torch.compile(by_hand(whole, shared), dynamic=False, fullgraph=True),
        "shardwright": sw.parallelize(copy.deepcopy(whole), mesh, PLAN),
        "compiled": sw.compile(sw.parallelize(copy.deepcopy(whole), mesh, PLAN), fullgraph=True),
        "DTensor": parallelize_module(copy.deepcopy(whole), DeviceMesh.from_group(shared, "cpu"), styles),
    }


def trainer(model: nn.Module, batch: Tensor) -> Step:
    # A fused step cannot mix DTensors with plain tensors, so each kind gets its own.
    kinds = sorted({type(p) for p in model.parameters()}, key=str)
    optimizers = [
        torch.optim.AdamW([p for p in model.parameters() if type(p) is kind], 1e-4, fused=True)
        for kind in kinds
    ]

    def step() -> Tensor:
        loss = sw.full(model(batch)).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


@torch.no_grad()
def decode(model: nn.Module, token: Tensor) -> Tensor:
    return sw.full(model(token))


def main() -> None:
    mesh = start("cpu")
    for least, layers, length, turns in SIZES:
        width = least + -least % (HEAD * mesh.size())  # The peers need equally many heads on each rank.
        models = contenders(width, layers, mesh)
        batch, token = (torch.randn(*shape, width).to(mesh.device_type) for shape in ((2, length), (1, 1)))
        workloads: dict[str, tuple[dict[str, Step], int]] = {
            "decoding": (
                {name: functools.partial(decode, model, token) for name, model in models.items()},
                10,
            ),
            "training": ({name: trainer(model, batch) for name, model in models.items()}, 2),
        }
        for workload, (steps, repeats) in workloads.items():
            check_agreement(steps)
            seconds = race(steps, repeats, turns=turns)
            for peer in (name for name in steps if name.startswith("by hand")):
                report(f"Llama of width {width}, {workload}", seconds, peer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
