"""The other ways in which torch.distributed.checkpoint writes: in the background, and as safetensors."""

import collections
import functools
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._core.mesh import meshes
from .._core.ops import ops
from .._core.tensors import is_ours
from .dcp import Offsets, blocks, unfilled, write_items
from .imports import when_loaded

DCP = "torch.distributed.checkpoint"


class Snapshot(Tensor):
    """A copy of this rank's blocks on the CPU. Another thread or process can write it without a mesh."""

    parts: dict[Offsets, Tensor]
    blank: bool

    @staticmethod
    def __new__(
        cls, shape: torch.Size, dtype: torch.dtype, parts: dict[Offsets, Tensor], blank: bool
    ) -> "Snapshot":
        snapshot: Snapshot = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("cpu")
        )
        snapshot.parts, snapshot.blank = parts, blank
        return snapshot

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"[shardwright] {op} cannot read a tensor that is staged for dcp.async_save. Change the "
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


def _adapt_stager(module: Any) -> None:
    original = module.StateDictStager._offload_tensor

    @functools.wraps(original)
    def offload(self: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(tensor):
            return original(self, tensor, *args, **kwargs)
        # A collective from the staging thread would cross those of the training; blocks() refuses instead.
        if threading.current_thread() is threading.main_thread():
            ops.settle(tensor)
        parts = {at: part.to("cpu", copy=True) for at, part in blocks(tensor).items()}
        return Snapshot(tensor.shape, tensor.dtype, parts, ops.is_blank(tensor))

    module.StateDictStager._offload_tensor = offload


def _adapt_blocking_stager(module: Any) -> None:
    """It copies through data pointers, so a state with sharded tensors goes to the stager above."""
    original = module.BlockingAsyncStager.stage

    @functools.wraps(original)
    def stage(self: Any, state_dict: Any) -> Any:
        if any(map(is_ours, tree_leaves(state_dict))):
            return module.StateDictStager().stage(state_dict)
        return original(self, state_dict)

    module.BlockingAsyncStager.stage = stage


@functools.lru_cache(maxsize=1)
def _twin_of(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo")


def _adapt_thread(module: Any) -> None:
    """The saving thread gets a group of its own, since the training goes on in the job's and the meshes'."""
    original = module._ThreadBasedAsyncCheckpointExecutor.execute_save

    @functools.wraps(original)
    def execute_save(*args: Any, process_group: Any = None, **kwargs: Any) -> Any:
        if meshes and dist.is_initialized() and not kwargs.get("no_dist"):
            if process_group in (None, dist.group.WORLD):
                process_group = _twin_of(dist.group.WORLD)
            elif any(process_group in mesh.get_all_groups() for mesh in meshes.values()):
                raise ValueError(
                    "[shardwright] dcp.async_save would use a mesh's group while the training does. Pass a "
                    "group from dist.new_group, or none."
                )
        return original(*args, process_group=process_group, **kwargs)

    module._ThreadBasedAsyncCheckpointExecutor.execute_save = execute_save


def _adapt_files(module: Any) -> None:
    """A rank's safetensors file has one block for each key, and would silently keep only the last."""
    original = module._FileSystemWriter.prepare_local_plan

    @functools.wraps(original)
    def prepare_local_plan(self: Any, plan: Any) -> Any:
        if self.serialization_format == module.SerializationFormat.SAFETENSORS:
            for key, count in collections.Counter(item.index.fqn for item in plan.items).most_common(1):
                if count > 1:
                    raise ValueError(
                        f"[shardwright] this rank has {count} blocks of {key}, but this writer keeps one. "
                        "Write safetensors with sw.save_pretrained."
                    )
        return original(self, plan)

    module._FileSystemWriter.prepare_local_plan = prepare_local_plan


def install() -> None:
    when_loaded(f"{DCP}._state_dict_stager", _adapt_stager)
    when_loaded(f"{DCP}.staging", _adapt_blocking_stager)
    when_loaded(f"{DCP}._async_thread_executor", _adapt_thread)
    when_loaded(f"{DCP}.filesystem", _adapt_files)
