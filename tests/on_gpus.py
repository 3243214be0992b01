"""Runs the tests marked gpu part by part, the most telling first. `make test-gpu` calls it."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

TESTS = Path(__file__).parent
#: Each but the last is a folder of tests.
PARTS = ["gpu", "ops", "python", "passes", "philox", "allocator", "autoplan", "rest"]
#: A worker keeps a dozen ranks, each with a CUDA context. Ranks that share a GPU also take turns on it.
MOST_WORKERS, BYTES_PER_WORKER = 4, 16 * 2**30
DESCRIBE = """
import torch
gpu = torch.cuda.get_device_properties(0)
print(gpu.total_memory, f"{torch.cuda.device_count()} x {gpu.name}, torch {torch.__version__}")
"""


def selection(part: str) -> list[str]:
    if part != "rest":
        return [str(TESTS / part)]
    return [str(TESTS), *(f"--ignore={TESTS / folder}" for folder in PARTS[:-1])]


def parallelism(part: str, memory: int) -> list[str]:
    workers = min(MOST_WORKERS, (os.cpu_count() or 1) // 4, memory // BYTES_PER_WORKER)
    # One of the allocator's tests fills the GPU.
    if workers < 2 or part == "allocator" or importlib.util.find_spec("xdist") is None:
        return []
    return [f"--numprocesses={workers}", "--dist=worksteal"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all")
    chosen, others = parser.parse_known_args()
    # In a process of its own, so that this one holds no context.
    memory, machine = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True).split(" ", 1)
    outcomes = {}
    for part in chosen.part or PARTS:
        print(f"\n## {part}", flush=True)
        options = [*selection(part), *parallelism(part, int(memory)), *others]
        start = time.monotonic()
        status = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *options]).returncode
        outcomes[part] = {0: "passed", 5: "had no test"}.get(status, "FAILED"), time.monotonic() - start
    print(f"\nOn {machine.strip()}:")
    for part, (outcome, seconds) in outcomes.items():
        print(f"  {part} {outcome} in {seconds:.0f} s")
    found = {outcome for outcome, _ in outcomes.values()}
    sys.exit("FAILED" in found or "passed" not in found)


if __name__ == "__main__":
    main()
