"""FlexAttention on sharded tensors: each rank runs it on its own queries, beside all of their keys."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg

from .._core.ops import ops
from .._core.placements import Placements, Split
from .._core.tensors import is_ours
from .tensor_methods import Method

#: The block size of the mask that FlexAttention makes when it is given none.
NO_BLOCKS = 1 << 30

_asked = threading.local()
_mods: dict[str, Method] = {}


@contextlib.contextmanager
def with_fused_kernels() -> Iterator[None]:
    """Around a graph that the program wanted Inductor to compile."""
    before, _asked.fused = getattr(_asked, "fused", False), True
    try:
        yield
    finally:
        _asked.fused = before


@functools.cache
def _kernel(fused: bool) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention) if fused else flex_attention


def _interned(mod: Method) -> Method:
    """Each call in a graph has its own copy, for which the kernel would be compiled again."""
    if not isinstance(mod, torch.fx.GraphModule) or any(node.op == "get_attr" for node in mod.graph.nodes):
        return mod
    numbers = {node: k for k, node in enumerate(mod.graph.nodes)}
    steps = [
        (
            None if node.op == "placeholder" else node.target,
            map_arg((node.args, node.kwargs), lambda n: f"%{numbers[n]}"),
        )
        for node in numbers
    ]
    return _mods.setdefault(repr(steps), mod)


class Indices:
    """The indices of one dim that this rank has."""

    def __init__(self, edges: Sequence[int], device: torch.device) -> None:
        self.edges, self.device = edges, device
        self.first = edges[0] if edges else 0
        self.table = self.in_blocks(1) if len(edges) > 2 else None

    def in_blocks(self, size: int) -> Tensor:
        ranges = zip(self.edges[::2], self.edges[1::2], strict=True)
        return torch.cat([torch.arange(a // size, -(-b // size), device=self.device) for a, b in ranges])


def _translated(mod: Method, buffers: Sequence[Any], own: Sequence[Indices]) -> Method:
    """A score_mod or mask_mod that takes positions in this rank's piece."""
    places = [(indices.first, indices.table) for indices in own]

    def whole(positions: Sequence[Tensor]) -> list[Tensor]:
        return [
            k + first if table is None else table[k]
            for k, (first, table) in zip(positions, places, strict=True)
        ]

    def on_pieces(*args: Tensor) -> Any:
        return mod(*args[:-4], *whole(args[-4:-1]), args[-1], *buffers)

    return on_pieces


def _own_blocks(mask: Sequence[Any], mod: Method, own: Sequence[Indices], lengths: tuple[int, int]) -> Any:
    """`mask` is a BlockMask as a tuple. Its tensors are indexed by sample, head and block of queries."""
    from torch.nn.attention.flex_attention import BlockMask

    def rows(blocks: Tensor | None) -> Tensor | None:
        if blocks is None:
            return None
        for dim, size in enumerate((1, 1, mask[-3])):
            if blocks.size(dim) > 1:
                blocks = blocks.index_select(dim, own[dim].in_blocks(size))
        return blocks

    counts, indices, full_counts, full_indices = map(rows, mask[2:6])
    assert counts is not None and indices is not None
    return BlockMask.from_kv_blocks(
        counts,
        indices,
        full_counts,
        full_indices,
        (mask[-3], mask[-2]),
        lambda b, h, q, k: mod(b, h, q, k),
        lengths,
    )


def back_in_sequence(result: Tensor, query: Tensor) -> Tensor:
    """Results of queries that were moved go back to the sequence's own split."""
    placed = Placements.of(result)
    home = Placements(
        own if isinstance(own, Split) and own.dim == 2 else word
        for word, own in zip(placed, Placements.of(query) if is_ours(query) else placed, strict=True)
    )
    return result if home == placed else ops.reshard(result, str(home))


def attend(original: Method, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The replacement for the call of FlexAttention's operator. It is handed the original."""
    query, key, value, score_mod, mask, scale, options, *lifted = *args, *kwargs.values()
    of_scores, of_mask = (*lifted, (), ())[:2]
    sharded = [t for t in (query, key, value, *of_scores, *of_mask, *mask) if is_ours(t)]
    if not sharded:
        return original(operator, *args, **kwargs)
    from torch.nn.attention.flex_attention import AuxRequest

    mesh, has_blocks = ops.mesh_of(sharded[0]), mask[-3] != NO_BLOCKS
    of_queries, of_keys, repeats = ops.place_flex_attention(
        query, key, sharded[0], mask[-3] if has_blocks else 0
    )
    if repeats:
        key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    # A learnt tensor in score_mod is whole on each rank, and its gradient a sum over them.
    learnt = [t for t in of_scores if isinstance(t, Tensor) and t.requires_grad]
    whole = ",".join("R" * len(of_queries.split(",")))
    pieces, _ = ops.enter_local(
        [query, key, value, *learnt], mesh, [of_queries, of_keys, of_keys] + [whole] * len(learnt)
    )
    plain = dict(zip(map(id, learnt), pieces[3:], strict=True))
    of_scores, of_mask = (
        [plain[id(t)] if id(t) in plain else ops.full(t) if is_ours(t) else t for t in buffers]
        for buffers in (of_scores, of_mask)
    )
    mask = [ops.full(t) if is_ours(t) else t for t in mask]

    rows = pieces[0].shape[:3]
    if rows.numel() == 0:  # Backward must still come this way, for the other ranks' gradients.
        nothing = sum(piece.flatten()[:0].sum() for piece in pieces)
        output = pieces[0].new_zeros(*rows, value.size(3)) + nothing
        totals = peaks = output.sum(3, dtype=torch.promote_types(query.dtype, torch.float32))
    else:
        own = [Indices(edges, query.device) for edges in ops.local_ranges(query.shape, mesh, of_queries)[:3]]
        on_scores = _translated(_interned(score_mod), of_scores, own)
        on_mask = _translated(_interned(mask[-1]), of_mask, own)
        output, (totals, peaks) = _kernel(getattr(_asked, "fused", False))(
            *pieces[:3],
            lambda score, b, h, q, k: on_scores(score, b, h, q, k),
            _own_blocks(mask, on_mask, own, (rows[2], key.size(2))) if has_blocks else None,
            scale,
            enable_gqa=pieces[0].size(1) != pieces[1].size(1),
            kernel_options={
                name: option for name, option in options.items() if not name.startswith("OUTPUT_")
            },
            return_aux=AuxRequest(
                lse=options.get("OUTPUT_LOGSUMEXP", False), max_scores=options.get("OUTPUT_MAX", False)
            ),
        )

    def joined(piece: Tensor | None, shape: Sequence[int], unit: float) -> Tensor:
        if piece is None:
            return torch.empty(0, device=query.device)
        piece = piece if unit == 1 else piece / unit
        return back_in_sequence(ops.from_local(piece, mesh, of_queries, shape), query)

    # The operator gives these two as logarithms to base 2.
    unit = 1 if options.get("BACKEND") == "FLASH" else math.log(2)
    return (
        joined(output, [*query.shape[:3], value.size(3)], 1),
        joined(totals, query.shape[:3], unit),
        joined(peaks, query.shape[:3], unit),
    )
