"""Noticing a buffer that only some ranks have changed between two calls of a model."""

from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch_private import own_buffers, versions
from .._core.ops import ops


class Buffers:
    """A buffer's values are read only if some ranks have changed it and others have not."""

    def __init__(self) -> None:
        #: By a buffer's name: its module's table, and its key there.
        self.places: dict[str, tuple[dict[str, Any], str]] = {}
        #: By name, at the last call that was accepted: the tensor and its version.
        self.accepted: dict[str, tuple[Tensor, int]] = {}
        self.changed: dict[str, tuple[Tensor, int]] = {}

    def survey(self, model: nn.Module) -> None:
        self.places = {
            f"{path}.{key}".lstrip("."): (table, key)
            for path, module in model.named_modules()
            for table in [own_buffers(module)]
            for key, _ in table.items()
        }

    def count_changes(self) -> int:
        held = {name: table[key] for name, (table, key) in self.places.items() if key in table}
        held = {name: buffer for name, buffer in held.items() if type(buffer) is Tensor}
        self.changed = {
            name: (buffer, version)
            for (name, buffer), version in zip(held.items(), versions(list(held.values())), strict=True)
            if (before := self.accepted.get(name)) is None or before[0] is not buffer or before[1] != version
        }
        return len(self.changed)

    def first_unlike(self, mesh: str) -> str | None:
        """Every rank must call this. Buffers of integers are left out: they may count a rank's own work."""
        names = list(self.places)
        if ops.first_difference(names, mesh) >= 0:
            return None
        while (k := ops.first_difference([str(name in self.changed) for name in names], mesh)) >= 0:
            buffer, _ = self.changed.get(names[k]) or self.accepted.get(names[k]) or (torch.tensor(0), 0)
            counts = buffer.is_floating_point() and buffer.layout == torch.strided
            if ops.first_difference([ops.fingerprint(buffer) if counts else ""], mesh) >= 0:
                return names[k]
            names = names[k + 1 :]
        return None

    def accept(self) -> None:
        self.accepted |= self.changed
