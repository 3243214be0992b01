"""Times one rank's own kernels, while all ranks do the same."""

import os
import platform
import resource
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from .job import Call, Job
from .messages import Document

LONGEST_CALL_SECONDS = 0.005  # a kernel grows until it takes this long
LARGEST_SIZE = 8192
HEADS, HEAD_SIZE = 16, 128


def describe(job: Job, ranks_per_node: int) -> Document:
    if job.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(job.device)
        name, reserved = torch.cuda.get_device_name(job.device), total - free - torch.cuda.memory_reserved()
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks_per_node
        name, reserved = (
            f"{platform.machine()} CPU",
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        )
    kind = {"device": job.device.type, "backend": "nccl" if job.device.type == "cuda" else "gloo"}
    return {"name": name, **kind, "memory_bytes": total, "reserved_bytes": reserved}


def _half(job: Job) -> torch.dtype:
    old_gpu = job.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if old_gpu else torch.bfloat16


def _usual(job: Job) -> torch.dtype:
    return _half(job) if job.device.type == "cuda" else torch.float32


def _product(job: Job, dtype: torch.dtype, size: int) -> Call:
    inputs, weight, result = torch.randn(3, size, size, dtype=dtype, device=job.device)
    return lambda: torch.mm(inputs, weight.T, out=result)


def _grown(job: Job, make: Callable[[int], Call]) -> int:
    size = 128
    while size < LARGEST_SIZE and job.once([make(size)])[0] < LONGEST_CALL_SECONDS:
        size *= 2
    return size


def time_matmuls(job: Job) -> list[Document]:
    found = []
    for dtype in (_half(job), torch.float32):
        largest = _grown(job, partial(_product, job, dtype))
        sizes = [largest // 4, largest // 2, largest]
        for size, r in zip(sizes, job.time([_product(job, dtype, size) for size in sizes]), strict=True):
            found.append(
                {"element_bytes": dtype.itemsize, "size": size, "seconds": r.seconds, "spread": r.spread}
            )
    return found


def time_attention(job: Job) -> Document:
    def make(tokens: int) -> Call:
        query, key, value = torch.randn(3, 1, HEADS, tokens, HEAD_SIZE, dtype=_usual(job), device=job.device)
        return lambda: scaled_dot_product_attention(query, key, value, is_causal=True)

    tokens = _grown(job, make)
    flops = 2 * HEADS * HEAD_SIZE * tokens**2  # the causal half of two products
    return {
        "flops": flops,
        "seconds": job.time([make(tokens)])[0].seconds,
        "element_bytes": _usual(job).itemsize,
    }


def time_memory(job: Job) -> Document:
    """A sum too large for the caches gives the bandwidth; one of single elements, the cost of a launch."""
    left, right, result = torch.ones(3, 2**26 if job.device.type == "cuda" else 2**23, device=job.device)
    one = torch.zeros(1, device=job.device)
    large, small = job.time([lambda: torch.add(left, right, out=result), lambda: one.add_(one)])
    return {"memory_bandwidth": 3 * left.nbytes / large.seconds, "kernel_latency": small.seconds}


def time_overlap(job: Job, message_bytes: int) -> float:
    """The slowdown s with which work of times a >= b, run together, takes a + (s - 1) b."""
    if job.ranks == 1:
        return 1.0
    product = _product(job, _usual(job), _grown(job, partial(_product, job, _usual(job))) // 2)
    message = torch.zeros(message_bytes // 4, device=job.device)
    product_seconds, sum_seconds = job.once([product, lambda: dist.all_reduce(message)])
    span = max(product_seconds, sum_seconds, 4 * LONGEST_CALL_SECONDS)
    products, sums = round(span / product_seconds), round(span / sum_seconds)

    def run(products: int, sums: int) -> None:
        pending = [dist.all_reduce(message, async_op=True) for _ in range(sums)]
        for _ in range(products):
            product()
        for work in pending:
            work.wait()

    calls = [partial(run, products, 0), partial(run, 0, sums), partial(run, products, sums)]
    *alone, together = (reading.seconds for reading in job.time(calls))
    return max(1.0, 1 + (together - max(alone)) / min(alone))
