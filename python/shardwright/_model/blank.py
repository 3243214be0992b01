"""Models from the meta device: their tensors get pieces at once, which are blank until written to."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.utils.parametrize import ParametrizationList

from .._compat.torch_private import forward_pre_hooks, swap_tensor_impl
from .._core.errors import InputError
from .._core.job import some
from .._core.mesh import is_virtual, mesh_name
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_ours, is_sharded
from .._core.walker import tensors_in
from .storage import Storage

SLAB_ELEMENTS = 1 << 22
#: By the size of an element: what the plugin puts into unwritten ones, unless they can be NaN, and as what.
UNWRITTEN = {
    1: (0x5B, torch.uint8),
    2: (0x5A5B, torch.int16),
    4: (0x5A5A5A5B, torch.int32),
    8: (0x5A5A5A5B, torch.int64),
}
#: Their data may well hold that marker, so it counts only where no operator is known to have written.
SMALL_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16)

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
    model: nn.Module, mesh: DeviceMesh, chosen: Mapping[Tensor, Placements], storage: Storage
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
                tensor, mesh_name(mesh), placements, device, storage.reduce_dtype, storage.gather_dtype
            )
        become(tensor, storage.kept(data) if tensor in chosen else data)
    if blanks and device.type != "meta":
        _waiting.add(model)
        _guard_submodules(model, set(blanks))
    return set(blanks)


def _guard_submodules(model: nn.Module, blanks: set[Tensor]) -> None:
    """A parametrization is called whenever its weight is looked at, so its owner checks for it."""
    for module in model.modules():
        exempt = module is model or isinstance(module, ParametrizationList | torch.jit.ScriptModule)
        if not exempt and any(tensor in blanks for _, tensor in named_tensors(module)):
            module.register_forward_pre_hook(_guard, prepend=True)


def _guard(module: nn.Module, args: tuple[object, ...]) -> None:
    """One rank alone may call a submodule on whole tensors, and must not wait for the others then."""
    if torch.compiler.is_compiling():
        return
    if own := [tensor for _, tensor in named_tensors(module) if is_ours(tensor) and not tensor.is_meta]:
        alone = all(Placements.of(t).is_whole for t in (*own, *tensors_in(args)) if is_ours(t))
        require_filled(module, None if alone else ops.mesh_of(own[0]))


def _drop_guards(model: nn.Module) -> None:
    for module in model.modules():
        hooks = forward_pre_hooks(module)
        guards = [key for key, hook in hooks.items() if hook is _guard]
        if guards and all(not is_sharded(t) or _is_marked(t) for _, t in named_tensors(module)):
            for key in guards:
                del hooks[key]


def mark_filled(tensor: Tensor) -> None:
    """Call after writing to all of a tensor."""
    if is_sharded(tensor):
        storage = tensor.untyped_storage()
        _filled[storage] = max(tensor.numel(), _filled.get(storage, 0))


def _is_marked(tensor: Tensor) -> bool:
    return _filled.get(tensor.untyped_storage(), 0) >= tensor.numel()


def _has_gaps(tensor: Tensor) -> bool:
    """Whether this rank's piece has elements that are as blank tensors begin. It waits for the device."""
    if not is_sharded(tensor) or tensor.is_meta or Placements.of(tensor).has_pending:
        return False
    if _is_marked(tensor) or not ops.is_readable(tensor):
        return False
    written = None
    if tensor.dtype in SMALL_INTEGERS and (written := _written(tensor)) is None:
        return False
    for at, part in zip(*ops.blocks(tensor, SLAB_ELEMENTS * tensor.element_size()), strict=True):
        gaps = _looks_unwritten(part)
        if written is not None:
            box = tuple(slice(start, start + size) for start, size in zip(at, part.shape, strict=True))
            gaps = gaps.cpu() & ~written[box]
        if gaps.any():
            return True
    return False


def _looks_unwritten(part: Tensor) -> Tensor:
    if part.is_complex() or (part.is_floating_point() and part.dtype != torch.float4_e2m1fn_x2):
        return (part.float() if part.element_size() == 1 else part).isnan()
    marker, dtype = UNWRITTEN[part.element_size()]
    return part.view(dtype) == marker


def _written(tensor: Tensor) -> Tensor | None:
    """Which elements of the whole tensor operators have overwritten. None if there is no reason to ask."""
    own = [int(tensor.storage_offset()), *tensor.shape, *tensor.stride()]
    if (views := ops.overwrites_of(tensor)) is None or own in views or not tensor.numel():
        return None
    forms = [(view[1 : 1 + len(view) // 2], view[1 + len(view) // 2 :], view[0]) for view in (own, *views)]
    ends = (at + sum((n - 1) * step for n, step in zip(*form, strict=True)) for *form, at in forms)
    mask = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    for form in forms[1:]:
        mask.as_strided(*form).fill_(True)
    return mask.as_strided(*forms[0])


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
    """Call on all ranks after filling. Buffers are plain, but are held as replicated tensors while blank."""
    with torch.inference_mode(False):
        for buffer in model.buffers():
            if is_sharded(buffer) and Placements.of(buffer).is_whole and not _is_unfilled(buffer):
                buffer.data = ops.full(buffer)
    _drop_guards(model)


def require_filled(model: nn.Module, mesh: str | None) -> None:
    """Raises on every rank of the mesh if a tensor is blank on any. Without one, this rank looks alone."""
    tensors = dict(named_tensors(model))
    blank = [name for name, tensor in tensors.items() if _is_unfilled(tensor)]
    if (mesh and ops.first_difference([str(bool(blank))], mesh) >= 0) or blank:
        kept = model.state_dict(keep_vars=True)
        remedy = (
            "Call sw.initialize, sw.load_pretrained or sw.load first."
            if not blank or any(name in kept for name in blank)
            else "No checkpoint holds such buffers: build the model under sw.meta_parameters() to keep them."
        )
        if any(tensors[name].dtype in SMALL_INTEGERS for name in blank):
            remedy += (
                " If you have filled small integers by index or through sw.local, call t.copy_(t.clone())."
            )
        raise InputError(
            f"nothing has filled {some(blank) or 'tensors of other ranks'} since the model "
            f"left the meta device, or only in part. {remedy}"
        )
    for tensor in tensors.values():
        mark_filled(tensor)
    if not any(tensor.is_meta for tensor in tensors.values()):  # A dry run has only seen stand-ins.
        _waiting.difference_update(model.modules())
    finish_buffers(model)


def mesh_of_model(model: nn.Module) -> str | None:
    return next((ops.mesh_of(p) for p in model.parameters() if is_sharded(p)), None)
