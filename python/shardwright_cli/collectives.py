"""Times collectives over message sizes and layouts of groups."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw
from shardwright._core.backend import SHARED_MEMORY
from shardwright._core.ops import ops

from .job import Call, Job
from .messages import Document

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")
LEAST_BYTES = 4096
AXIS = "timed"


def layouts(ranks: int, ranks_per_node: int) -> list[tuple[int, int]]:
    """Sizes and strides: each divisor as adjacent ranks, spread over a node, and spread over the job."""
    found = set()
    for span in (ranks_per_node, ranks):
        for size in range(2, span + 1):
            if span % size == 0:
                found |= {(size, 1), (size, span // size)}
    return sorted(found)


def members(ranks: int, size: int, stride: int) -> list[list[int]]:
    span = size * stride
    firsts = [start + offset for start in range(0, ranks, span) for offset in range(stride)]
    return [list(range(first, first + span, stride)) for first in firsts]


def message_sizes(largest: int) -> list[int]:
    """Two to each doubling, since times jump where a backend changes its algorithm or its buffers."""
    doublings = [largest >> halvings for halvings in range(int(math.log2(largest / LEAST_BYTES)) + 1)]
    return sorted(doublings + [3 * size // 2 for size in doublings[1:]])


class Group:
    """This rank's group of one layout, with buffers for messages of up to `largest` bytes."""

    def __init__(self, job: Job, group: dist.ProcessGroup, largest: int) -> None:
        self._group = group
        self._peers = dist.get_process_group_ranks(group)
        self._place = self._peers.index(job.rank)
        self._on_gpu = job.device.type == "cuda"
        self._mesh = (
            "" if self._on_gpu else sw.mesh_name(DeviceMesh.from_group(group, "cpu", mesh_dim_names=(AXIS,)))
        )
        dtype = torch.float16 if self._on_gpu else torch.float32
        length = max(largest // dtype.itemsize, len(self._peers))
        # Apart, as a model's tensors are: on a CPU, a buffer's place in its page can halve the rate.
        self._source = torch.zeros(length, dtype=dtype, device=job.device)
        self._target = torch.zeros_like(self._source)

    def fitting(self, size: int) -> int:
        """The nearest size in bytes, downwards, that the ranks can share equally."""
        unit: int = self._source.element_size() * len(self._peers)
        return max(unit, size - size % unit)

    def call(self, kind: str, size: int) -> Call:
        """`size` counts the whole buffer: the result of an all-gather, the input of the others."""
        group, count = self._group, len(self._peers)
        length = self.fitting(size) // self._source.itemsize
        source, target, piece = self._source[:length], self._target[:length], self._source[: length // count]

        def reduce_scatter() -> None:
            if self._on_gpu:
                dist.reduce_scatter_tensor(target[: length // count], source, group=group)
            else:  # Without shared memory the library avoids gloo's own, which costs a whole all-reduce.
                ops.reduce_scatter(source, self._mesh, AXIS, 0)

        def send() -> None:
            ring = [
                dist.P2POp(dist.isend, source, self._peers[(self._place + 1) % count], group),
                dist.P2POp(dist.irecv, target, self._peers[self._place - 1], group),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()

        calls: dict[str, Call] = {
            "all_reduce": lambda: dist.all_reduce(source, group=group),
            "all_gather": lambda: dist.all_gather_into_tensor(target, piece, group=group),
            "reduce_scatter": reduce_scatter,
            "all_to_all": lambda: dist.all_to_all_single(target, source, group=group),
            "send": send,
        }
        return calls[kind]


def time_layout(job: Job, size: int, stride: int, messages: Sequence[int]) -> list[Document]:
    """One curve for each kind of collective. All groups of the layout work at once."""
    backend = SHARED_MEMORY if job.device.type == "cpu" else None
    ranks, _ = dist.new_subgroups_by_enumeration(members(job.ranks, size, stride), job.timeout, backend)
    assert isinstance(ranks, dist.ProcessGroup)  # every rank is in one
    group = Group(job, ranks, max(messages))
    sizes = sorted({group.fitting(message) for message in messages})
    readings = iter(job.time([group.call(kind, message) for kind in KINDS for message in sizes]))
    dist.destroy_process_group(ranks)
    curves = []
    for kind in KINDS:
        row = [next(readings) for _ in sizes]
        measured = {"seconds": [r.seconds for r in row], "spread": [r.spread for r in row]}
        curves.append({"kind": kind, "size": size, "stride": stride, "bytes": sizes, **measured})
    return curves
