"""`shardwright profile hardware`. The plugin fits the readings and stores the profile."""

import json
import os
import statistics
import sys
from argparse import Namespace

import torch

from shardwright._core.ops import ops

from . import collectives, device, probes
from .job import Job, joined
from .launch import become_torchrun
from .messages import Document, Refusal, plugin_refusals, say

LEAST_MESSAGE = 64 * 2**10
OVERLAP_BYTES = 64 * 2**20


def _measure(job: Job, largest: int, with_operators: bool) -> Document:
    ranks_per_node = job.ranks_per_node()
    readings: Document = device.describe(job, ranks_per_node)
    readings |= {"ranks": job.ranks, "ranks_per_node": ranks_per_node}
    if 4 * largest > readings["memory_bytes"]:
        memory = ops.format_bytes(readings["memory_bytes"])
        raise Refusal(f"--max-size is over a quarter of a rank's {memory}. Lower it.")
    layouts = collectives.layouts(job.ranks, ranks_per_node)
    steps = len(layouts) + 2

    job.report(f"[1/{steps}] matrix products, attention and memory")
    readings |= device.time_memory(job)
    readings |= {
        "matmuls": device.time_matmuls(job),
        "attention": device.time_attention(job),
        "collectives": [],
    }
    if with_operators and job.device.type == "cpu":
        job.report("      operators in training steps")
        readings["networks"] = probes.time_networks(job)
    for step, (size, stride) in enumerate(layouts, 2):
        job.report(f"[{step}/{steps}] collectives in groups of {size}, stride {stride}")
        curves = collectives.time_layout(job, size, stride, collectives.message_sizes(largest))
        spreads = [spread for curve in curves for spread in curve["spread"]]
        job.report(f"      spread: median {statistics.median(spreads):.0%}, worst {max(spreads):.0%}")
        readings["collectives"] += curves
    job.report(f"[{steps}/{steps}] computation beside communication")
    return readings | {"overlap_slowdown": device.time_overlap(job, min(largest, OVERLAP_BYTES))}


def _check_output(output: str, is_folder: bool) -> None:
    if is_folder:
        try:
            os.makedirs(output, exist_ok=True)
        except OSError as error:
            raise Refusal(f"cannot make the folder {output}: {error.strerror}. Check the path.") from error
    ops.check_output(os.path.join(output, "overlap_coefficient.json") if is_folder else output, "")


def main(options: Namespace) -> None:
    galvatron = options.format == "galvatron"
    output = options.output
    if output is None:
        output = "hardware_configs" if galvatron else "hardware.json"
    with plugin_refusals():
        largest = None if options.max_size is None else ops.parse_bytes(options.max_size, "--max-size")
        if largest is not None and largest < LEAST_MESSAGE:
            given, least = ops.format_bytes(largest), ops.format_bytes(LEAST_MESSAGE)
            raise Refusal(f"--max-size is {given}; a fit needs at least {least}.")
        # Only the first node writes, and the others may not see its folders.
        if os.environ.get("GROUP_RANK", "0") == "0":
            _check_output(output, galvatron)

    started = os.environ.get("WORLD_SIZE")
    if started is None and options.ranks not in (None, 1):
        become_torchrun(options.ranks, "shardwright_cli", sys.argv[1:])
    if started is not None and options.ranks is not None and str(options.ranks) != started:
        raise Refusal(
            f"--ranks is {options.ranks}, but the launcher started {started!r}. Leave it out under torchrun."
        )
    with joined(options.backend, options.samples, options.timeout) as job:
        try:
            largest = largest or (2**30 if job.device.type == "cuda" else 2**25)
            readings = _measure(job, largest, with_operators=not galvatron)
        except torch.OutOfMemoryError as error:
            raise Refusal("the GPU ran out of memory. Free it, or lower --max-size.") from error
    if job.rank == 0:
        with plugin_refusals():
            report, warnings = ops.store_hardware_profile(json.dumps(readings), output, galvatron)
        print(report)
        for warning in warnings:
            say(f"shardwright: warning: {warning}")
