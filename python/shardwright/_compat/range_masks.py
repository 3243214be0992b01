"""A long attention mask that is kept as a range of keys for each query, and attention under such a mask."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._compile.rerun import DEVICES, autocast, drawing_again, generator_states, gradients_of
from .._core.custom import watchers
from .._core.draws import draws_of_shard
from .._core.errors import InputError
from .._core.mesh import meshes
from .._core.ops import ops
from .._core.placements import Placements, Replicate, Split
from .._core.tensors import full, is_ours
from .._core.walker import map_leaves
from .._plan.micro.watch import unwatched
from .flex import Indices, back_in_sequence
from .torch_private import (
    disable_dynamo,
    is_under_dispatch_mode,
    plugin_above_autograd,
    tensor_without_data,
    versions,
    without_torch_function,
    without_transforms,
)

#: So many rows or columns of the mask exist at a time.
STRIP = 512
PAST_THE_DISPATCHER = ("tolist", "numpy", "__array__", "__deepcopy__", "__reduce_ex__")


def ranges_in(strips: Iterable[Tensor]) -> Tensor | None:
    """For each sample and query, the first key that it sees and the end of those. None if a row has a gap.

    `strips` are the mask's columns in turn, as booleans by sample, query and key.
    """
    done, counts, firsts, ends = 0, [], [], []
    for strip in strips:
        places = torch.arange(done, done := done + strip.size(2), dtype=torch.int32, device=strip.device)
        counts.append(strip.sum(2, dtype=torch.int32))
        firsts.append(torch.where(strip, places, torch.iinfo(torch.int32).max).amin(2))
        ends.append(torch.where(strip, places + 1, 0).amax(2))
        if len(counts) > 1:
            counts, firsts, ends = [torch.add(*counts)], [torch.minimum(*firsts)], [torch.maximum(*ends)]
    count, first, end = full(torch.stack([counts[0], firsts[0].minimum(ends[0]), ends[0]])).cpu()
    return torch.stack([first, end]) if torch.equal(count, end - first) else None


def suits(embeddings: Tensor) -> bool:
    """Whether the mask for these may be kept as ranges, if it is long."""
    if not is_ours(embeddings) or without_transforms(embeddings) is not embeddings:
        return False
    with unwatched():
        if not any(isinstance(word, Split) and word.dim == 1 for word in Placements.of(embeddings)):
            return False
        # The planner and sw.verify take a block's arguments for ordinary tensors.
        return not (
            embeddings.is_meta
            or ops.is_virtual(ops.mesh_of(embeddings))
            or watchers
            or is_under_dispatch_mode()
        )


def as_ranges(columns: Callable[[int], Tensor], embeddings: Tensor, padding: Tensor | None) -> Tensor | None:
    """`columns` gives STRIP columns of the mask without its padding, from that one on. None for a gap."""
    length = embeddings.size(1)

    def strip(first: int) -> Tensor:
        begin = min(first, length - STRIP)
        return columns(begin)[:, 0, :, first - begin :]

    if (ranges := ranges_in(map(strip, range(0, length, STRIP)))) is None:
        return None
    padding = None if padding is None else full(padding).to(torch.bool, copy=True)
    words = Placements(
        dataclasses.replace(word, dim=2 * word.dim)
        if isinstance(word, Split) and word.dim < 2
        else Replicate()
        for word in Placements.of(embeddings)
    )
    return Ranges(ranges, padding, embeddings.device, ops.mesh_of(embeddings), str(words)).as_mask()


class Ranges:
    """What a mask and its aliases share. `words` are the placements that the dense mask is to have."""

    #: Usually none, which saves looking for masks among arguments.
    alive: "weakref.WeakSet[Ranges]" = weakref.WeakSet()  # noqa: RUF012

    def __init__(
        self, ranges: Tensor, padding: Tensor | None, device: torch.device, mesh: str, words: str
    ) -> None:
        #: What ranges_in returns.
        self.on_host, self.on_device = ranges, ranges.to(device)
        #: By sample and key: whether any query may see it.
        self.padding = padding
        self.shape = ranges.size(1), 1, ranges.size(2), ranges.size(2)
        self.mesh, self.words = mesh, words
        self.made: Tensor | None = None
        #: A compiled model makes a mask even where the kernels' own would do.
        self.is_causal = (
            padding is None
            and not ranges[0].any()
            and bool(ranges[1].diff(prepend=ranges[0, :, :1]).eq(1).all())
        )
        Ranges.alive.add(self)

    def as_mask(self) -> Tensor:
        mask: RangeMask = tensor_without_data(RangeMask, self.shape, torch.bool, self.on_device.device)
        mask.ranges = self
        return mask

    def part(self, samples: Tensor, rows: Tensor, keys: slice) -> Tensor:
        places = torch.arange(keys.start, keys.stop, device=self.on_device.device)
        first, end = self.on_device[:, samples[:, None], rows, None]
        seen: Tensor = (first <= places) & (places < end)
        return (seen if self.padding is None else seen & self.padding[samples, None, keys])[:, None]

    def dense(self) -> Tensor:
        """It takes no collective, so one rank alone may read its piece."""
        if self.made is None:
            edges = ops.local_ranges(self.shape, self.mesh, self.words)
            samples, rows = (_indices(edges[dim], self.on_device.device) for dim in (0, 2))
            piece = self.part(samples, rows, slice(0, self.shape[3]))
            self.made = ops.from_local(piece, self.mesh, self.words, self.shape)
        return self.made


def _indices(edges: Sequence[int], device: torch.device) -> Tensor:
    return Indices(edges or [0, 0], device).in_blocks(1)


class RangeMask(Tensor):
    """Any operator but attention gets the dense mask in its place."""

    ranges: Ranges

    def may_have_changed(self) -> bool:
        made = self.ranges.made
        return made is not None and (self.is_inference() or any(versions([self, made])))

    @classmethod
    @disable_dynamo
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return args[0].ranges.as_mask()
        with plugin_above_autograd(True):
            args, kwargs = with_dense_masks((args, kwargs or {}))
            return operator(*args, **kwargs)

    @classmethod
    @disable_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            if function is F.scaled_dot_product_attention:
                with unwatched():
                    if (result := _attend(*args, **kwargs)) is not None:
                        return result
                args, kwargs = with_dense_masks((args, kwargs))
            elif (name := getattr(function, "__name__", "")) in PAST_THE_DISPATCHER:
                return getattr(args[0].ranges.dense(), name)(*args[1:], **kwargs)
            return function(*args, **kwargs)


def with_dense_masks(arguments: Any) -> Any:
    return (
        map_leaves(RangeMask, lambda _, mask: mask.ranges.dense(), arguments) if Ranges.alive else arguments
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """None for a call that needs the dense mask."""
    operands = [query, key, value]
    if not isinstance(attn_mask, RangeMask) or attn_mask.may_have_changed():
        return None
    # With dropout, the CPU makes all the scores on one device too, and each rank draws that device's mask.
    if (dropout_p and query.is_cpu) or is_causal or not all(is_ours(t) and t.dim() == 4 for t in operands):
        return None
    if any((t.size(0), t.size(2)) != (attn_mask.size(0), attn_mask.size(2)) for t in operands):
        return None
    if key.size(1) != value.size(1) or (
        query.size(1) % key.size(1) if enable_gqa else query.size(1) - key.size(1)
    ):
        return None
    ops.need_host("it attends under a mask of ranges")
    if attn_mask.ranges.is_causal:
        options: Any = {"scale": scale, "enable_gqa": enable_gqa}
        return F.scaled_dot_product_attention(query, key, value, None, dropout_p, True, **options)
    if torch.is_autocast_enabled(device := query.device.type) and query.dtype != torch.float64:
        operands = [t.to(torch.get_autocast_dtype(device)) for t in operands]
    return _Attention.apply(attn_mask.ranges, {"scale": scale, "dropout_p": dropout_p}, *operands)


class _Pieces:
    """A rank's queries, beside all the keys and values of their samples and heads."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        self.mesh = ops.mesh_of(query)
        self.words, of_keys, repeats = ops.place_flex_attention(query, key, query, 1)
        dims = [word.dim if isinstance(word, Split) else None for word in Placements.parse(self.words)]
        ranks = math.prod(size for size, dim in zip(meshes[self.mesh].shape, dims, strict=True) if dim == 2)
        # Trading the sequence for the heads sends less than gathering the keys does.
        if 1 not in dims and key.size(1) % ranks == 0:
            self.words, of_keys = (
                str(
                    Placements(
                        Split(1) if d == 2 else w for d, w in zip(dims, Placements.parse(own), strict=True)
                    )
                )
                for own in (self.words, of_keys)
            )
        if repeats:
            key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
        self.tensors = ops.enter_local([query, key, value], self.mesh, [self.words, of_keys, of_keys])[0]
        self.edges = ops.local_ranges(query.shape, self.mesh, self.words)

    def draws(self, rate: float) -> contextlib.AbstractContextManager[None]:
        apart = [word != Replicate() for word in Placements.parse(self.words)]
        return draws_of_shard(self.mesh, apart, True) if rate else contextlib.nullcontext()

    def strips(self, mask: Ranges) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some rows of the queries, the keys that any of them sees, and that part of the mask."""
        if self.tensors[0].numel() == 0:
            return
        (samples, rows), on_host = (
            [_indices(self.edges[dim], own.device) for dim in (0, 2)]
            for own in (mask.on_device, mask.on_host)
        )
        firsts, ends = mask.on_host[:, on_host[0][:, None], on_host[1]]
        for row in range(0, len(rows), STRIP):
            strip = slice(row, row + STRIP)
            begin = int(firsts[:, strip].min())
            keys = slice(begin, max(int(ends[:, strip].max()), begin + 1))
            yield strip, keys, mask.part(samples, rows[strip], keys)


def _on_strip(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, options: dict[str, Any]) -> Tensor:
    # With a mask, CUDA's fused kernels take no grouped keys.
    if (shares := query.size(1) // key.size(1)) > 1:
        key, value = (t.repeat_interleave(shares, 1) for t in (key, value))
    with autocast([(False, None)] * len(DEVICES)):
        return F.scaled_dot_product_attention(query, key, value, seen, **options)


class _Attention(torch.autograd.Function):
    """Backward fetches the keys and computes each strip again, so that it keeps only the operands' shards."""

    @staticmethod
    def forward(ctx: Any, mask: Ranges, options: dict[str, Any], *operands: Tensor) -> Tensor:
        ctx.mask, ctx.options = mask, options
        ctx.generators = generator_states() if options["dropout_p"] else []
        ctx.save_for_backward(*operands)
        pieces = _Pieces(*operands)
        query, key, value = pieces.tensors
        output = query.new_empty(*query.shape[:3], value.size(3))
        with pieces.draws(options["dropout_p"]):
            for rows, keys, seen in pieces.strips(mask):
                output[:, :, rows] = _on_strip(
                    query[:, :, rows], key[:, :, keys], value[:, :, keys], seen, options
                )
        joined = ops.from_local(output, pieces.mesh, pieces.words, [*operands[0].shape[:3], value.size(3)])
        return back_in_sequence(joined, operands[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if torch.is_grad_enabled():  # Only unfused attention has a second derivative.
            if ctx.generators:
                raise InputError(
                    "attention with dropout over a long, split sequence has no second derivative. "
                    "Set the attention's dropout to 0."
                )
            query, key, value = (tensor.view_as(tensor) for tensor in ctx.saved_tensors)
            with sdpa_kernel(SDPBackend.MATH):
                output = _on_strip(query, key, value, ctx.mask.dense(), ctx.options)
            return None, None, *gradients_of([output], [query, key, value], [gradient], True, True)
        operands = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            pieces = _Pieces(*operands)
        (incoming,), _ = ops.enter_local([gradient], pieces.mesh, [pieces.words])
        wide = torch.promote_types(operands[0].dtype, torch.float32)
        sums = [torch.zeros_like(piece, dtype=wide) for piece in pieces.tensors]
        with drawing_again(ctx.generators), pieces.draws(ctx.options["dropout_p"]):
            for rows, keys, seen in pieces.strips(ctx.mask):
                places = rows, keys, keys
                query, key, value = parts = [
                    piece[:, :, own].detach().requires_grad_()
                    for piece, own in zip(pieces.tensors, places, strict=True)
                ]
                with torch.enable_grad():
                    output = _on_strip(query, key, value, seen, ctx.options)
                for total, own, term in zip(
                    sums, places, torch.autograd.grad(output, parts, incoming[:, :, rows]), strict=True
                ):
                    total[:, :, own] += term
        narrowed = [total.to(piece.dtype) for total, piece in zip(sums, pieces.tensors, strict=True)]
        return None, None, *torch.autograd.grad(pieces.tensors, operands, narrowed)
