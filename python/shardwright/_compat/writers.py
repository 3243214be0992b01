"""Replacements for how torch.distributed.checkpoint, transformers and peft write sharded tensors."""

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checkpoint import replicas
from .._checkpoint.state import lacks_memory
from .._core.errors import InputError
from .._core.job import Job, progress, refusal, some
from .._core.mesh import meshes
from .._core.ops import ops
from .._core.tensors import full, is_ours, is_sharded
from .._model.blank import lacks_values, unfilled_text
from .dcp import OURS, Offsets, blocks, unfilled, write_items
from .tensor_methods import Method
from .torch_private import (
    flat_state,
    state_dict_stager,
    tensor_without_data,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)


class Snapshot(Tensor):
    """A copy of this rank's blocks on the CPU. Another thread or process can write it without a mesh."""

    parts: dict[Offsets, Tensor]
    blank: bool

    @staticmethod
    def __new__(
        cls, shape: torch.Size, dtype: torch.dtype, parts: dict[Offsets, Tensor], blank: bool
    ) -> "Snapshot":
        from .patches import apply

        apply()  # A process that only writes has no mesh.
        snapshot: Snapshot = tensor_without_data(cls, shape, dtype)
        snapshot.parts, snapshot.blank = parts, blank
        return snapshot

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise InputError(
            f"{op} cannot read a tensor that is staged for dcp.async_save. Change the "
            "state_dict before the call, or use dcp.save."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Snapshot, (self.shape, self.dtype, self.parts, self.blank)

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        if self.blank:
            raise unfilled(key)
        return write_items(self, key, self.parts)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.parts[tuple(index.offset)]


def _in_background() -> bool:
    return threading.current_thread() is not threading.main_thread()


def _has_replicas(values: list[Any]) -> bool:
    """Whether any value is sharded, or is a plain tensor of a parallelized model, such as an adapter."""
    if any(isinstance(value, Snapshot) or is_ours(value) for value in values):
        return True
    homes = replicas.Homes([])
    if _in_background():  # These are copies, which do not tell where they come from.
        return any(home.sure for home in homes.plain.values())
    return any(map(homes.of, values))


def _parts(value: Any) -> dict[Offsets, Tensor]:
    if isinstance(value, Snapshot):
        return {} if value.blank else value.parts
    return replicas.parts_of(value)


def keep_first_replica(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The planner takes each block from any rank that has it, and so would mix replicas that differ."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    alone = given.get("no_dist") or not given.get("use_collectives", True) or not dist.is_initialized()
    if not alone and not meshes and any(isinstance(v, Snapshot) for v in tree_leaves(given["state_dict"])):
        # A process that only writes. It cannot compare, since its peers may not have this patch.
        planner = given["planner"] = given.get("planner") or DefaultSavePlanner()
        planner.dedup_save_to_lowest_rank = True
        return original(*call.args, **call.kwargs)
    if alone or not meshes or (job := Job("dcp.save", given.get("process_group"))).size == 1:
        return original(*args, **kwargs)
    values: dict[str, Any] = {}
    with contextlib.suppress(ValueError):  # Keys that collide are for the planner to report.
        values = flat_state(given["state_dict"])
    # The ranks may hold different keys, and must all compare or all not.
    if not any(job.gather(_has_replicas(list(values.values())))):
        return original(*args, **kwargs)
    drift = replicas.compare(job, values, _parts)
    planner = given["planner"] = given.get("planner") or DefaultSavePlanner()
    if not drift or not isinstance(planner, DefaultSavePlanner):
        return original(*args, **kwargs)
    before, planner.dedup_save_to_lowest_rank = planner.dedup_save_to_lowest_rank, True
    try:
        metadata = original(*call.args, **call.kwargs)
    finally:
        planner.dedup_save_to_lowest_rank = before
    replicas.warn("dcp.save", drift)
    return metadata


def stage_tensor(original: Method, stager: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_ours(tensor):
        return original(stager, tensor, *args, **kwargs)
    # A collective from the staging thread would cross those of the training; blocks() refuses instead.
    if not _in_background():
        ops.settle(tensor)
    parts = {at: part.to("cpu", copy=True) for at, part in blocks(tensor).items()}
    return Snapshot(tensor.shape, tensor.dtype, parts, lacks_values(tensor))


def stage_state(original: Method, stager: Any, state_dict: Any) -> Any:
    if any(map(is_ours, tree_leaves(state_dict))):
        return state_dict_stager().stage(state_dict)
    return original(stager, state_dict)


@functools.lru_cache(maxsize=1)
def _twin_of(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def use_own_group(original: Method, executor: Any, staged: Any, **kwargs: Any) -> Any:
    """Whatever is saved, the training goes on in the default group, and the two must not cross there."""
    if meshes and dist.is_initialized() and not kwargs.get("no_dist"):
        if (group := kwargs.get("process_group")) in (None, dist.group.WORLD):
            kwargs["process_group"] = _twin_of(dist.group.WORLD)
        elif any(group in mesh.get_all_groups() for mesh in meshes.values()) and any(
            isinstance(value, Snapshot | Future) for value in tree_leaves(staged)
        ):
            raise InputError(
                "dcp.async_save would use a mesh's group while the training does. Pass a "
                "group from dist.new_group, or none."
            )
    return original(executor, staged, **kwargs)


def refuse_lost_blocks(original: Method, writer: Any, plan: Any) -> Any:
    """A rank's safetensors file has one block for each key, and would silently keep only the last."""
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    if writer.serialization_format == SerializationFormat.SAFETENSORS:
        counts = collections.Counter(item.index.fqn for item in plan.items if hasattr(item, OURS))
        for key, count in counts.most_common(1):
            if count > 1:
                raise InputError(
                    f"this rank has {count} blocks of {key}, but this writer keeps one. "
                    "Write safetensors with sw.save_pretrained."
                )
    return original(writer, plan)


def _sharded(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and is_sharded(value)}


def _gathered(job: Job, state: Mapping[str, Any], keeps: bool = True, on_cpu: bool = True) -> dict[str, Any]:
    """Sharded tensors become whole ones, one at a time. Ties stay."""
    sharded = _sharded(state)
    with job.together():
        if blank := [key for key, tensor in sharded.items() if lacks_memory(tensor) or lacks_values(tensor)]:
            raise refusal(unfilled_text(some(blank)))
    replicas.warn(job.step, replicas.compare(job, state))
    wholes: dict[object, Tensor | None] = {}
    result = dict(state)
    with progress("gathering", sum(tensor.nbytes for tensor in sharded.values())) as advance:
        for key, tensor in sharded.items():
            # A state_dict has a tied parameter as two aliases of one storage, which holds no data.
            place = (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
            if place not in wholes:
                whole = full(tensor.detach())
                wholes[place] = (whole.cpu() if on_cpu else whole) if keeps else None
            result[key] = wholes[place]
            advance(tensor.nbytes)
    return result


def gather_full_state(original: Method, state: dict[str, Any], options: Any) -> Any:
    """For get_model_state_dict and its kin. With cpu_offload, only rank 0 is given the result."""
    if not options.full_state_dict or not any(map(is_ours, leaves := tree_leaves(state))):
        return original(state, options)
    job, flat = Job("get_state_dict"), flat_state(state)
    keeps = job.rank == 0 or not options.cpu_offload
    wholes = _gathered(job, _sharded(flat), keeps, options.cpu_offload)
    by_id = {id(flat[key]): whole for key, whole in wholes.items()}
    return original(tree_unflatten([by_id.get(id(v), v) for v in leaves], tree_flatten(state)[1]), options)


def gather_model(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On the class, since a model that was never parallelized may be given a sharded state_dict."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    state = call.arguments.get("state_dict")
    if state is None and not _sharded(dict(model.named_parameters())):
        return original(model, *args, **kwargs)
    state = model.state_dict() if state is None else state
    only_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if not _sharded(model.get_adapter_state_dict(state_dict=state) if only_adapters else state):
        return original(model, *args, **kwargs)
    job = Job("save_pretrained")
    call.arguments["state_dict"] = _gathered(job, state, keeps=job.rank == 0)
    return job.first(lambda: original(*call.args, **call.kwargs))


def gather_adapters(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Only the adapters are gathered, and only if they are sharded."""
    state = original(*args, **kwargs)
    return _gathered(Job("save_pretrained"), state) if _sharded(state) else state
