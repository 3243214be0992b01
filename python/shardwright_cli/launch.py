"""Starts ranks on this machine."""

import os
import sys
from typing import NoReturn


def become_torchrun(ranks: int, module: str, arguments: list[str]) -> NoReturn:
    """Replaces this process by torchrun, whose ranks meet over loopback."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun's own default, without its warning
    launch = [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", "-m", "--", module, *arguments]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *launch])
