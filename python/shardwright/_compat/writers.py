"""Replacements for how torch.distributed.checkpoint, transformers and peft write sharded tensors."""

import collections
import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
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
from .._core.walker import map_leaves
from .._model.blank import lacks_values, unfilled_text
from .._model.late import adopted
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


def _drift_in(state: Any, group: dist.ProcessGroup | None) -> dict[str, replicas.Difference]:
    if (job := Job("dcp.save", group)).size == 1:
        return {}
    values: dict[str, Any] = {}
    with contextlib.suppress(ValueError):  # Keys that collide are for the planner to report.
        values = flat_state(state)
    # The ranks may hold different keys, and must all compare or all not.
    if not any(job.gather(_has_replicas(list(values.values())))):
        return {}
    return replicas.compare(job, values, _parts)


def keep_first_replica(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The planner takes each block from any rank that has it, and so would mix replicas that differ."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    if given.get("no_dist") or not dist.is_initialized() or not meshes:
        return original(*args, **kwargs)
    drift = _drift_in(given["state_dict"], given.get("process_group"))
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
        replicas.note_copy(staged := original(stager, tensor, *args, **kwargs), tensor)
        return staged
    # A collective from the staging thread would cross those of the training; blocks() refuses instead.
    if not _in_background():
        ops.settle(tensor)
    parts = {at: part.to("cpu", copy=True) for at, part in blocks(tensor).items()}
    return Snapshot(tensor.shape, tensor.dtype, parts, lacks_values(tensor))


def stage_state(original: Method, stager: Any, state_dict: Any) -> Any:
    if _has_replicas(tree_leaves(state_dict)):
        return state_dict_stager().stage(state_dict)
    return original(stager, state_dict)


@functools.lru_cache(maxsize=1)
def _twin_of(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def _background_group(group: dist.ProcessGroup | None, staged: Any) -> Any:
    """Whatever is saved, the training goes on in the default group, and the two must not cross there."""
    if group in (None, dist.group.WORLD):
        return _twin_of(dist.group.WORLD)
    if any(group in mesh.get_all_groups() for mesh in meshes.values()) and any(
        isinstance(value, Snapshot | Future) for value in tree_leaves(staged)
    ):
        raise InputError(
            "dcp.async_save would use a mesh's group while the training does. Pass a "
            "group from dist.new_group, or none."
        )
    return group


def use_own_group(original: Method, executor: Any, staged: Any, **kwargs: Any) -> Any:
    if meshes and dist.is_initialized() and not kwargs.get("no_dist"):
        kwargs["process_group"] = _background_group(kwargs.get("process_group"), staged)
    return original(executor, staged, **kwargs)


#: One thread, so that all ranks compare their saves in one order.
_comparer = ThreadPoolExecutor(1)


def compare_before_handover(original: Method, executor: Any, staged: Any, **kwargs: Any) -> Any:
    """The process that writes knows no mesh. It gets the state only once a thread here has compared that."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    if not meshes or not dist.is_initialized() or kwargs.get("no_dist"):
        return original(executor, staged, **kwargs)
    group = _background_group(kwargs.get("process_group"), staged)
    planner = kwargs["planner"] = copy.copy(kwargs.get("planner")) or DefaultSavePlanner()
    planner.dedup_save_to_lowest_rank = True
    compared: Future[Any] = Future()

    def compare() -> None:
        try:
            state = staged.result() if isinstance(staged, Future) else staged
            replicas.warn("dcp.save", _drift_in(state, group))
            compared.set_result(state)
        except Exception as error:
            compared.set_exception(error)

    upload = original(executor, compared, **kwargs)  # Its first call uses the group.
    _comparer.submit(compare)
    return upload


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


def _gathered(job: Job, state: Mapping[str, Any], keeps: bool = True) -> dict[str, Any]:
    """Sharded tensors become whole ones on the CPU."""
    sharded = _sharded(state)
    with job.together():
        if blank := [key for key, tensor in sharded.items() if lacks_memory(tensor) or lacks_values(tensor)]:
            raise refusal(unfilled_text(some(blank)))
    replicas.warn(job.step, replicas.compare(job, state))
    return {**state, **_wholes(sharded, Tensor.cpu if keeps else lambda _: None)}


def on_host(job: Job, state: Any, keeps: bool = True) -> Any:
    """The same for tensors at any depth. Unless this rank `keeps` them, it gets None in their place."""
    found: dict[str, Tensor] = {}
    map_leaves(Tensor, found.setdefault, state)
    wholes = _gathered(job, found, keeps)
    return map_leaves(Tensor, lambda path, _: wholes[path], state)


def _wholes(sharded: Mapping[str, Tensor], keep: Callable[[Tensor], Tensor | None]) -> dict[str, Any]:
    """Gathers one tensor at a time. Ties stay."""
    wholes: dict[object, Tensor | None] = {}
    result = {}
    with progress("gathering", sum(tensor.nbytes for tensor in sharded.values())) as advance:
        for key, tensor in sharded.items():
            # A state_dict has a tied parameter as two aliases of one storage, which holds no data.
            place = (tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
            if place not in wholes:
                wholes[place] = keep(full(tensor.detach()))
            result[key] = wholes[place]
            advance(tensor.nbytes)
    return result


def gather_full_state(original: Method, state: dict[str, Any], options: Any) -> Any:
    """For get_model_state_dict and its kin. Only the ranks of the tensors' meshes need to take part."""
    if not options.full_state_dict or not any(map(is_ours, leaves := tree_leaves(state))):
        return original(state, options)
    sharded = _sharded(flat_state(state))
    blank = [key for key, tensor in sharded.items() if lacks_values(tensor)]
    for mesh in dict.fromkeys(map(ops.mesh_of, sharded.values())):
        if ops.first_difference([str(bool(blank))], mesh) >= 0 or blank:
            raise unfilled(some(blank) or "a piece on another rank")

    def keep(whole: Tensor) -> Tensor | None:
        if not options.cpu_offload:
            return whole
        return None if dist.is_initialized() and dist.get_rank() else whole.cpu()

    by_id = {id(sharded[key]): whole for key, whole in _wholes(sharded, keep).items()}
    return original(tree_unflatten([by_id.get(id(v), v) for v in leaves], tree_flatten(state)[1]), options)


def _with_plain_adapters(state: dict[str, Any]) -> dict[str, Any]:
    """Every rank has all of an adapter that came after sw.parallelize, and may save it alone."""
    late = {key: full(t.detach()) for key, t in _sharded(state).items() if t.untyped_storage() in adopted}
    return {**state, **late} if late else state


def gather_model(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On the class, since a model that was never parallelized may be given a sharded state_dict."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    state = call.arguments.get("state_dict")
    if state is None and not _sharded(dict(model.named_parameters())):
        return original(model, *args, **kwargs)
    state = call.arguments["state_dict"] = _with_plain_adapters(
        model.state_dict() if state is None else state
    )
    only_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if not _sharded(model.get_adapter_state_dict(state_dict=state) if only_adapters else state):
        return original(*call.args, **call.kwargs)
    job = Job("save_pretrained")
    call.arguments["state_dict"] = _gathered(job, state, keeps=job.rank == 0)
    return job.first(lambda: original(*call.args, **call.kwargs))


def gather_adapters(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Only the adapters are gathered, and only if they are sharded."""
    state = _with_plain_adapters(original(*args, **kwargs))
    return _gathered(Job("save_pretrained"), state) if _sharded(state) else state
