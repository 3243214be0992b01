"""Conversion to and from torch's DTensor. Both are differentiable, and share memory where they can."""

from typing import Any

import torch
from torch import Tensor

from .._core.errors import InputError
from .._core.mesh import meshes
from .._core.ops import ops
from .._core.placements import Pending, Placements, Split
from .._core.tensors import from_local, local, reshard


def to_dtensor(tensor: Tensor) -> Any:
    """The same tensor as a `DTensor`. It is differentiable, and shares memory where it can.

    A split that `DTensor` cannot describe, such as `S0/3`, is first moved to a plain `Shard` of that dim, so
    every rank must call this.

    Args:
        tensor: A sharded tensor on a mesh from `sw.mesh`.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    name, own = ops.mesh_of(tensor), Placements.of(tensor)
    if name not in meshes:
        raise InputError(f"mesh {name} has no DeviceMesh with ranks. Use one from sw.mesh.")
    plain = Placements(Split(p.dim) if isinstance(p, Split) else p for p in own)
    if plain != own:
        tensor = reshard(tensor, plain)
    kinds = [
        Shard(p.dim) if isinstance(p, Split) else Partial() if p == Pending() else Replicate() for p in plain
    ]
    strides = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(
        local(tensor).contiguous(), meshes[name], kinds, shape=tensor.shape, stride=strides
    )


def from_dtensor(tensor: Any) -> Tensor:
    """A `DTensor` as a sharded tensor on the same mesh. It is differentiable, and shares memory where it can.

    A placement that has no counterpart here, such as a partial maximum, is replicated first, so every rank
    must call this.

    Args:
        tensor: The `DTensor`.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(tensor, DTensor):
        raise TypeError(
            f"[shardwright] expected a DTensor, not {type(tensor).__name__}. Use sw.shard instead."
        )
    kinds = [
        p if type(p) is Shard or (type(p) is Partial and p == Partial()) else Replicate()
        for p in tensor.placements
    ]
    if kinds != list(tensor.placements):
        tensor = tensor.redistribute(placements=kinds)
    piece = tensor.to_local(grad_placements=[Replicate() if p.is_partial() else p for p in kinds])
    return from_local(piece, tensor.device_mesh, kinds, tensor.shape)
