"""Doing for the other micro-batches what the model has just done to the first one's labels and masks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .watch import flat_tensors, name_of


class _Entry(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    results: list[Tensor]


class Tape:
    """It is recorded anew in each step, so it holds this step's shapes and Python numbers."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = inputs
        self.entries: list[_Entry] = []
        #: By a view's id, that of the tensor whose memory it has.
        self.bases: dict[int, int] = {}

    def record(self, op: Any, args: Any, kwargs: Any, result: object) -> None:
        results, name = flat_tensors(result), name_of(op)
        if name == "lift_fresh":
            self.record_constant(results[0])
        elif name.startswith("new_") or not any(
            t.requires_grad for t in flat_tensors([*args, *kwargs.values()])
        ):
            self.entries.append(_Entry(op, args, kwargs, results))
            if op.is_view:
                self.bases |= dict.fromkeys(map(id, results), self.base(args[0]))

    def record_constant(self, tensor: Tensor) -> None:
        """Each replay gets a copy, since the model may write to it."""
        self.entries.append(_Entry(torch.ops.aten.clone.default, (tensor.clone(),), {}, [tensor]))

    def base(self, tensor: Tensor) -> int:
        return self.bases.get(id(tensor), id(tensor))

    def replayer(self, wanted: Any) -> Callable[[Sequence[Tensor]], Any]:
        """A function from other inputs to `wanted`, a list, with the tensors that those would have led to."""
        needed, entries = set(map(self.base, flat_tensors(wanted))), []
        for entry in reversed(self.entries):
            if not needed.isdisjoint(map(self.base, entry.results)):
                entries.append(entry)
                if not (name_of(entry.op).startswith("new_")):
                    needed.update(map(self.base, flat_tensors([*entry.args, *entry.kwargs.values()])))

        def replay(inputs: Sequence[Tensor]) -> Any:
            others = dict(zip(map(id, self.inputs), inputs, strict=True))

            def other(value: Any) -> Any:
                return (
                    [*map(other, value)] if isinstance(value, list | tuple) else others.get(id(value), value)
                )

            for op, args, kwargs, results in reversed(entries):
                result = op(*other(args), **{key: other(value) for key, value in kwargs.items()})
                others.update(zip(map(id, results), flat_tensors(result), strict=True))
            return other(wanted)

        return replay
