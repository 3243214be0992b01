"""Compares the search with Galvatron's recorded answers and CPU times.

    python benchmarks/planner/galvatron.py BASELINES.json

The file's `problems` are search problems, each with Galvatron's `throughput`, `cpu_s` and `calibration_s`
under `galvatron`, and perhaps an integer program's `optimum`. The calibration loop scales Galvatron's time to
the processor in use.
"""

import json
import statistics
import sys
from pathlib import Path

from command import measure, shardwright, without

CALIBRATION = "sum(i*i for i in range(20_000_000))"


def main(path):
    calibration_s = min(measure(sys.executable, "-c", CALIBRATION).cpu_s for _ in range(3))
    speedups, passed = [], True
    print(f"{'problem':34}{'/ Galvatron':>12}{'/ optimum':>12}{'fits':>6}{'CPU ms':>8}{'times less':>12}")
    for entry in json.loads(path.read_text())["problems"]:
        problem = without(entry, "galvatron", "optimum")
        problem["profiles"] = {name: str(path.parent / file) for name, file in entry["profiles"].items()}
        runs = [shardwright("search", problem, "--cost-model", "galvatron", "--details") for _ in range(5)]
        found, theirs = runs[0].json, entry["galvatron"]
        ratio = found["throughput"] / entry.get("optimum", theirs)["throughput"]
        fits = found["peak_bytes"] <= theirs["budget_mb"] * 2**20
        cpu_s = statistics.median(run.cpu_s for run in runs)
        speedup = theirs["cpu_s"] * calibration_s / theirs["calibration_s"] / cpu_s
        if theirs["cpu_s"] > 1:
            speedups.append(speedup)
        passed &= fits and ratio >= 1 - 1e-6
        print(
            f"{entry['name']:34}{found['throughput'] / theirs['throughput']:12.7f}{ratio:12.7f}"
            f"{'yes' if fits else 'NO':>6}{cpu_s * 1000:8.1f}{speedup:12.0f}"
        )
    mean = statistics.geometric_mean(speedups)
    print(
        f"Where Galvatron takes over 1 s: {mean:.0f} times less CPU time, in the geometric mean (target: 100)"
    )
    return passed and mean >= 100


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) != 2 else not main(Path(sys.argv[1]).resolve()))
