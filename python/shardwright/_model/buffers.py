"""Noticing a buffer that only some ranks have changed between two calls of a model."""

import weakref
from typing import Any

from torch import nn

from .._compat.torch_private import own_buffers, versions
from .._core.ops import ops


class Buffers:
    """Their values are read only if the ranks have not all changed the same ones."""

    def __init__(self) -> None:
        #: By a buffer's name: its module's table, and its key there.
        self.places: dict[str, tuple[dict[str, Any], str]] = {}
        #: By name: the tensor and its version, at the last call that was accepted and at this one.
        self.accepted: dict[str, tuple[weakref.ref[Any], int]] = {}
        self.changed: dict[str, tuple[weakref.ref[Any], int]] = {}

    def survey(self, model: nn.Module) -> None:
        self.places = {
            f"{path}.{key}".lstrip("."): (own_buffers(module), key)
            for path, module in model.named_modules()
            for key, buffer in own_buffers(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        }

    def count_changes(self) -> int:
        self.changed = {}
        for name, (table, key) in self.places.items():
            if (buffer := _held(table, key)) is None:
                continue
            (version,), before = versions([buffer]), self.accepted.get(name)
            if before is None or before[0]() is not buffer or before[1] != version:
                self.changed[name] = weakref.ref(buffer), version
        return len(self.changed)

    def first_unlike(self, mesh: str) -> str | None:
        """Every rank must call this."""
        if ops.first_difference(list(self.changed), mesh) < 0:
            return None
        buffers = [_held(table, key) for table, key in self.places.values()]
        k = ops.first_difference(["" if b is None else ops.fingerprint(b) for b in buffers], mesh)
        return None if k < 0 else [*self.places, "a buffer"][min(k, len(buffers))]

    def accept(self) -> None:
        self.accepted |= self.changed


def _held(table: dict[str, Any], key: str) -> Any:
    """A script module's table has no `get`."""
    return table[key] if key in table else None  # noqa: SIM401
