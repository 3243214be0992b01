"""Making sharded tensors and reading them."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .mesh import mesh_name
from .ops import ops, outside_graphs

#: Text such as "S0,R", or one word or torch Placement per mesh axis.
Placements = str | Sequence[Any]


def as_text(placements: Placements) -> str:
    if isinstance(placements, str):
        return placements
    return ",".join(map(_word, placements if isinstance(placements, Sequence) else [placements]))


def _word(placement: Any) -> str:
    if isinstance(placement, str):
        return placement
    kind = type(placement).__name__
    if kind == "Replicate":
        return "R"
    if kind == "Shard":
        return f"S{placement.dim}"
    if kind == "Partial" and placement.reduce_op == "sum":
        return "P"
    raise ValueError(
        f"[shardwright] {placement!r} is no placement. Use R, P, S0, S0/3 or F0, "
        "or torch's Replicate(), Shard(0) or Partial()."
    )


@outside_graphs
def is_sharded(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(ops.is_sharded(tensor))


def is_ours(value: Any) -> bool:
    """For any object. Subclasses, such as fake tensors, are never sharded and are not asked."""
    return type(value) in (Tensor, torch.nn.Parameter) and is_sharded(value)


@outside_graphs
def shard(tensor: Tensor, mesh: DeviceMesh, placements: Placements) -> Tensor:
    """Each rank copies its own part of `tensor`, which all ranks must have. Nothing is sent."""
    if not torch.compiler.is_compiling():
        ops.check_whole(tensor, mesh_name(mesh))
    return cast(Tensor, ops.shard(tensor, mesh_name(mesh), as_text(placements)))


@outside_graphs
def from_local(
    piece: Tensor,
    mesh: DeviceMesh,
    placements: Placements,
    shape: Sequence[int] | None = None,
    pad: float | None = None,
) -> Tensor:
    """The tensor that the ranks' pieces form. Their shapes are exchanged unless `shape` is given."""
    return cast(Tensor, ops.from_local(piece, mesh_name(mesh), as_text(placements), shape, pad))


def local_slices(shape: Sequence[int], mesh: DeviceMesh, placements: Placements) -> tuple[Any, ...]:
    """An index for a tensor or array of that shape, which picks this rank's piece."""
    dims = [
        [range(*edges[k : k + 2]) for k in range(0, len(edges), 2)] or [range(0)]
        for edges in ops.local_ranges(list(shape), mesh_name(mesh), as_text(placements))
    ]
    scattered = [d for d, ranges in enumerate(dims) if len(ranges) > 1]
    index: list[Any] = [slice(ranges[0].start, ranges[0].stop) for ranges in dims]
    # Lists of indices broadcast against each other, so they form an open grid of adjacent dims.
    for d in range(scattered[0], scattered[-1] + 1) if scattered else ():
        indices = torch.tensor([i for part in dims[d] for i in part], dtype=torch.int64)
        index[d] = indices.view(-1, *[1] * (scattered[-1] - d)).tolist()
    return tuple(index)


def reshard(tensor: Tensor, placements: Placements) -> Tensor:
    """A copy under other placements, on the same mesh."""
    return cast(Tensor, ops.reshard(tensor, as_text(placements)))


@outside_graphs
def local(tensor: Tensor) -> Tensor:
    """This rank's piece, as a plain tensor that shares its memory."""
    return cast(Tensor, ops.local(tensor))


def full(tensor: Tensor) -> Tensor:
    """All of the tensor, as a plain one. Every rank must call this."""
    return cast(Tensor, ops.full(tensor))


@outside_graphs
def placements(tensor: Tensor) -> str:
    return str(ops.placements(tensor))
