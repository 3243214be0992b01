"""Watching the gradient of one use of a tensor, without changing what the model computes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.walker import MAX_NESTING


class Tap(torch.autograd.Function):
    """Its result shares the input's memory but is no view to autograd, so a write to it keeps this node."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, back: Callable[[Tensor | None], Tensor | None]) -> Tensor:
        context.back = back
        context.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        return context.back(gradient), None


class Rejoin(torch.autograd.Function):
    """Gives a tensor the history of a write to its tapped alias."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, _: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, gradient


def swapped(value: Any, change: Callable[[str, Tensor], Tensor], path: str, depth: int = 0) -> Any:
    """Unlike map_leaves, this writes to containers, since a module may change one that it is given."""
    if isinstance(value, Tensor):
        return change(path, value)
    if depth > MAX_NESTING:
        return value
    if isinstance(value, tuple):
        parts = [swapped(part, change, f"{path}[{k}]", depth + 1) for k, part in enumerate(value)]
        same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if same else getattr(type(value), "_make", type(value))(parts)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, dict | type)
    table = getattr(value, "__dict__", None) if is_record else value
    if isinstance(table, list | dict):
        for key, part in list(enumerate(table) if isinstance(table, list) else table.items()):
            if (new := swapped(part, change, f"{path}[{key!r}]", depth + 1)) is not part:
                table[key] = new
    return value
