"""Takes a hardware profile on gloo, then times collectives of sizes that it did not sample. Target: 25%.

    python benchmarks/planner/collectives.py [RANKS]

Run it on an idle machine with a core for each rank. The error is that of `shardwright estimate --collective`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from command import COMMAND, measure

from shardwright_cli.collectives import KINDS, layouts, time_layout
from shardwright_cli.job import joined

# The profile has powers of two from 4 KiB to 32 MiB; the last size lies beyond them.
SIZES = [6_000, 23_000, 95_000, 370_000, 1_500_000, 6_100_000, 23_000_000, 48_000_000]


def time_on_this_rank(output):
    with joined("gloo", samples=15, timeout_seconds=120) as job:
        groups = layouts(job.ranks, job.ranks)
        curves = [curve for size, stride in groups for curve in time_layout(job, size, stride, SIZES)]
    if job.rank == 0:
        Path(output).write_text(json.dumps(curves))


def main(ranks):
    # With few cores, gloo's threads otherwise preempt each other and its times scatter.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    errors = {kind: [] for kind in KINDS}
    with tempfile.TemporaryDirectory() as folder:
        profile, timed = Path(folder, "hardware.json"), Path(folder, "timed.json")
        measure(COMMAND, "profile", "hardware", "--backend", "gloo", "--ranks", ranks, "--output", profile)
        launch = (
            f"--nproc-per-node={ranks} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
        )
        torchrun = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
        subprocess.run([*torchrun, __file__, timed], check=True, timeout=1800)
        print(f"{'bytes':26}" + "".join(f"{size:11,}" for size in SIZES))
        for curve in json.loads(timed.read_text()):
            group = ("--collective", curve["kind"], "--gpus", curve["size"], "--stride", curve["stride"])
            row = [
                measure(COMMAND, "estimate", profile, *group, "--size", f"{size}b", "--json").json["seconds"]
                / seconds
                - 1
                for size, seconds in zip(curve["bytes"], curve["seconds"], strict=True)
            ]
            errors[curve["kind"]] += map(abs, row)
            print(
                f"{curve['kind']:15}{curve['size']:3} by {curve['stride']:<4}"
                + "".join(f"{e:+11.0%}" for e in row)
            )
    every = [error for row in errors.values() for error in row]
    within = sum(error <= 0.25 for error in every)
    print(
        f"Mean error {statistics.mean(every):.1%}, worst {max(every):.1%}; {within} of {len(every)} within 25%"
    )
    return within == len(every)


if __name__ == "__main__":
    if "RANK" in os.environ:
        time_on_this_rank(sys.argv[1])
    else:
        sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 2))
