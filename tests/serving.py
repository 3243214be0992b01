"""Starting shardwright-run-rank on each rank of a test."""

import os
import socket
import subprocess
import sys

import ranks
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright._core.library import installed_file


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_rank(mesh_text, folder, on_gpus, suffix=".pt"):
    """On the files model, in and out of that folder, each with the rank in its name."""
    rank = dist.get_rank()
    port = [free_port()]
    dist.broadcast_object_list(port)
    job = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port[0])}
    job["LD_LIBRARY_PATH"] = os.pathsep.join(
        [
            f"{torch.__path__[0]}/lib",
            os.path.dirname(sw.library_path()),
            os.environ.get("LD_LIBRARY_PATH", ""),
        ]
    )
    files = [folder / name for name in (f"model{rank}{suffix}", f"in{rank}.pt", f"out{rank}.pt")]
    simulated = on_gpus and ranks.SIMULATED
    program = (
        [sys.executable, "-m", "simgpu.run_rank"] if simulated else [installed_file("shardwright-run-rank")]
    )
    command = [*program, *["--cuda"] * on_gpus, mesh_text, *files]
    return subprocess.run(command, env=os.environ | job, capture_output=True, text=True, timeout=120)
