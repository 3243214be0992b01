"""Masks that are kept as ranges, in a graph of Dynamo's. Dynamo itself sees only dense ones.

The graph has two subgraphs for a long mask: one for all of it, and one for a strip of its columns. Only when
it runs is it known whether the sequence is split, and so which of them is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._core.ops import ops
from .._core.traced_maps import erase_call
from . import range_masks
from .dynamo_private import as_subgraph, constant_in_graphs
from .range_masks import RangeMask, Ranges, with_dense_masks


@constant_in_graphs
def _declare_marks() -> bool:
    torch.compiler.allow_in_graph([_either, _mask_of])
    return True


def traced_mask(
    dense: Callable[[], Tensor], strip: Callable[[Tensor], Tensor], embeddings: Tensor, padding: Tensor | None
) -> Tensor:
    _declare_marks()
    first = torch.zeros((), dtype=torch.long, device=embeddings.device)
    return _either(as_subgraph(dense), as_subgraph(strip, first), first, embeddings, padding)


def _either(
    dense: Tensor, strip: Tensor, first: Tensor, embeddings: Tensor, padding: Tensor | None
) -> Tensor:
    return dense


def put_off_masks(module: fx.GraphModule, keeps_dense: bool) -> None:
    for mark in module.graph.find_nodes(op="call_function", target=_either):
        given: Any = mark.args
        dense, strip = (result.args[0] for result in given[:2])
        place = strip.args.index(given[2])
        mark.target = _made
        mark.args = dense.args, strip.args, place, None if keeps_dense else given[3], given[4]
        erase_call(dense)
        erase_call(strip)
    for mark in module.graph.find_nodes(op="call_function", target=_mask_of):
        mark.target = _mask_with


def _made(
    dense: Sequence[Any], strip: Sequence[Any], place: int, embeddings: Tensor | None, padding: Tensor | None
) -> Any:
    """The first two are a subgraph and its operands."""

    def columns(first: int) -> Any:
        return strip[0].forward(*strip[1:place], strip[place] + first, *strip[place + 1 :])[0]

    if embeddings is not None and range_masks.suits(embeddings):
        ops.need_host("it keeps a mask as ranges")
        if (mask := range_masks.as_ranges(columns, embeddings, padding)) is not None:
            return mask
    return dense[0].forward(*dense[1:])[0]


class _Argument(NamedTuple):
    """Stands for a mask that a compiled block is given."""

    ranges: Tensor


def for_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def closed(value: Any) -> Any:
        is_ranged = isinstance(value, RangeMask) and not value.may_have_changed()
        return _Argument(value.ranges.on_device) if is_ranged else with_dense_masks(value)

    if not Ranges.alive:
        return args, kwargs
    return tuple(map(closed, args)), {name: closed(value) for name, value in kwargs.items()}


def opened(value: Any) -> Any:
    """Dynamo traces this."""
    if not isinstance(value, _Argument):
        return value
    if torch.compiler.is_dynamo_compiling() and _declare_marks():
        return _mask_of(value.ranges)
    return _mask_with(value.ranges)


def _mask_of(ranges: Tensor) -> Tensor:
    return ranges.new_empty((ranges.size(1), 1, ranges.size(2), ranges.size(2)), dtype=torch.bool)


def _mask_with(ranges: Tensor) -> Tensor:
    ops.need_host("it takes a mask of ranges")
    return next(own for own in Ranges.alive if own.on_device.data_ptr() == ranges.data_ptr()).as_mask()
