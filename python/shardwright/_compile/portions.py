"""A compiled backward that runs in portions. Each is a node of its own, so autograd delivers its gradients,
and their sums start, before the next one runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]


class Portions:
    """For one call of a step. `groups` holds, for each portion, the inputs whose gradients it finishes."""

    def __init__(self, groups: list[list[int]]) -> None:
        self.groups = groups
        self.remaining: Iterator[Gradients] = iter(())

    def chain(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """Makes the nodes of all portions but the first. The first one's must take the result as an input."""
        link = None
        for group in reversed(self.groups[1:]):
            link = _Portion.apply(self, link, *(inputs[k] for k in group))
        return link

    def start(self, results: Iterator[Gradients], count: int) -> Gradients:
        """Takes each portion's gradients to come. Returns the first one's, in a list for `count` inputs."""
        self.remaining = results
        first = dict(zip(self.groups[0], next(results), strict=True))
        return [first.get(k) for k in range(count)]

    def start_with(self, gradients: Gradients) -> Gradients:
        """The same for all inputs' gradients at once, which may reach an input that has no portion."""
        self.remaining = iter([[gradients[k] for k in group] for group in self.groups[1:]])
        later = {k for group in self.groups[1:] for k in group}
        return [None if k in later else gradient for k, gradient in enumerate(gradients)]


class _Portion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, portions: Portions, link: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.portions, ctx.linked = portions, link is not None
        return torch.empty(0, dtype=torch.float32, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient if ctx.linked else None, *next(ctx.portions.remaining)
