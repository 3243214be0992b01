"""Masks that are kept as ranges, in a graph of Dynamo's. Dynamo itself takes them for dense ones.

The graph has two subgraphs for a long mask: one for all of it, and one for a strip of its columns. Only when
it runs is it known whether the sequence is split, and so which of them is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._core.ops import ops
from .._core.traced_maps import erase_call
from . import range_masks
from .dynamo_private import as_subgraph, constant_in_graphs, example_of
from .range_masks import RangeMask, Ranges
from .torch_private import versions


@constant_in_graphs
def _declare_mark() -> bool:
    torch.compiler.allow_in_graph(_either)
    return True


def traced_mask(
    dense: Callable[[], Tensor], strip: Callable[[Tensor], Tensor], embeddings: Tensor, padding: Tensor | None
) -> Tensor:
    _declare_mark()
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


def as_ordinary_input(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Dynamo makes its stand-in for a plain tensor. Its guards and its graph get the mask itself."""
    if type(value) is not RangeMask:
        return original(builder, value)
    mask: Any = value
    mask.__class__ = Tensor
    try:
        return original(builder, mask)
    finally:
        mask.__class__ = RangeMask


def open_masks(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A recording takes no subclass, so the graph gets the ranges of each mask among its inputs, and finds
    the mask by those. Returns what makes its arguments."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    places = [k for k, example in enumerate(examples) if isinstance(example, RangeMask)]
    # Only the dense mask would keep a write.
    written = {k: any(versions([example_of(inputs[k])])) for k in places}
    for given in (inputs[k] for k in places):
        if users := sorted(given.users):
            with graph.inserting_before(users[0]):
                mask = graph.call_function(_mask_with, (given,))
            mask.meta["example_value"] = example_of(given)
            for user in users:
                user.replace_input_with(given, mask)

    def closed(args: Sequence[Any]) -> Sequence[Any]:
        if not places:
            return args
        return [_closed(value, written[k]) if k in places else value for k, value in enumerate(args)]

    return closed


def _closed(mask: RangeMask, is_written: bool) -> Tensor:
    return mask.ranges.dense() if is_written or mask.may_have_changed() else mask.ranges.on_device


def _mask_with(ranges: Tensor) -> Tensor:
    if ranges.dtype == torch.bool:
        return ranges
    ops.need_host("it takes a mask of ranges")
    return next(own for own in Ranges.alive if own.on_device.data_ptr() == ranges.data_ptr()).as_mask()
