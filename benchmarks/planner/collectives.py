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

from shardwright_cli.collectives import layouts, time_layout
from shardwright_cli.job import joined

# The profile has 1 and 1.5 times each power of two from 4 KiB to 32 MiB. The last size lies beyond them.
SIZES = [5_000, 21_000, 80_000, 330_000, 1_300_000, 5_300_000, 21_000_000, 48_000_000]


def time_on_this_rank(output):
    """Twice, to show how well the machine repeats itself."""
    with joined("gloo", samples=15, timeout_seconds=120) as job:
        groups = layouts(job.ranks, job.ranks)
        runs = [[curve for group in groups for curve in time_layout(job, *group, SIZES)] for _ in range(2)]
    if job.rank == 0:
        Path(output).write_text(json.dumps(runs))


def predicted(profile, curve):
    group = ("--collective", curve["kind"], "--gpus", curve["size"], "--stride", curve["stride"], "--json")
    return [
        measure(COMMAND, "estimate", profile, *group, "--size", f"{size}b").json["seconds"]
        for size in curve["bytes"]
    ]


def errors(seconds, curve):
    return [ours / timed - 1 for ours, timed in zip(seconds, curve["seconds"], strict=True)]


def summarize(name, signed):
    sizes = [abs(error) for error in signed]
    within = sum(size <= 0.25 for size in sizes)
    print(
        f"{name}: mean {statistics.mean(sizes):.1%}, worst {max(sizes):.1%}, {within} of {len(sizes)} in 25%"
    )
    return within == len(sizes)


def main(ranks):
    # With few cores, gloo's threads otherwise preempt each other and its times scatter.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    predictions, repeats = [], []
    with tempfile.TemporaryDirectory() as folder:
        profile, timed = Path(folder, "hardware.json"), Path(folder, "timed.json")
        measure(COMMAND, "profile", "hardware", "--backend", "gloo", "--ranks", ranks, "--output", profile)
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback]
        subprocess.run([*torchrun, __file__, timed], check=True, timeout=1800)
        print(f"{'bytes':26}" + "".join(f"{size:11,}" for size in SIZES))
        for curve, again in zip(*json.loads(timed.read_text()), strict=True):
            row = errors(predicted(profile, curve), curve)
            predictions += row
            repeats += errors(again["seconds"], curve)
            print(
                f"{curve['kind']:15}{curve['size']:3} by {curve['stride']:<4}"
                + "".join(f"{e:+11.0%}" for e in row)
            )
    summarize("A second timing against the first", repeats)
    return summarize("The prediction against the first", predictions)


if __name__ == "__main__":
    if "RANK" in os.environ:
        time_on_this_rank(sys.argv[1])
    else:
        sys.exit(not main(int(sys.argv[1]) if len(sys.argv) > 1 else 2))
