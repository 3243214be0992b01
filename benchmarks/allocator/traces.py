"""Compares caching mode with PyTorch's allocators on a simulated device, in one run. It needs no GPU."""

import argparse
import gzip
import io
import json
import os
import pickle
import statistics
import subprocess
from pathlib import Path

from workloads import generated

from shardwright_cli.snapshot import as_trace

PASSES = 10
HEADER = """\
| Trace | Reserved ÷ live: default | expandable | shardwright | Driver calls ÷ expandable | Host syncs \
| Speed ÷ expandable | Fits in 1.01 x live |
|---|---|---|---|---|---|---|---|"""


def play(build, trace, variables, capacity, passes=0):
    """The program's counts, or None if memory ran out."""
    environment = {name: value for name, value in os.environ.items() if "ALLOC" not in name}
    environment |= {"LD_LIBRARY_PATH": str(build / "tests/allocator/simulated_cuda"), **variables}
    command = [build / "allocator_benchmark", str(capacity), str(passes)]
    return json.loads(subprocess.check_output(command, input=trace, env=environment, timeout=1800))


def read(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return "".join(as_trace(io.BytesIO(data[1:]))).encode() if data.startswith(pickle.PROTO) else data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help="traces or snapshots; by default, generated traces"
    )
    parser.add_argument("--build", type=Path, default=Path("build/main"), help="the folder of `make build`")
    parser.add_argument("--settings", default="caching", help="as for SHARDWRIGHT_ALLOCATOR")
    parser.add_argument("--gib", type=int, default=256, help="the simulated device's memory")
    arguments = parser.parse_args()
    capacity = arguments.gib * 2**30
    build, settings = arguments.build.resolve(), {"SHARDWRIGHT_ALLOCATOR": arguments.settings}
    subprocess.run(["cmake", "--build", build, "--target", "allocator_benchmark"], check=True, stdout=2)

    print(HEADER)
    rows = []
    for name, trace in (
        {path.name.split(".")[0]: read(path) for path in arguments.files} or generated()
    ).items():
        default = play(build, trace, {}, capacity)
        peer = play(build, trace, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, capacity, PASSES)
        ours = play(build, trace, settings, capacity, PASSES)
        if not (default and peer and ours):
            raise SystemExit(
                f"{name} does not fit in the simulated device's {arguments.gib} GiB; raise --gib"
            )
        fits = play(build, trace, settings, ours["live"] * 101 // 100)
        waste = [result["reserved"] / result["live"] for result in (default, peer, ours)]
        rows.append([*waste, ours["calls"] / peer["calls"], peer["nanoseconds"] / ours["nanoseconds"]])
        print_row(name, rows[-1], ours["syncs"], "yes" if fits else "no")
    print_row("geometric mean", [statistics.geometric_mean(column) for column in zip(*rows, strict=True)])


def print_row(name, ratios, syncs="", fits=""):
    *waste, calls, speed = ratios
    cells = [name, *(f"{ratio:.3f}" for ratio in waste), f"{calls:.2f}", syncs, f"{speed:.1f}", fits]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
