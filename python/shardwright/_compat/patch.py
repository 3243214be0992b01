"""An entry in the table of what shardwright changes in other libraries."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .tensor_methods import Method

FIRST_MESH = "from the first mesh on"


class Patch(NamedTuple):
    """One change. If its module is not imported when it is due, it is made once the module is."""

    target: str  #: "module:attribute", as pkgutil.resolve_name takes it
    reason: str
    #: Makes the new attribute from the old one. None for a change that other code makes, at `when`.
    replace: Callable[[Any], Any] | None = None
    when: str = FIRST_MESH
    adds: bool = False  #: there is no old attribute
    optional: bool = False  #: a release without the attribute is right as it is


def around(replacement: Method) -> Callable[[Method], Method]:
    """For a replacement that takes the original, and then the arguments of the call."""
    return lambda original: functools.wraps(original)(lambda *a, **k: replacement(original, *a, **k))
