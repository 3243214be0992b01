"""Sharding a model's parameters in place."""

import difflib
import fnmatch
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.wrappers import refuse_wrapped
from .._core.mesh import is_virtual, mesh_name
from .._core.ops import ops
from .._core.tensors import Placements, as_text, is_sharded
from .._inspect.traffic import module_names
from .._plan.spec import Plan
from .._plan.step import PlannedModel
from .blank import allocate_blanks, require_filled
from .bundles import Bundles
from .construct import rebuild_buffers
from .inputs import ModelCalls
from .styles import expand_styles
from .sync_norms import unsynchronize

Model = TypeVar("Model", bound=nn.Module)

#: Parameters that no plan has named, which sw.compile may lay out.
unplanned = WeakIdKeyDictionary()


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, Placements] | None = None,
    inputs: Placements | Mapping[str, Placements] | None = None,
    pad: float | Mapping[str, float] | None = None,
    reduce_dtype: torch.dtype | None = None,
    gather_dtype: torch.dtype | None = None,
    equal_replicas: bool = False,
) -> Model:
    """Shards the parameters as `plan` says, from the first rank's values. Every rank must call this.

    `plan` maps globs over parameter names to placements; the first match wins and the rest is replicated.
    A transformers `tp_plan` is a plan too. Parameters on the meta device get their pieces, but no values.
    With `inputs`, plain tensor arguments are each rank's own piece, and `pad` evens out their lengths.
    With `equal_replicas`, ranks that each compute all of a gradient take the first one's, bit for bit.
    """
    name = mesh_name(mesh)
    refuse_wrapped(model)
    planned = PlannedModel(model, mesh, plan) if isinstance(plan, Plan) else None
    plan = planned.placements if planned else plan
    globs = {glob: as_text(placements) for glob, placements in (plan or {}).items()}
    _check_ranks_agree(model, name, globs)
    for dtype in (reduce_dtype, gather_dtype):
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(
                f"[shardwright] {dtype!r} is no floating dtype. Pass one such as torch.bfloat16."
            )
    whole = ",".join("R" * mesh.ndim)
    chosen = _match(model, expand_styles(model, mesh, globs))
    for label, parameter in model.named_parameters():
        _check_parameter(label, parameter, name, chosen.get(parameter, whole))
    calls = ModelCalls(model, name, mesh.device_type, inputs, pad)
    if any(earlier.blank for module in model.modules() for earlier in ModelCalls.of(module)):
        require_filled(model, name)

    def on_device(tensor: Tensor) -> Tensor:
        return (
            tensor.detach()
            if tensor.device.type == mesh.device_type
            else tensor.detach().to(mesh.device_type)
        )

    if not is_virtual(mesh):
        rebuild_buffers(model)
    blanks = allocate_blanks(model, mesh, chosen, reduce_dtype, gather_dtype)
    for parameter in model.parameters():
        if parameter in blanks:
            continue
        placements, gradient = chosen.get(parameter, whole), parameter.grad
        parameter.grad = None
        parameter.data = ops.make_parameter(
            on_device(parameter), name, placements, reduce_dtype, gather_dtype
        )
        if gradient is not None:
            parameter.grad = ops.shard(on_device(gradient), name, placements)
    for buffer in model.buffers():
        if buffer.layout == torch.strided and not is_sharded(buffer) and buffer not in blanks:
            buffer.data = ops.full(ops.make_parameter(on_device(buffer), name, whole))
    if not is_virtual(mesh):  # Finds out whether the ranks are seeded apart, for draws outside a call.
        ops.enter_shared_random(name, True)
        ops.leave_shared_random()
    module_names.update({module: label for label, module in model.named_modules()})
    calls.blank = bool(blanks) and not is_virtual(mesh)
    for parameter in model.parameters():
        if parameter in chosen:
            unplanned.pop(parameter, None)
        else:
            unplanned[parameter] = True
    unsynchronize(model, mesh)
    calls.attach(model)
    PlannedModel.detach(model)
    if planned:
        planned.attach(model, calls)
    calls.bundles = Bundles(model, equal_replicas)
    return model


def _check_ranks_agree(model: nn.Module, mesh: str, globs: dict[str, str]) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    facts = [
        f"the plan {globs}",
        *(f"{label}: {ops.describe(tensor)}{' on meta' * tensor.is_meta}" for label, tensor in tensors),
    ]
    if (k := ops.first_difference(facts, mesh)) >= 0:
        own = facts[k] if k < len(facts) else "fewer tensors than another"
        raise ValueError(
            f"[shardwright] the ranks pass different models or plans; this one has {own}. "
            "Build the same model and plan on every rank."
        )
    for label, tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"[shardwright] {label} has no shape yet. Call the model once first.")


def _match(model: nn.Module, globs: dict[str, str]) -> dict[Tensor, str]:
    named = dict(model.named_parameters(remove_duplicate=False))
    by_name: dict[str, str] = {}
    for glob, placements in globs.items():
        matches = [glob] if glob in named else [name for name in named if fnmatch.fnmatchcase(name, glob)]
        if not matches:
            raise ValueError(
                f"[shardwright] the plan's {glob!r} matches no parameter. {_suggest(glob, list(named))}"
            )
        for name in matches:
            by_name.setdefault(name, placements)

    chosen: dict[Tensor, tuple[str, str]] = {}
    for name, placements in by_name.items():
        other, taken = chosen.setdefault(named[name], (name, placements))
        if taken.replace(" ", "").upper() != placements.replace(" ", "").upper():
            raise ValueError(
                f"[shardwright] {other} and {name} are one tied parameter, but the plan places them as "
                f"{taken} and {placements}. Give them the same placements."
            )
    return {parameter: placements for parameter, (_, placements) in chosen.items()}


def _suggest(glob: str, names: list[str]) -> str:
    """Compares the glob with every run of as many name parts as it has."""
    wanted = glob.strip("*.")[:200]
    length = wanted.count(".") + 1
    runs = {}
    for name in reversed(names):
        parts = name.split(".")
        runs.update({".".join(parts[k : k + length]): name for k in range(max(len(parts) - length, 0) + 1)})
    nearest = difflib.get_close_matches(wanted, runs, n=1, cutoff=0)
    return f"The nearest is {runs[nearest[0]]!r}." if nearest else "The model has none; pass an empty plan."


def _check_parameter(label: str, parameter: Tensor, mesh: str, placements: str) -> None:
    try:
        ops.local_ranges(parameter.shape, mesh, placements)
    except RuntimeError as error:
        raise ValueError(f"[shardwright] {label}: {str(error).removeprefix('[shardwright] ')}") from None
    if "P" in placements.upper():
        raise ValueError(f"[shardwright] {label}: a parameter cannot be a pending sum (P). Use R, S or F.")
    if parameter.layout != torch.strided or type(parameter.detach()) is not Tensor:
        raise ValueError(f"[shardwright] {label} is no ordinary dense tensor. Convert it to one first.")
    if is_sharded(parameter) and (own := ops.mesh_of(parameter)) != mesh:
        raise ValueError(
            f"[shardwright] {label} is on mesh {own} already. Parallelize a fresh model on {mesh}."
        )
