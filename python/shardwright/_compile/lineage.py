"""Which outputs of a function are computed from which others, as autograd sees it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


class Lineage:
    """Outputs go by their positions, and a set of them is a mask of bits."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        edges = {(y.grad_fn, y.output_nr): k for k, y in enumerate(outputs) if y.grad_fn is not None}
        reached = _outputs_behind(edges)
        #: For each output, all that it is computed from.
        self.sources = [reached.get(y.grad_fn, 0) for y in outputs]
        #: For each output, the fewest of its sources through which all of them are reached.
        self.nearest = [list(members(own & ~self.sources_of(own))) for own in self.sources]
        #: Those that have a gradient, each after its sources.
        self.order = sorted(edges.values(), key=lambda k: self.sources[k].bit_count())
        #: Those that another is computed from.
        self.inner = sorted({k for nearest in self.nearest for k in nearest})

    def sources_of(self, outputs: int) -> int:
        found = 0
        # A late output mostly stands for many earlier ones.
        while outputs:
            k = outputs.bit_length() - 1
            found |= self.sources[k]
            outputs &= ~(found | 1 << k)
        return found


def members(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _outputs_behind(edges: dict[tuple[Any, int], int]) -> dict[Any, int]:
    """For each node behind these edges of the autograd graph, the set of those edges that it leads to."""
    reached: dict[Any, int] = {None: 0}
    todo = [node for node, _ in edges] if len(edges) > 1 else []
    while todo:
        node = todo[-1]
        following = () if node in reached else node.next_functions
        if unknown := [child for child, _ in following if child not in reached]:
            todo += unknown
            continue
        mask = reached.get(todo.pop(), 0)
        for edge in following:
            mask |= reached[edge[0]] | (1 << edges[edge] if edge in edges else 0)
        reached[node] = mask
    return reached
