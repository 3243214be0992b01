"""Sharding a model's parameters in place."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._compat.wrappers import refuse_wrapped
from .._core.errors import InputError, require_type
from .._core.mesh import axes_of, is_virtual, mesh_name
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike, as_text
from .._core.tensors import is_sharded
from .._optim.masters import watch_optimizers
from .._plan.forwards import plan_forwards
from .._plan.pipeline.schedule import Pipeline
from .._plan.pipeline.stage_map import StageMap
from .._plan.spec import Plan, PlanSpec
from .blank import allocate_blanks, named_tensors, require_filled
from .construct import rebuild_buffers
from .entries import watch_backbones
from .inputs import InputRules
from .state import ParallelState, mark_planned, name_modules, parallelized_models
from .storage import OFFLOADS, Storage, names_among
from .sync_norms import unsynchronize

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, PlacementsLike] | None = None,
    inputs: PlacementsLike | Mapping[str, PlacementsLike] | None = None,
    pad: float | Mapping[str, float] | None = None,
    reduce_dtype: torch.dtype | None = None,
    gather_dtype: torch.dtype | None = None,
    equal_replicas: bool = False,
    *,
    offload: str | Sequence[str] | None = None,
    split_optimizer: str | Sequence[str] | None = None,
    master_dtype: torch.dtype | None = None,
) -> Model:
    """Shards a model's parameters in place, starting from the first rank's values. Every rank must call this.

    The `Parameter` objects, their names and ties, and the `state_dict` keys stay. The model moves to the
    mesh's device, and so do the tensor arguments of each call. Create the optimizer afterwards.

    Args:
        model: Any module. Parameters on the meta device get their shards, but no values: fill them with
            `sw.load_pretrained`, `sw.load` or `sw.initialize`.
        mesh: The ranks to run on.
        plan: A `Plan`, or a dict from globs over names to placements or to styles such as `"colwise"`, as
            in a transformers `tp_plan`. The first match wins, and all other parameters are replicated.
        inputs: If each rank passes its own part of a batch: the placements of those parts, such as `"S0"`,
            or a dict of them by argument name. Without it, all ranks must pass the same tensors.
        pad: A fill value, or a dict of them by argument name, for parts whose other dims differ in length.
        reduce_dtype: The dtype in which gradients are summed.
        gather_dtype: The dtype in which `F` parameters are gathered.
        equal_replicas: Ranks that each compute all of a gradient take the first rank's. Some CUDA kernels add
            in no fixed order, so replicas otherwise drift in their last bits. It costs one all-reduce.
        offload: What waits in pinned host memory between its uses: any of `"parameters"` (with their
            gradients), `"optimizer"` and `"activations"`. By default, what the plan says.
        split_optimizer: The names of axes that split an optimizer's state even where they do not split the
            weights. On a data-parallel axis, that is ZeRO-1.
        master_dtype: Optimizers keep their state, and a copy of each narrower parameter, in this dtype.

    Returns:
        `model` itself.

    Raises:
        InputError: On every rank, before the model has changed.
    """
    name = mesh_name(mesh)
    refuse_wrapped(model)
    spec = agreed_spec(model, mesh, plan)
    for dtype in (reduce_dtype, gather_dtype, master_dtype):
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InputError(f"{dtype!r} is no floating dtype. Pass one such as torch.bfloat16.")
    axes = axes_of(mesh)
    state_axes = names_among("split_optimizer", split_optimizer, list(axes))
    offloaded = names_among("offload", spec.offload if offload is None else offload, OFFLOADS)
    storage = Storage(
        reduce_dtype,
        gather_dtype,
        equal_replicas,
        master_dtype,
        () if mesh.device_type == "cpu" else tuple(offloaded),
        {a: size for a, (axis, size) in enumerate(axes.items()) if axis in state_axes},
    )
    if (k := ops.first_difference(list(map(str, vars(storage).values())), name)) >= 0:
        raise InputError(
            f"the ranks pass different values for {list(vars(storage))[k]}=. Pass the same on all."
        )
    pipeline, chosen = placed_by(spec, model, mesh, name)
    rules = InputRules(model, name, mesh.device_type != "cpu", inputs, pad)
    state = ParallelState(model, name, spec, rules, pipeline, storage)
    storage.require_room(chosen, name)
    if any(earlier and earlier.blank for earlier in map(ParallelState.of, model.modules())):
        require_filled(model, name)

    if not is_virtual(mesh):
        rebuild_buffers(model)
    ops.begin_model(name)
    blanks = allocate_blanks(model, mesh, chosen, storage)
    _distribute(model, mesh, chosen, blanks, storage)
    if not is_virtual(mesh):  # Finds out whether the ranks are seeded apart, for draws outside a call.
        ops.enter_shared_random(name, True)
        ops.leave_shared_random()
    unsynchronize(model, mesh)
    name_modules(model)
    follow_plan(model, state)
    state.blank = bool(blanks) and not is_virtual(mesh)
    state.take_stock(model)
    if storage.changes_steps:
        watch_optimizers()
    state.attach(model)
    watch_backbones(model, name, rules.on_accelerator)
    parallelized_models.add(model)
    return model


def agreed_spec(model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, PlacementsLike] | None) -> PlanSpec:
    """The ranks compare what they were given first, so that any later fault is everyone's."""
    require_type(Mapping | None, 'a Plan, or a dict such as {"*": "F0"}', plan=plan)
    plan, tensors = {} if plan is None else plan, named_tensors(model)
    choices = (
        plan.spec.choices() if isinstance(plan, Plan) else [f"{g}: {as_text(p)}" for g, p in plan.items()]
    )
    forms = [f"{label}: {ops.describe(tensor)}{' on meta' * tensor.is_meta}" for label, tensor in tensors]
    for kind, facts in (("plan", choices), ("model", forms)):
        if (k := ops.first_difference(facts, mesh_name(mesh))) >= 0:
            own = facts[k] if k < len(facts) else "fewer entries than another"
            raise InputError(f"the ranks pass different {kind}s; this one has {own}. Pass the same on all.")
    for label, tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{label} has no shape yet. Call the model once first.")
    if not isinstance(plan, Plan):
        return PlanSpec.from_globs(model, axes_of(mesh), plan)
    plan.check(model, mesh)
    return plan.spec


