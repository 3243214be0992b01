"""What one steady training step asks of simulated GPUs, beside Megatron-style code, DDP and FSDP2.

tests/simgpu/run --gpus 4 -- torchrun --nproc-per-node 4 benchmarks/gpu/counts.py
"""

import gc
import warnings
from collections.abc import Callable

import simgpu
import torch
import torch.distributed as dist
from contenders import SMALL, Contenders, Trainer
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw

LIMIT = 1.05
#: DDP times its first ten steps, and waits for the GPU to do so.
STEPS, DDP_STEPS = 4, 12
Figures = dict[str, int]


def count(make: Callable[[], Trainer], steps: int) -> tuple[Figures, list[float]]:
    """The last step's figures on the busiest rank, and each step's loss."""
    gc.collect()
    before, step, losses = torch.cuda.memory_allocated(), make(), []
    gc.collect()
    for _ in range(steps):
        torch.cuda.reset_peak_memory_stats()
        with simgpu.counting() as counts:
            loss = step()
        losses.append(loss.item())
    figures = {
        "host waits": counts.total_of("sync."),
        "NCCL launches": counts["nccl.launches"],
        "kernels": counts.total_of("kernel.") + counts["copy.d2d"],
        "bytes sent": counts.total_of("bytes.nccl."),
        "bytes copied": counts["bytes.copied"],
        "peak memory": torch.cuda.max_memory_allocated() - before,
        "overlapped": counts["overlapped.launches"],
    }
    most = torch.tensor(list(figures.values()), device="cuda")
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return dict(zip(figures, most.tolist(), strict=True)), losses


def measure(mesh: DeviceMesh) -> dict[str, dict[str, Figures]]:
    results: dict[str, dict[str, Figures]] = {}
    for strategy, contenders in Contenders(mesh, SMALL).strategies().items():
        counted = {
            name: count(make, DDP_STEPS if name == "DDP" else STEPS) for name, make in contenders.items()
        }
        expected = next(iter(counted.values()))[1][:STEPS]
        for name, (_, losses) in counted.items():
            torch.testing.assert_close(losses[:STEPS], expected, rtol=2e-3, atol=0, msg=f"{name}: ".__add__)
        results[strategy] = {name: figures for name, (figures, _) in counted.items()}
    return results


def misses(results: dict[str, dict[str, Figures]]) -> list[str]:
    return [
        f"{strategy}, {name}: {value} {what} against {peer[what]}"
        for strategy, contenders in results.items()
        for peer in [next(iter(contenders.values()))]
        for name, figures in contenders.items()
        for what, value in figures.items()
        if what != "overlapped" and value > LIMIT * peer[what]
    ]


def table(results: dict[str, dict[str, Figures]]) -> str:
    rows = []
    for strategy, contenders in results.items():
        peer = next(iter(contenders.values()))
        for name, figures in contenders.items():
            cells = [
                f"{value:,}" + (f" ({value / peer[what]:.2f})" if figures is not peer and peer[what] else "")
                for what, value in figures.items()
            ]
            rows.append([strategy if figures is peer else "", name, *cells])
    header = ["Strategy", "Code", *(what[0].upper() + what[1:] for what in peer)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def main() -> None:
    warnings.simplefilter("ignore")
    results = measure(sw.mesh(device="cuda", ranks=-1))
    if dist.get_rank() == 0:
        print(table(results), flush=True)
    dist.destroy_process_group()
    if missed := misses(results):
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    main()
