"""The cost of one operator call on 8 x 8 tensors, beside DTensor and the plain call on the pieces."""

import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import Step, race, report, start
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardwright as sw


def workloads(shard: Callable[[Tensor, object], Tensor]) -> dict[str, tuple[Step, int]]:
    def make(placement: object, *shape: int) -> Tensor:
        return shard(torch.randn(shape), placement)

    rows, whole, bias = make(Shard(0), 8, 8), make(Replicate(), 8, 8), make(Shard(0), 8)
    weight, seed = make(Shard(0), 8, 8).requires_grad_(), make(Shard(1), 8, 8)
    unseen = iter([make(Shard(0), 8, width) for width in range(9, 100)])
    return {
        "add": (lambda: rows + rows, 500),
        "mm": (lambda: rows @ whole, 500),
        "view": (lambda: rows.view(-1, 2, 4), 500),
        "linear": (lambda: F.linear(whole, rows, bias), 500),
        "linear, backward": (lambda: torch.autograd.grad(F.linear(whole, weight, bias), weight, seed), 100),
        "two calls at a new shape": (lambda: next(unseen).mul(2).sum(1), 5),
    }


def main() -> None:
    mesh = start()
    device = mesh.device_type
    contenders = {
        "plain": workloads(lambda t, p: sw.local(sw.shard(t.to(device), mesh, [p])).clone()),
        "shardwright": workloads(lambda t, p: sw.shard(t.to(device), mesh, [p])),
        "DTensor": workloads(lambda t, p: distribute_tensor(t.to(device), mesh, [p], src_data_rank=None)),
    }
    results = {
        workload: race({name: calls[workload][0] for name, calls in contenders.items()}, repeats)
        for workload, (_, repeats) in contenders["plain"].items()
    }
    *warm, cold = results.items()
    mean = {name: statistics.geometric_mean(figures[name] for _, figures in warm) for name in contenders}
    for workload, figures in [*warm, ("geometric mean of these five", mean), cold]:
        report(f"Operator: {workload}", figures, "plain")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