def placed_by(
    spec: PlanSpec, model: nn.Module, mesh: DeviceMesh, present: str
) -> tuple[Pipeline | None, dict[Tensor, Placements]]:
    """Checks the parameters, of which any that is sharded must be on the mesh `present`."""
    pipeline = Pipeline(StageMap(mesh, spec)) if spec.pipeline_axis else None
    planned = pipeline.map.placements() if pipeline else {n: p.placements for n, p in spec.parameters.items()}
    chosen: dict[Tensor, Placements] = {}
    for label, parameter in model.named_parameters():
        chosen[parameter] = planned.get(label, Placements.whole(mesh.ndim))
        chosen[parameter].check(label, parameter.shape, mesh_name(mesh))
        if parameter.layout != torch.strided or type(parameter.detach()) is not Tensor:
            raise InputError(f"{label} is no ordinary dense tensor. Convert it to one first.")
        if is_sharded(parameter) and (own := ops.mesh_of(parameter)) != present:
            raise InputError(
                f"{label} is on mesh {own} already. Use sw.replan, or parallelize a fresh model on {present}."
            )
    return pipeline, chosen


def _distribute(
    model: nn.Module,
    mesh: DeviceMesh,
    chosen: Mapping[Tensor, Placements],
    blanks: set[Tensor],
    storage: Storage,
) -> None:
    """Gives each rank its pieces of the first rank's values."""
    name, device = mesh_name(mesh), mesh.device_type

    def on_device(tensor: Tensor) -> Tensor:
        return tensor.detach() if tensor.device.type == device else tensor.detach().to(device)

    for parameter in model.parameters():
        if parameter not in blanks:
            words, gradient = str(chosen[parameter]), parameter.grad
            parameter.grad = None
            parameter.data = storage.parameter(on_device(parameter), name, chosen[parameter])
            if gradient is not None:
                parameter.grad = ops.shard(on_device(gradient), name, words)
    for buffer in model.buffers():
        if buffer.layout == torch.strided and not is_sharded(buffer) and buffer not in blanks:
            buffer.data = ops.full(
                ops.make_parameter(on_device(buffer), name, str(Placements.whole(mesh.ndim)))
            )


def follow_plan(model: nn.Module, state: ParallelState) -> None:
    """Applies what the plan says beyond the placements of parameters, in place of any earlier plan."""
    plan_forwards(model, state)
    mark_planned(list(model.parameters()))
    for name, parameter in model.named_parameters():
        if (entry := state.spec.parameters.get(name)) is None:
            state.unplanned[parameter] = True
        elif entry.keep_gathered and not state.pipeline:
            ops.keep_gathered(parameter)
