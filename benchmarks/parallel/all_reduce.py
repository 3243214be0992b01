"""An all-reduce of float32 on CPUs, from 4 KiB to 64 MiB: the backend "shardwright" beside gloo."""

import statistics

import torch
import torch.distributed as dist
from measure import race, report, start

SIZES = [4**k for k in range(6, 14)]


def main() -> None:
    start("cpu")
    groups = {name: dist.new_group(backend=name) for name in ("gloo", "shardwright")}
    results = []
    for size in SIZES:
        data = torch.zeros(size // 4)
        steps = {name: lambda g=g, data=data: dist.all_reduce(data, group=g) for name, g in groups.items()}
        results.append(race(steps, repeats=min(50, SIZES[-1] // size)))
        report(f"All-reduce of {size // 1024} KiB", results[-1], "gloo")
    means = {name: statistics.geometric_mean(own[name] for own in results) for name in groups}
    report("All-reduce, geometric mean", means, "gloo")


if __name__ == "__main__":
    main()
