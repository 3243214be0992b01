"""Replacements for how torch.distributed.checkpoint writes: replicas, in the background, and safetensors."""

import collections
import contextlib
import functools
import inspect
import threading
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checkpoint import replicas
from .._core.errors import InputError
from .._core.job import Job
from .._core.mesh import meshes
from .._core.ops import ops
from .._core.tensors import is_ours
from .dcp import OURS, Offsets, blocks, unfilled, write_items
from .tensor_methods import Method
from .torch_private import flat_state, state_dict_stager, tensor_without_data, tree_leaves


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


def keep_first_replica(original: Method) -> Method:
    """The planner takes each block from any rank that has it, and so would mix replicas that differ."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_state_dict(*args: Any, **kwargs: Any) -> Any:
        from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

        call = signature.bind(*args, **kwargs)
        given = call.arguments
        alone = given.get("no_dist") or not given.get("use_collectives", True) or not dist.is_initialized()
        if alone or not meshes or (job := Job("dcp.save", given.get("process_group"))).size == 1:
            return original(*args, **kwargs)
        values: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # Keys that collide are for the planner to report.
            values = flat_state(given["state_dict"])
        # The ranks may hold different keys, and must all compare or all not.
        if not any(job.gather(_has_replicas(list(values.values())))):
            return original(*args, **kwargs)
        drift = replicas.compare(job, {key: _parts(value) for key, value in values.items()})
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

    return save_state_dict


def stage_tensor(original: Method) -> Method:
    @functools.wraps(original)
    def offload(self: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(tensor):
            return original(self, tensor, *args, **kwargs)
        # A collective from the staging thread would cross those of the training; blocks() refuses instead.
        if not _in_background():
            ops.settle(tensor)
        parts = {at: part.to("cpu", copy=True) for at, part in blocks(tensor).items()}
        return Snapshot(tensor.shape, tensor.dtype, parts, ops.is_blank(tensor))

    return offload


def stage_state(original: Method) -> Method:
    @functools.wraps(original)
    def stage(self: Any, state_dict: Any) -> Any:
        if any(map(is_ours, tree_leaves(state_dict))):
            return state_dict_stager().stage(state_dict)
        return original(self, state_dict)

    return stage


@functools.lru_cache(maxsize=1)
def _twin_of(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def use_own_group(original: Method) -> Method:
    """Whatever is saved, the training goes on in the default group, and the two must not cross there."""

    @functools.wraps(original)
    def execute_save(self: Any, staged: Any, *, process_group: Any = None, **kwargs: Any) -> Any:
        if meshes and dist.is_initialized() and not kwargs.get("no_dist"):
            if process_group in (None, dist.group.WORLD):
                process_group = _twin_of(dist.group.WORLD)
            elif any(process_group in mesh.get_all_groups() for mesh in meshes.values()) and any(
                isinstance(value, Snapshot | Future) for value in tree_leaves(staged)
            ):
                raise InputError(
                    "dcp.async_save would use a mesh's group while the training does. Pass a "
                    "group from dist.new_group, or none."
                )
        return original(self, staged, process_group=process_group, **kwargs)

    return execute_save


def refuse_lost_blocks(original: Method) -> Method:
    """A rank's safetensors file has one block for each key, and would silently keep only the last."""

    @functools.wraps(original)
    def prepare_local_plan(self: Any, plan: Any) -> Any:
        from torch.distributed.checkpoint.filesystem import SerializationFormat

        if self.serialization_format == SerializationFormat.SAFETENSORS:
            counts = collections.Counter(item.index.fqn for item in plan.items if hasattr(item, OURS))
            for key, count in counts.most_common(1):
                if count > 1:
                    raise InputError(
                        f"this rank has {count} blocks of {key}, but this writer keeps one. "
                        "Write safetensors with sw.save_pretrained."
                    )
        return original(self, plan)

    return prepare_local_plan
