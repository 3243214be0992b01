"""SHARDWRIGHT_CHECK for one part of a program."""

import contextlib
from collections.abc import Iterator

from .._core.ops import ops


@contextlib.contextmanager
def check_ranks(timeout: float | None = None) -> Iterator[None]:
    """A context that raises if the ranks take different paths in it, or differ in a replicated tensor.

    It does for one block what `SHARDWRIGHT_CHECK=1` does for a program. Every rank must enter it.

    Args:
        timeout: How many seconds a rank waits for the others at each step.
    """
    before = ops.enter_check(timeout)
    try:
        yield
    finally:
        ops.leave_check(before)
