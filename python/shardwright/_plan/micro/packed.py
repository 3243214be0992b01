"""Cutting the images, videos and sounds that a model of transformers takes packed, with no entry per row.

They belong to the rows by placeholder tokens, in order. The code that unpacks them reads values, so no trial
can follow the rows through it. `keeps_rows_apart` tests that by results instead.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.tensors import full
from ..._core.walker import map_tensors, tensors_in
from ..._model.arguments import Arguments, require_loss
from ..._model.dry_run import dry_run
from ..block_calls import STATE_DEPTH, snapshot, without_dynamo
from .pieces import batch_size, map_cut, piece_of, rows_of_piece, rows_picked

#: The words by which transformers names each kind's arguments. The first that fits counts.
KINDS = {"video": ("video", "per_grid"), "audio": ("audio", "feature"), "image": ("image", "pixel")}
#: The share of their size by which rounding may move values, in half precision and otherwise.
HALF_ROUNDING, ROUNDING = 0.03, 1e-3

#: In the place of a token: the argument has one entry for each row, which may be padding.
PER_ROW = -1

#: By an argument's keyword, the token that stands for its entries.
Tokens = Mapping[str, int]
#: By the same keywords: for each row where its entries begin, and then where all end.
Bounds = Mapping[str, Sequence[int]]


def tokens_of(model: nn.Module, arguments: Arguments) -> Tokens:
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    ids, found = _ids_in(arguments), {}
    for name, value in arguments[1].items() if ids is not None else ():
        kind = next((kind for kind, words in KINDS.items() if any(word in name for word in words)), None)
        named = (getattr(own, f"{kind}_token_{end}", None) for own in configs for end in ("id", "index"))
        token = next((token for token in named if isinstance(token, int)), None)
        if token is not None and isinstance(value, Tensor) and value.dim() and value.shape != ids.shape:  # type: ignore[union-attr]
            found[name] = token
    return found


def readings_of(model: nn.Module, arguments: Arguments) -> Iterator[tuple[Tokens, Bounds]]:
    """The ways to take the arguments. One that has as many entries as there are rows may mean either."""
    if not (tokens := tokens_of(model, arguments)):
        return
    rows = batch_size(without(arguments, tokens))
    padded = {name: PER_ROW if len(arguments[1][name]) == rows else token for name, token in tokens.items()}
    for way in [tokens] if padded == tokens else [tokens, padded]:
        if (bounds := bounds_of(arguments, way)) is not None:
            yield way, bounds


def _ids_in(arguments: Arguments) -> Tensor | None:
    ids = arguments[1].get("input_ids", next(iter(arguments[0]), None))
    return ids if isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_meta else None


def without(arguments: Arguments, names: Tokens | Bounds) -> Arguments:
    return arguments[0], {name: value for name, value in arguments[1].items() if name not in names}


def bounds_of(arguments: Arguments, tokens: Tokens) -> Bounds | None:
    """An argument has one entry for each run of its token, equally many for each token, or one a row."""
    ids = _ids_in(arguments)
    assert ids is not None
    on_host, bounds = full(ids).cpu(), {}
    for name, token in tokens.items():
        marks, length = on_host == token, len(arguments[1][name])
        counts, total = marks.sum(1), max(int(marks.sum()), 1)
        runs = counts - (marks[:, 1:] & marks[:, :-1]).sum(1)
        ways = runs, counts * length // total, torch.ones_like(counts)
        if (way := next((way for way in ways if way.sum() == length), None)) is None:
            return None
        bounds[name] = [0, *way.cumsum(0).tolist()]
    return bounds


def packed_piece(
    arguments: Arguments, cut: Sequence[bool], bounds: Bounds, index: int, count: int
) -> Arguments:
    """`cut` is for the other arguments."""
    others = without(arguments, bounds)
    rows = rows_of_piece(others, cut, index, count)
    return _with_entries(piece_of(others, cut, index, count), arguments, bounds, rows)


def packed_rows(arguments: Arguments, cut: Sequence[bool], bounds: Bounds, rows: Sequence[int]) -> Arguments:
    others = without(arguments, bounds)
    picked = map_cut(others, cut, lambda tensor: rows_picked(batch_size(others), rows, tensor))
    return _with_entries(picked, arguments, bounds, rows)


def _with_entries(others: Arguments, arguments: Arguments, bounds: Bounds, rows: Sequence[int]) -> Arguments:
    """Rows that have no entry of an argument do not get it."""
    named = {}
    for name, value in arguments[1].items():
        if name not in bounds:
            named[name] = others[1][name]
        elif entries := [k for row in rows for k in range(bounds[name][row], bounds[name][row + 1])]:
            named[name] = value.index_select(0, torch.tensor(entries, device=value.device))
    return others[0], named


def sample_rows(bounds: Bounds) -> list[int]:
    """Two rows that have entries of as many arguments as possible. They may be the same one."""
    kinds = [
        {name for name, own in bounds.items() if own[row + 1] > own[row]}
        for row in range(len(next(iter(bounds.values()))) - 1)
    ]
    first = max(range(len(kinds)), key=lambda row: len(kinds[row]))
    second = max(range(len(kinds)), key=lambda row: (len(kinds[row] - kinds[first]), len(kinds[row]), row))
    return [first, second]


def keeps_rows_apart(
    model: nn.Module, blocks: Sequence[nn.Module], arguments: Arguments, cut: Sequence[bool], bounds: Bounds
) -> bool:
    """Whether each row's entries reach only that row of the last block's output, whatever other rows there
    are, and reach the loss only through that output."""
    rows = sample_rows(bounds)
    both, *alone = (packed_rows(arguments, cut, bounds, own) for own in (rows, rows[:1], rows[1:]))
    disturbed = both[0], dict(both[1])
    for name in (name for name in bounds if name in both[1] and both[1][name].is_floating_point()):
        values, count = both[1][name], bounds[name][rows[0] + 1] - bounds[name][rows[0]]
        disturbed[1][name] = torch.cat([3 - 8 * values[:count], values[count:]])
    (together, _, last), *apart = (_watched(model, blocks, own, None) for own in (both, *alone))
    if last is None or len(together) != 2:
        return False
    (before, loss, _), (after, other_loss, _) = (
        _watched(model, blocks, own, last) for own in (both, disturbed)
    )
    pairs = [
        (before[1], after[1]),
        (loss, other_loss),
        *zip(together, (own[0][0] for own in apart), strict=True),
    ]
    return all(itertools.starmap(_is_close, pairs)) and not _is_close(before[0], after[0])


def _watched(
    model: nn.Module, blocks: Sequence[nn.Module], arguments: Arguments, last: nn.Module | None
) -> tuple[Tensor, Tensor, nn.Module | None]:
    """The last block's first output, the loss and that block. If that is given, the model keeps its mode and
    goes on from a fixed output. Otherwise it runs without dropout."""
    seen: list[Any] = [torch.empty(0), None]

    def note(block: nn.Module, _: object, output: object) -> object:
        seen[:] = *tensors_in(output)[:1], block
        return map_tensors(torch.ones_like, output) if block is last else None

    with dry_run(model), without_dynamo(), torch.no_grad():
        for block in blocks:
            block.register_forward_hook(note)
        if last is None:
            model.eval()
        args, kwargs = snapshot(arguments, STATE_DEPTH + 2)
        loss = require_loss(model(*args, **kwargs))
    return full(seen[0]), full(loss), seen[-1]


def _is_close(one: Tensor, other: Tensor) -> bool:
    is_half = one.itemsize < 4 or torch.is_autocast_enabled(one.device.type)
    one, other = one.double().nan_to_num(0), other.double().nan_to_num(0)
    return bool((one - other).norm() <= (HALF_ROUNDING if is_half else ROUNDING) * one.norm())
