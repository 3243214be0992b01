"""The time and memory of drawing one rank's piece of a random tensor, over those of drawing the whole."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import shardwright as sw

RANKS = 8
DRAWS: dict[str, Callable[[Tensor], Tensor]] = {
    "dropout": lambda x: F.dropout(x, 0.1),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
}


def cost(draw: Callable[[Tensor], Tensor], tensor: Tensor, turns: int) -> tuple[float, int]:
    seconds = []
    for _ in range(turns + 1):  # The first also checks the kernel against the whole draw.
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, began = torch.cuda.memory_allocated(), time.perf_counter()
        draw(tensor)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:]), torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    shape, turns = ((512, 1024), 1) if parser.parse_args().small else ((32768, 8192), 20)
    whole = torch.ones(shape, device="cuda", dtype=torch.bfloat16)
    piece = sw.shard(whole, sw.virtual_mesh(rank=RANKS - 1, dp=RANKS), "S0")
    for name, draw in DRAWS.items():
        (ours, our_bytes), (peer, peer_bytes) = (cost(draw, tensor, turns) for tensor in (piece, whole))
        print(
            f"{name}, one piece of {RANKS} over the whole: "
            f"time {ours / peer:.3f}, memory {our_bytes / peer_bytes:.3f}"
        )


if __name__ == "__main__":
    main()
