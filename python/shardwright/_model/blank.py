"""Models from the meta device: their tensors get pieces at once, which are blank until written to."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._compat.torch_private import swap_tensor_impl
from .._core.errors import InputError
from .._core.job import some
from .._core.mesh import is_virtual, mesh_name
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_sharded

SLAB_ELEMENTS = 1 << 22
#: What the plugin puts into the unwritten elements of int32 and int64. Floats of 16 bits or more get
#: NaN, and other dtypes, which have no value to spare, get 0.
UNWRITTEN = -0x5A5A5A5B

#: Models that came from the meta device, until a call has found all their values.
_waiting: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
#: The most elements that one write has given each storage. If that was all of them, a NaN there is a value.
_filled: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()


def become(tensor: Tensor, data: Tensor) -> None:
    """Like assigning to .data, which cannot cross to or from the meta device. Ties stay as they are."""
    swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))


def named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def allocate_blanks(
    model: nn.Module,
    mesh: DeviceMesh,
    chosen: Mapping[Tensor, Placements],
    reduce_dtype: torch.dtype | None,
    gather_dtype: torch.dtype | None,
) -> set[Tensor]:
    """Gives the meta tensors their pieces, and returns them. On a virtual mesh, all go to meta if one is."""
    tensors = [tensor for _, tensor in named_tensors(model)]
    blanks = [tensor for tensor in tensors if tensor.is_meta]
    device = torch.device(mesh.device_type)
    if blanks and is_virtual(mesh):
        blanks, device = tensors, torch.device("meta")
    for tensor in blanks:
        if device.type == "meta" and not isinstance(tensor, nn.Parameter):
            data = tensor.to(device)
        else:
            placements = str(chosen.get(tensor, Placements.whole(mesh.ndim)))
            data = ops.blank_parameter(
                tensor, mesh_name(mesh), placements, device, reduce_dtype, gather_dtype
            )
        become(tensor, data)
    if blanks and device.type != "meta":
        _waiting.add(model)
    return set(blanks)


def mark_filled(tensor: Tensor) -> None:
    """Call after writing to all of a tensor."""
    if _waiting and is_sharded(tensor):
        storage = tensor.untyped_storage()
        _filled[storage] = max(tensor.numel(), _filled.get(storage, 0))


def _has_gaps(tensor: Tensor) -> bool:
    """Whether this rank's piece has elements that are as blank tensors begin. It waits for the device."""
    if not is_sharded(tensor) or Placements.of(tensor).has_pending:
        return False
    if _filled.get(tensor.untyped_storage(), 0) >= tensor.numel():
        return False
    inexact = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
    if not (inexact or tensor.dtype in (torch.int32, torch.int64)) or not ops.is_readable(tensor):
        return False
    _, parts = ops.blocks(tensor, SLAB_ELEMENTS * tensor.element_size())
    return any(not p.is_meta and bool((p != p if inexact else p == UNWRITTEN).any()) for p in parts)


def _is_unfilled(tensor: Tensor) -> bool:
    return ops.is_blank(tensor) or _has_gaps(tensor)


def lacks_values(tensor: Tensor) -> bool:
    """Whether this rank's piece came from the meta device, and is still unwritten in whole or in part."""
    if ops.is_blank(tensor):
        return True
    if not (_waiting and _has_gaps(tensor)):
        return False
    storage = tensor.untyped_storage()
    owned = (own for model in list(_waiting) for _, own in named_tensors(model) if is_sharded(own))
    return any(own.untyped_storage() is storage for own in owned)


def unfilled_text(what: str) -> str:
    return (
        f"{what} has no values yet, in whole or in part. Call sw.initialize or sw.load_pretrained "
        "before saving."
    )


def finish_buffers(model: nn.Module) -> None:
    """Buffers are plain tensors, but are held as replicated ones while blank."""
    with torch.inference_mode(False):
        for buffer in model.buffers():
            if is_sharded(buffer) and Placements.of(buffer).is_whole and not _is_unfilled(buffer):
                buffer.data = ops.full(buffer)


def require_filled(model: nn.Module, mesh: str) -> None:
    """Raises on every rank if a tensor is blank on any."""
    blank = [name for name, tensor in named_tensors(model) if _is_unfilled(tensor)]
    if ops.first_difference([str(bool(blank))], mesh) >= 0 or blank:
        kept = model.state_dict(keep_vars=True)
        remedy = (
            "Call sw.initialize, sw.load_pretrained or sw.load first."
            if not blank or any(name in kept for name in blank)
            else "No checkpoint holds such buffers: build the model under sw.meta_parameters() to keep them."
        )
        raise InputError(
            f"nothing has filled {some(blank) or 'tensors of other ranks'} since the model "
            f"left the meta device, or only in part. {remedy}"
        )
    _waiting.difference_update(model.modules())
    finish_buffers(model)


def is_waiting(module: nn.Module) -> bool:
    """Whether it is part of a model from the meta device that no call has found filled."""
    return any(module in model.modules() for model in list(_waiting))


def mesh_of_model(model: nn.Module) -> str | None:
    return next((ops.mesh_of(p) for p in model.parameters() if is_sharded(p)), None)
