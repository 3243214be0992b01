"""Giving a model that is in use another plan."""

import dataclasses
import functools
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._core import mesh as grids
from .._core.errors import InputError
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike
from .._core.tensors import full, is_sharded
from .._plan.micro.cutting import forget_trials
from .blank import require_filled
from .entries import move_backbones
from .inputs import InputRules
from .late import Move, place
from .moments import is_moment, optimizers_of, place_moments
from .parallelize import Model, agreed_spec, follow_plan, placed_by
from .state import ParallelState, uncompiled


def replan(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, PlacementsLike] | None = None,
    inputs: PlacementsLike | Mapping[str, PlacementsLike] | None = None,
    pad: float | Mapping[str, float] | None = None,
) -> Model:
    """Moves a parallelized model to another plan, between two steps. Every rank must call this.

    A rank receives only the elements that it lacks. The `Parameter` objects stay, and their gradients and
    their optimizers' state follow them. So do the other options of `sw.parallelize`, and the graphs of
    `sw.compile`.

    Args:
        model: What `sw.parallelize` returned, or a module that wraps or compiles it.
        mesh: The model's mesh, or any other if both have all the job's ranks and one kind of device.
        plan: As for `sw.parallelize`, with the names that the parameters had there.
        inputs: As for `sw.parallelize`. It takes the place of the earlier value, even if it is `None`.
        pad: Likewise.

    Returns:
        `model` itself.

    Raises:
        InputError: On every rank, before anything has changed. Two optimizers of one class that have the
            same parameters must differ in a setting, so that the ranks can tell them apart.
    """
    name, outer = grids.mesh_name(mesh), uncompiled(model)
    if (state := ParallelState.within(outer)) is None:
        raise InputError("sw.replan needs a parallelized model. Call sw.parallelize on this one.")
    if state.scopes.open or state.generating:
        raise InputError("sw.replan is called within a call of the model. Call it between two calls.")
    inner = [module for module in outer.modules() if ParallelState.of(module) is state][-1]
    spec = agreed_spec(inner, mesh, plan)
    move = _mover(state.mesh, mesh)
    pipeline, chosen = placed_by(spec, inner, mesh, state.mesh)
    rules = InputRules(inner, name, state.rules.on_accelerator, inputs, pad)
    storage = state.storage
    if storage.split_optimizer and name != state.mesh:
        before = list(grids.axes_of(grids.meshes[state.mesh]))
        kept = {before[a] for a in storage.split_optimizer}
        sizes = {a: size for a, (axis, size) in enumerate(grids.axes_of(mesh).items()) if axis in kept}
        storage = dataclasses.replace(storage, split_optimizer=sizes)
    if state.blank:
        require_filled(inner, state.mesh)

    whole = Placements.whole(mesh.ndim)
    around = [p for p in outer.parameters() if p not in chosen and _is_on(p, state.mesh)]
    chosen |= dict.fromkeys(around if name != state.mesh else [], whole)
    optimizers = _ordered_optimizers(list(chosen), name)
    ops.begin_model(name)
    with torch.inference_mode(False), torch.enable_grad():
        place(chosen, name, storage, move)
        for parameter in chosen:
            # A gradient lies as its parameter did at its last operator, and a compiled graph runs none on it.
            parameter.view_as(parameter)
        for buffer in outer.buffers() if name != state.mesh else ():
            if _is_on(buffer, state.mesh):
                buffer.data = move(buffer, whole)

        rules.fed_by_loop = state.rules.fed_by_loop
        state.mesh, state.spec, state.rules, state.pipeline, state.storage = (
            name,
            spec,
            rules,
            pipeline,
            storage,
        )
        state.called = False
        forget_trials(state)
        follow_plan(inner, state)
        state.take_stock(inner)
        move_backbones(inner, name)
        for optimizer in optimizers:
            _move_state(optimizer, chosen, state, move)
    return model


def _is_on(tensor: Tensor, mesh: str) -> bool:
    return is_sharded(tensor) and ops.mesh_of(tensor) == mesh


def _mover(old: str, mesh: DeviceMesh) -> Move:
    """A function that brings a tensor onto `mesh`. It leaves one that is there, or is plain, where it is."""
    new = grids.mesh_name(mesh)
    if new == old:
        return lambda tensor, _: ops.move_input(tensor, new)
    pair = [grids.meshes.get(name) for name in (old, new)]
    if any(
        grid is None or (grid.size(), grid.device_type) != (dist.get_world_size(), mesh.device_type)
        for grid in pair
    ):
        raise InputError(
            f"the model cannot move from mesh {old} to {new}. Both must have all the job's ranks, on one "
            "kind of device. Otherwise save a checkpoint, and load it into a fresh model."
        )
    everyone = _everyone(mesh.device_type, dist.group.WORLD)
    return lambda tensor, placements: (
        ops.relocate(tensor, new, str(placements), everyone)
        if _is_on(tensor, old)
        else ops.move_input(tensor, new)
    )


@functools.lru_cache(1)
def _everyone(device: str, _job: object) -> str:
    return grids.mesh_name(grids.mesh(device=device, ranks=-1))


def _ordered_optimizers(parameters: list[Tensor], mesh: str) -> list[torch.optim.Optimizer]:
    """The search finds them in another order on each rank, and all ranks must move the same state at once."""

    def key_of(own: torch.optim.Optimizer) -> str:
        kinds = int, float, str, tuple
        settings = [{k: v for k, v in group.items() if isinstance(v, kinds)} for group in own.param_groups]
        return repr(([p in own.state for p in parameters], type(own).__name__, settings))

    found = sorted(optimizers_of(parameters), key=key_of)
    keys = list(map(key_of, found))
    if ops.first_difference([repr(keys if len(keys) > 1 else len(keys))], mesh) >= 0:
        raise InputError(
            "sw.replan finds other optimizers of the model, or other settings, on each rank. Make them alike."
        )
    if twins := [own for own, key in zip(found, keys, strict=True) if keys.count(key) > 1]:
        raise InputError(
            f"sw.replan cannot tell two {type(twins[0]).__name__} optimizers apart, since they have the same "
            'parameters and settings. Delete one, or name it, as in optimizer.param_groups[0]["name"] = "a".'
        )
    return found


def _move_state(
    optimizer: torch.optim.Optimizer, chosen: Mapping[Tensor, Placements], state: ParallelState, move: Move
) -> None:
    for parameter in chosen:
        moments = optimizer.state.get(parameter, {})
        for key, value in moments.items():
            if isinstance(value, Tensor) and is_sharded(value) and not _is_on(value, state.mesh):
                fits = is_moment(value, parameter)
                moments[key] = move(value, state.storage.state_placements(parameter)) if fits else full(value)
    place_moments(optimizer)
