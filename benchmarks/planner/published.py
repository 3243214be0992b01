"""Compares `shardwright estimate` with measured training runs.

    python benchmarks/planner/published.py RUNS.json [--each]

The file's `runs` are run descriptions, each with an `id`, a `source` and the measured `iteration_s`.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from command import shardwright, without


def main(path, each):
    errors = defaultdict(list)
    for run in json.loads(path.read_text())["runs"]:
        question = without(run, "id", "source", "iteration_s", "reported", "calculon_s")
        error = shardwright("estimate", question, "--json").json["iteration_s"] / run["iteration_s"] - 1
        errors[run["source"]].append(abs(error))
        if "calculon_s" in run:
            errors[f"{run['source']}, by Calculon"].append(abs(run["calculon_s"] / run["iteration_s"] - 1))
        if each:
            print(f"{run['id']:48}{error:+8.1%}")
    print(f"{'source':32}{'runs':>6}{'mean error':>12}{'worst':>8}")
    for source, values in errors.items():
        print(f"{source:32}{len(values):6}{statistics.mean(values):12.2%}{max(values):8.2%}")


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 2 else main(Path(sys.argv[1]), "--each" in sys.argv))
