"""Sizes in bytes, as any argument takes them."""

import math
from numbers import Real

from .errors import InputError, checking
from .ops import ops


def byte_count(name: str, size: object) -> int | None:
    """Reads the argument `name`: any kind of number, or text with a unit. Infinity, for no limit, is None."""
    if isinstance(size, str):
        with checking():
            return ops.parse_bytes(size, name)
    if not isinstance(size, Real) or isinstance(size, bool) or not float(size) >= 0:
        raise InputError(f'{name} is {size!r:.80}. Pass a number of bytes, or text such as "24GB".')
    return None if size == math.inf else int(float(size))
