"""A trial's first run, which notes sizes and Python numbers. What the second changes grows with the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._compat.torch_private import schema_of
from ..._core.walker import tensors_in
from ..._model.arguments import Arguments
from .buffer_writes import BufferWrites
from .rows import check_indices
from .watch import Place, Watcher, bound, flat_tensors, name_of

#: The rows of the two runs. They hold the same data, so that the model takes the same branches.
SAMPLES = (0, -1), (0, -1, 0)

FILLS = ("zeros", "ones", "full", "empty", "empty_strided", "rand", "randn", "randint", "normal")
FACTORIES = {*FILLS, *(f"{name}_like" for name in FILLS), *(f"new_{name}" for name in FILLS)}


def forget(_: object) -> None:
    """Takes what autograd would save. A trial enables gradients as the step will, but runs no backward."""


class Note(NamedTuple):
    shapes: list[torch.Size]
    numbers: dict[str, Any]
    sizes: dict[str, Any]

    @staticmethod
    def of(op: Any, values: dict[str, Any], results: list[Tensor]) -> "Note":
        numbers, sizes = {}, {}
        for argument in schema_of(op).arguments:
            value, kind = values[argument.name], str(argument.type)
            if isinstance(value, int | float) and "int" not in kind:
                numbers[argument.name] = value
            elif "int" in kind:
                sizes[argument.name] = value
        if name_of(op) == "lift_fresh" and results[0].numel() <= 64:
            sizes["data"] = repr(results[0].tolist())
        return Note([result.shape for result in results], numbers, sizes)


class FirstRun(Watcher):
    def __init__(self, names: Sequence[str], cut: Sequence[bool], buffers: BufferWrites | None) -> None:
        super().__init__()
        self.names, self.cut, self.buffers = names, cut, buffers
        self.notes: dict[Place, Note] = {}
        #: Per tensor: whether rows went into it, and the uncut arguments that did before any rows.
        self.sources = WeakIdKeyDictionary()
        self.blamed: str | None = None

    def arrive(self, arguments: Arguments) -> None:
        for tensor, name, cut in zip(tensors_in(arguments), self.names, self.cut, strict=True):
            self.sources[tensor] = cut, name if tensor.dim() and not cut else None

    def note_rows(self, tensor: Tensor) -> None:
        self.sources[tensor] = True, None

    def leave_block(self, name: str, output: object) -> None:
        if self.buffers:
            with self.paused():
                self.buffers.look(name)

    def operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        place, values = self.place(op), bound(op, args, kwargs)
        sources = [self.sources.setdefault(t, (False, None)) for t in flat_tensors(list(values.values()))]
        self.blamed = next((name for _, name in sources if name), None)
        check_indices(op, values)
        result = op(*args, **kwargs)
        self.notes[place] = Note.of(op, values, flat_tensors(result))
        has_rows = any(rows for rows, _ in sources) and name_of(op) not in FACTORIES
        for tensor in flat_tensors(result):
            self.sources[tensor] = has_rows, None if has_rows else self.blamed
        self.blamed = None
        return result
