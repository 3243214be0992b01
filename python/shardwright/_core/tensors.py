"""Making sharded tensors and reading them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._compat.torch_private import has_sharded_key
from .mesh import mesh_name
from .ops import ops, outside_graphs
from .placements import PlacementsLike, as_text


@outside_graphs
def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` lies on a mesh, even if replicated there. Any other tensor is called plain."""
    return has_sharded_key(tensor)


def is_ours(value: Any) -> bool:
    """For any object. Subclasses, such as fake tensors, and what Dynamo traces with are never sharded."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and not torch.compiler.is_dynamo_compiling()
        and has_sharded_key(value)
    )


@outside_graphs
def shard(tensor: Tensor, mesh: DeviceMesh, placements: PlacementsLike) -> Tensor:
    """Makes a sharded tensor from a whole one that every rank has. Nothing is sent, and it is differentiable.

    Args:
        tensor: The same values on every rank. Each copies its own shard, on the tensor's device.
        mesh: The ranks to spread it over.
        placements: One per mesh axis: text such as `"S0,R"`, or a list of words or of torch's `Shard`,
            `Replicate` and `Partial`.

    Returns:
        A tensor with the shape of `tensor`.
    """
    if not torch.compiler.is_compiling():
        ops.check_whole(tensor, mesh_name(mesh))
    return ops.shard(tensor, mesh_name(mesh), as_text(placements))


@outside_graphs
def from_local(
    piece: Tensor,
    mesh: DeviceMesh,
    placements: PlacementsLike,
    shape: Sequence[int] | None = None,
    pad: float | None = None,
) -> Tensor:
    """Makes a sharded tensor from each rank's own shard. Every rank must call this. It is differentiable.

    Args:
        piece: This rank's shard. The shards may differ in length along a split dim.
        mesh: The ranks that hold the shards.
        placements: How the shards fit together, such as `"S0"`.
        shape: The whole tensor's. Without it, the ranks exchange their shards' shapes.
        pad: A value with which to fill up shards whose other dims differ in length.

    Returns:
        A tensor with the global shape.
    """
    return ops.from_local(piece, mesh_name(mesh), as_text(placements), shape, pad)


def local_slices(shape: Sequence[int], mesh: DeviceMesh, placements: PlacementsLike) -> tuple[Any, ...]:
    """The index that picks this rank's shard from a whole tensor, or from an array on disk.

    Args:
        shape: The whole tensor's.
        mesh: The ranks that it is spread over.
        placements: How, such as `"S0,R"`.

    Returns:
        A tuple of slices, with lists of indices where a shard is not one range.
    """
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


def reshard(tensor: Tensor, placements: PlacementsLike) -> Tensor:
    """A copy of a sharded tensor under other placements. Every rank must call this. It is differentiable.

    Args:
        tensor: A sharded tensor. Only the elements that change owner are sent.
        placements: The new ones, on the same mesh.
    """
    return ops.reshard(tensor, as_text(placements))


@outside_graphs
def local(tensor: Tensor) -> Tensor:
    """This rank's shard of `tensor`, as a plain tensor that shares its memory.

    Nothing is sent, and it is differentiable. A plain tensor is returned as it is.
    """
    return ops.local(tensor)


def full(tensor: Tensor) -> Tensor:
    """Gathers all of `tensor` into a plain one. Every rank must call this.

    It is differentiable. A plain tensor is returned as it is.
    """
    return ops.full(tensor)


@outside_graphs
def placements(tensor: Tensor) -> str:
    """The placements of a sharded `tensor`, one per mesh axis, as text such as `"R,S1"`."""
    return ops.placements(tensor)
