"""SHARDWRIGHT_CHECK for one part of a program."""

import contextlib
from collections.abc import Iterator

from .._core.ops import ops


@contextlib.contextmanager
def check_ranks(timeout: float | None = None) -> Iterator[None]:
    """Raises if the ranks take different paths in this block, or differ in a replicated tensor.

    Every rank must enter it. A rank waits `timeout` seconds for the others at each step.
    """
    before = ops.enter_check(timeout)
    try:
        yield
    finally:
        ops.leave_check(before)
