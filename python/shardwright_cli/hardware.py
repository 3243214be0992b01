"""The readings for `shardwright profile hardware`."""

import statistics

import torch

from . import collectives, device
from .exchange import Document, Refusal, serve
from .job import Job, joined

OVERLAP_BYTES = 64 * 2**20


def _measure(job: Job, largest: int) -> Document:
    ranks_per_node = job.ranks_per_node()
    readings: Document = device.describe(job, ranks_per_node)
    readings |= {"ranks": job.ranks, "ranks_per_node": ranks_per_node}
    if 4 * largest > readings["memory_bytes"]:
        raise Refusal(
            f"--max-size is over a quarter of a rank's {readings['memory_bytes'] >> 20} MiB. Lower it."
        )
    layouts = collectives.layouts(job.ranks, ranks_per_node)
    steps = len(layouts) + 2

    job.report(f"[1/{steps}] matrix products, attention and memory")
    readings |= device.time_memory(job)
    readings |= {
        "matmuls": device.time_matmuls(job),
        "attention": device.time_attention(job),
        "collectives": [],
    }
    for step, (size, stride) in enumerate(layouts, 2):
        job.report(f"[{step}/{steps}] collectives in groups of {size}, stride {stride}")
        curves = collectives.time_layout(job, size, stride, collectives.message_sizes(largest))
        spreads = [spread for curve in curves for spread in curve["spread"]]
        job.report(f"      spread: median {statistics.median(spreads):.0%}, worst {max(spreads):.0%}")
        readings["collectives"] += curves
    job.report(f"[{steps}/{steps}] computation beside communication")
    return readings | {"overlap_slowdown": device.time_overlap(job, min(largest, OVERLAP_BYTES))}


def profile(request: Document) -> Document | None:
    with joined(request["backend"], request["samples"], request["timeout"]) as job:
        try:
            readings = _measure(job, request["max_bytes"] or (2**30 if job.device.type == "cuda" else 2**25))
        except torch.OutOfMemoryError as error:
            raise Refusal("the GPU ran out of memory. Free it, or lower --max-size.") from error
    return readings if job.rank == 0 else None


if __name__ == "__main__":
    serve(profile)
