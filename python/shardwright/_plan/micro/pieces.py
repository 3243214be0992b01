"""Cutting a call's arguments into equal micro-batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..._core.tensors import is_sharded
from ..._core.walker import map_tensors, tensors_in
from ..._model.arguments import Arguments, map_arguments

#: How many choices of the arguments to cut are tried, and how many of those may have flattened ones.
MOST_CHOICES, MOST_FLATTENED = 15, 3


def batch_size(arguments: Arguments) -> int:
    return next((len(tensor) for tensor in tensors_in(arguments) if tensor.dim()), 1)


def tensor_names(model: nn.Module, arguments: Arguments) -> list[str]:
    names: list[str] = []

    def note(name: str, tensor: Tensor) -> Tensor:
        names.append(name)
        return tensor

    map_arguments(model, arguments, note)
    return names


def is_flattened(tensor: Tensor, rows: int) -> bool:
    """Whether its dim 0 could hold several entries for each row, as the patches of equal images do."""
    return tensor.dim() > 1 and len(tensor) > rows > 0 and len(tensor) % rows == 0


def choices_to_cut(arguments: Arguments) -> Iterator[list[bool]]:
    """First every tensor that is as long as the first. Then flattened ones too. Then fewer, as lengths may
    agree by chance."""
    tensors, rows = tensors_in(arguments), batch_size(arguments)
    long = [k for k, tensor in enumerate(tensors) if tensor.dim() and len(tensor) == rows]
    flat = [k for k, tensor in enumerate(tensors) if is_flattened(tensor, rows)]
    more = (
        {*long, *group} for count in range(len(flat), 0, -1) for group in itertools.combinations(flat, count)
    )
    fewer = (
        {*long} - {*group}
        for count in range(1, len(long))
        for group in itertools.combinations(long[:0:-1], count)
    )
    choices = itertools.chain([{*long}], itertools.islice(more, MOST_FLATTENED), fewer)
    for chosen in itertools.islice(choices, MOST_CHOICES):
        yield [k in chosen for k in range(len(tensors))]


def has_packed(arguments: Arguments, cut: Sequence[bool]) -> bool:
    """Whether more than a list of numbers has no entry per row. Such are the patches of all of a batch's
    images, which a model takes in no other form."""
    pairs, rows = zip(tensors_in(arguments), cut, strict=True), batch_size(arguments)
    return any(tensor.dim() > 1 and not (own and len(tensor) == rows) for tensor, own in pairs)


def with_rows(tensor: Tensor, rows: int, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """`pick` selects along dim 0 of a tensor that has one entry per row."""
    return pick(tensor) if len(tensor) == rows else pick(tensor.unflatten(0, (rows, -1))).flatten(0, 1)


def map_cut(
    arguments: Arguments,
    cut: Sequence[bool],
    change: Callable[[Tensor], Tensor],
    otherwise: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Arguments:
    flags = iter(cut)
    changed: Arguments = map_tensors(lambda t: change(t) if next(flags) else otherwise(t), arguments)
    return changed


def piece_count(rows: int, planned_count: int, planned_rows: int) -> int:
    """The plan's count if it divides the rows. Else the fewest equal pieces that take no more memory."""
    if rows and rows % planned_count == 0:
        return planned_count
    largest = max(planned_rows // planned_count, -(-rows // planned_count), 1)
    return max(rows // max(size for size in range(1, largest + 1) if rows % size == 0), 1)


def rows_picked(count: int, rows: Sequence[int], tensor: Tensor) -> Tensor:
    """Of a batch of `count`."""
    index = torch.tensor([row % count for row in rows], device=tensor.device)
    return with_rows(tensor, count, lambda own: own.index_select(0, index))


def _is_spread(arguments: Arguments, cut: Sequence[bool]) -> bool:
    """Of rows that are spread over the ranks, every count-th leaves each rank its share."""
    return any(own and is_sharded(tensor) for tensor, own in zip(tensors_in(arguments), cut, strict=True))


def rows_of_piece(arguments: Arguments, cut: Sequence[bool], index: int, count: int) -> range:
    rows = batch_size(arguments)
    if _is_spread(arguments, cut):
        return range(index, rows, count)
    return range(index * rows // count, (index + 1) * rows // count)


def piece_of(arguments: Arguments, cut: Sequence[bool], index: int, count: int) -> Arguments:
    if count == 1:
        return arguments
    if _is_spread(arguments, cut):
        rows = batch_size(arguments)
        return map_cut(
            arguments, cut, lambda t: with_rows(t, rows, lambda own: own[index::count]).contiguous()
        )
    return map_cut(arguments, cut, lambda t: t.narrow(0, index * (len(t) // count), len(t) // count))
