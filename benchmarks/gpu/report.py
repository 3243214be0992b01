"""Runs the GPU benchmarks. On simulated GPUs they run at a small size, and only the counts mean anything."""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
SIMULATED = importlib.util.find_spec("simgpu") is not None


def torchrun(ranks: int, script: str) -> list[str]:
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    return [*launch, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", str(HERE / script)]


def parts() -> dict[str, list[str]]:
    size, gpus = ["--small"] * SIMULATED, torch.cuda.device_count()
    commands = {
        "one-rank": [*torchrun(1, "steps.py"), *size],
        "played": [str(HERE / "steps.py"), f"--play={4 if SIMULATED else 8}", *size],
        "offloading": [*torchrun(1, "steps.py"), "--kind=offloading", *size],
        "fused-linear": [str(HERE.parent / "passes" / "fused_linear.py"), *size],
        "draws": [str(HERE / "draws.py"), *size],
        "allocator": [str(HERE.parent / "allocator" / "training.py"), *size],
    }
    if not SIMULATED:  # Triton's kernels cannot run there.
        commands["inductor"] = [*commands["played"], "--kind=inductor"]
    if gpus > 1:
        commands["several"] = [*torchrun(gpus, "steps.py"), *size]
    if gpus > 1 and SIMULATED:
        commands["counts"] = torchrun(gpus, "counts.py")
    return commands


def main() -> None:
    commands = parts()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(commands), help="by default, all")
    chosen = parser.parse_args().part
    if SIMULATED:
        print("These GPUs are simulated, so the times below say nothing about real ones.")
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    failed = []
    for name in [chosen] if chosen else commands:
        print(f"\n## {name}", flush=True)
        if subprocess.run([sys.executable, *commands[name]], env=environment, timeout=1800).returncode:
            failed.append(name)
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
