"""Models from the meta device: their tensors get pieces at once, which are blank until written to."""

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
    return set(blanks)


def finish_buffers(model: nn.Module) -> None:
    """Buffers are plain tensors, but are held as replicated ones while blank."""
    with torch.inference_mode(False):
        for buffer in model.buffers():
            if is_sharded(buffer) and Placements.of(buffer).is_whole and not ops.is_blank(buffer):
                buffer.data = ops.full(buffer)


def require_filled(model: nn.Module, mesh: str) -> None:
    """Raises on every rank if a tensor is blank on any."""
    blank = [name for name, tensor in named_tensors(model) if ops.is_blank(tensor)]
    if ops.first_difference([str(bool(blank))], mesh) >= 0 or blank:
        kept = model.state_dict(keep_vars=True)
        remedy = (
            "Call sw.initialize, sw.load_pretrained or sw.load first."
            if not blank or any(name in kept for name in blank)
            else "No checkpoint holds such buffers: build the model under sw.meta_parameters() to keep them."
        )
        raise InputError(
            f"nothing has filled {some(blank) or 'tensors of other ranks'} since the model "
            f"left the meta device. {remedy}"
        )
    finish_buffers(model)


def mesh_of_model(model: nn.Module) -> str | None:
    return next((ops.mesh_of(p) for p in model.parameters() if is_sharded(p)), None)
