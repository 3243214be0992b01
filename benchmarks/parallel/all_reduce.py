"""An all-reduce of float32 on CPUs, from 4 KiB to 64 MiB: the backend "shardwright", gloo and Open MPI.

Run it with mpirun, on one host.
"""

import statistics
import tempfile

import torch
import torch.distributed as dist
from measure import Step, race, report, start
from mpi4py import MPI

SIZES = [4**k for k in range(6, 14)]


def calls(data: torch.Tensor, groups: dict[str, dist.ProcessGroup]) -> dict[str, Step]:
    array, backend = data.numpy(), groups["shardwright"]._get_backend(data.device)
    return {
        **{name: lambda own=own: own.allreduce([data]).wait() for name, own in groups.items()},
        "shardwright, past the process group": lambda: backend.allreduce([data]).wait(),
        "Open MPI": lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array),
    }


def main() -> None:
    world = MPI.COMM_WORLD
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{world.bcast(folder)}/store", None, world.size, world.rank)
        start("cpu")
        groups = {name: dist.new_group(backend=name) for name in ("gloo", "shardwright")}
        results = []
        for size in SIZES:
            results.append(race(calls(torch.zeros(size // 4), groups), repeats=min(50, SIZES[-1] // size)))
            report(f"All-reduce of {size // 1024} KiB", results[-1], "gloo")
        means = {name: statistics.geometric_mean(own[name] for own in results) for name in results[0]}
        report("All-reduce, geometric mean", means, "gloo")
        dist.destroy_process_group()
        world.barrier()


if __name__ == "__main__":
    main()
