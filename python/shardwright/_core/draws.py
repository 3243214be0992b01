"""Random numbers for code that runs on plain shards: each shard's own, from generators that stay in step."""

import contextlib
import ctypes
import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._compat.torch_private import backward_pass_id, plugins_recorder
from .ops import ops

#: No mesh has more ranks than this.
MAX_SHARDS = 1 << 19
#: How far apart the shards draw in a GPU's stream. A job does not come this far.
SHARD_DISTANCE = 1 << 44


@contextlib.contextmanager
def draws_of_shard(mesh: str, apart: Sequence[bool], on_gpu: bool) -> Iterator[None]:
    """Ranks draw other numbers along the axes that are `apart`, and equal ones along the rest.

    These follow from the generators' states alone, so a recomputation repeats them. Afterwards the generators
    move on alike on all ranks if any rank has drawn, and otherwise are as they were.
    """
    if ops.is_virtual(mesh):
        yield
        return
    with contextlib.ExitStack() as stack:
        if not ops.shares_random():
            # The state that a recomputation has restored says nothing about how the ranks are seeded.
            with plugins_recorder(False):
                ops.enter_shared_random(mesh, backward_pass_id() < 0)
            stack.callback(ops.leave_shared_random)
        words = ",".join("S0" if each else "R" for each in apart)
        ((shard, end),) = ops.local_ranges([MAX_SHARDS], mesh, words)
        if end - shard == MAX_SHARDS:
            yield
            return
        streams: list[_HostStream | _GpuStream] = [_HostStream(), *([_GpuStream()] if on_gpu else [])]
        try:
            for stream in streams:
                stream.enter(shard)
            yield
        finally:
            used = [stream.leave() for stream in streams]
        for stream, counts in zip(streams, zip(*ops.counts_of_ranks(used, mesh), strict=True), strict=True):
            if any(counts):
                ops.need_host("each shard draws its own random numbers")
                stream.advance(max(counts))


def _bytes_of(state: Tensor) -> bytes:
    """Runs no operator, so no mode or tracer sees it."""
    return ctypes.string_at(state.data_ptr(), state.nbytes)


class _HostStream:
    """The CPU's generator cannot jump, so a shard's is seeded from it."""

    def __init__(self) -> None:
        self.generator = torch.default_generator
        self.shared = self.start = self.generator.get_state()

    def enter(self, shard: int) -> None:
        digest = hashlib.sha256(_bytes_of(self.shared) + str(shard).encode()).digest()
        self.start = self.generator.manual_seed(int.from_bytes(digest[:8], "little")).get_state()

    def leave(self) -> int:
        used = _bytes_of(self.generator.get_state()) != _bytes_of(self.start)
        self.generator.set_state(self.shared)
        return int(used)

    def advance(self, _: int) -> None:
        torch.rand((), generator=self.generator, device="cpu")


class _GpuStream:
    """The state is a seed and an offset, in host memory. A CUDA graph records offsets, but not seeds, and
    allows only get_state and set_state for them."""

    def __init__(self) -> None:
        self.generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self.state = self.generator.get_state()
        self.offset = ctypes.c_uint64.from_address(self.state.data_ptr() + 8)
        self.shared = self.start = self.offset.value

    def _move_to(self, offset: int) -> None:
        self.offset.value = offset
        self.generator.set_state(self.state)

    def enter(self, shard: int) -> None:
        self.start = self.shared + shard * SHARD_DISTANCE
        self._move_to(self.start)

    def leave(self) -> int:
        now = int.from_bytes(_bytes_of(self.generator.get_state())[8:], "little")
        self._move_to(self.shared)
        return max(now - self.start, 0)

    def advance(self, count: int) -> None:
        self._move_to(self.shared + count)
