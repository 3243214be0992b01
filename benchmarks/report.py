"""Runs every comparison, and rewrites the table and the chart of docs/benchmarks.md."""

import argparse
import html
import itertools
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "benchmarks.md"
OURS = ("shardwright", "compiled")
COLOURS = {"shardwright": "#1f6fb2", "compiled": "#2e9e5b"}
FONT = 'font-family="sans-serif" font-size="12"'
Row = dict[str, Any]


def run(ranks: int, script: str, *arguments: str) -> list[Row]:
    print(f"{script} on {ranks} ranks", flush=True)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
    ]
    command += [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        str(HERE / "parallel" / script),
        *arguments,
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=1800
    )
    return [json.loads(line) for line in output.stdout.splitlines() if line.startswith("{")]


def medians(runs: list[list[Row]]) -> list[Row]:
    """Ratios are taken within each run, since a machine's speed drifts. Each row gets their medians."""
    rows = []
    for own in zip(*runs, strict=True):
        peer = statistics.median(row["figures"][row["peer"]] for row in own)
        shares = {name: statistics.median(ratios(row)[name] for row in own) for name in own[0]["figures"]}
        rows.append(own[0] | {"figures": {name: share * peer for name, share in shares.items()}})
    return rows


def amount(value: float, unit: str) -> str:
    if unit == "B":
        return f"{value / 1e6:.0f} MB"
    scale, name = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.3g} {name}"


def ratios(row: Row) -> dict[str, float]:
    return {name: value / row["figures"][row["peer"]] for name, value in row["figures"].items()}


def table(rows: list[Row]) -> str:
    columns = [*OURS, "DTensor"]
    lines = [
        "| Workload | Peer | " + " | ".join(f"{name} ÷ peer" for name in columns) + " |",
        "|---" * 5 + "|",
    ]
    for row in rows:
        cells = [f"{ratios(row)[name]:.2f}" if name in row["figures"] else "" for name in columns]
        peer = f"{row['peer']}, {amount(row['figures'][row['peer']], row['unit'])}"
        lines.append(f"| {row['workload']} | {peer} | {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """Bars of shardwright's time or memory as a share of the peer's, for the whole steps."""
    bars = [
        (f"{row['workload']}{', compiled' * (name == 'compiled')} ÷ {row['peer']}", name, ratio)
        for row in rows
        for name, ratio in ratios(row).items()
        if name in OURS and not row["workload"].startswith("Operator")
    ]
    left, unit, height = 470, 300 / math.ceil(max(ratio for *_, ratio in bars) * 4) * 4, 22 * len(bars) + 30
    parts = [f'<rect width="820" height="{height}" fill="white"/>']
    for k, (label, name, ratio) in enumerate(bars):
        y = 22 * k + 8
        parts.append(f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{html.escape(label)}</text>')
        parts.append(
            f'<rect x="{left}" y="{y}" width="{ratio * unit:.0f}" height="16" fill="{COLOURS[name]}"/>'
        )
        parts.append(f'<text x="{left + 4}" y="{y + 12}" fill="white">{ratio:.2f}</text>')
    parts.append(f'<path d="M{left + unit:.0f} 2V{height - 18}" stroke="black" stroke-dasharray="3"/>')
    parts.append(f'<text x="{left + unit:.0f}" y="{height - 4}" text-anchor="middle">the peer</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {height}" {FONT}>'
    return "\n".join([head, *parts, "</svg>\n"])


def hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} {torch.cuda.get_device_name()}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"


def measure(more_ranks: list[int]) -> list[Row]:
    scripts = ["operators.py", "tensor_parallel.py", "optional_passes.py", "data_parallel.py", "gpt2.py"]
    rows = [row for script in scripts for row in run(2, script)]
    for ranks, script in itertools.product(more_ranks, ["tensor_parallel.py", "data_parallel.py"]):
        rows += (row | {"workload": f"{row['workload']}, on {ranks} ranks"} for row in run(ranks, script))
    return rows + run(2, "convolution.py", "time") + run(4, "convolution.py", "memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    with_cores = [ranks for ranks in (3, 4) if ranks <= len(os.sched_getaffinity(0))]
    parser.add_argument("--ranks", type=int, nargs="*", default=with_cores, help="sizes of jobs besides 2")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    rows = medians([measure(options.ranks) for _ in range(options.runs)])

    method = f"torch {torch.__version__.split('+')[0]} on {hardware()}"
    method += f", as the median of {options.runs} runs" * (options.runs > 1)
    section = f"Measured with {method}.\n\n{table(rows)}"
    before, _, after = re.split(r"(?s)<!-- measured -->(.*)<!-- end -->", PAGE.read_text())
    PAGE.write_text(f"{before}<!-- measured -->\n{section}\n<!-- end -->{after}")
    PAGE.with_suffix(".svg").write_text(chart(rows))
    print(section)


if __name__ == "__main__":
    main()
