"""Making meshes, and telling the plugin about them."""

import atexit
import datetime
import math
import os
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.rendezvous import rendezvous

from .._compat.torch_private import (
    HashStore,
    PrefixStore,
    Store,
    default_store,
    mesh_without_groups,
    set_group_timeout,
)
from . import backend  # noqa: F401 (it registers itself)
from .devices import backends, require_backend, take_gpu
from .errors import InputError, failing_the_job
from .ops import ops

MAX_VIRTUAL_RANKS = 1 << 17
WITH_NCCL = "cpu:gloo,cuda:nccl"

#: By the name that the plugin knows them by.
meshes: dict[str, DeviceMesh] = {}
#: Jobs that a CPU mesh has joined over gloo, which their program did not choose.
_joined_for_cpu: "weakref.WeakSet[object]" = weakref.WeakSet()


def mesh(*, device: str | None = None, timeout: float | None = None, **axes: int) -> DeviceMesh:
    """Arranges all ranks of the job in a grid with named axes. Every rank must call this.

    It joins torchrun's job if the program has not, and selects the rank's GPU: the one that the process group
    is bound to, or else `LOCAL_RANK`'s, or else its rank modulo the number of GPUs.

    Args:
        device: `"cuda"` or `"cpu"`. By default CUDA, if every rank can have a GPU of its own.
        timeout: How many seconds a collective waits for the other ranks. By default, torch's own limit.
        **axes: The size of each axis, outermost first, as in `dp=2, tp=4`. One may be `-1`; there are at most
            8.

    Returns:
        A torch `DeviceMesh`. One that was made in another way works in its place too.
    """
    if timeout is not None and not 0 < timeout <= 1e7:
        raise InputError(f"timeout={timeout} is no number of seconds to wait. Pass 600, say.")
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    sizes = _sizes(axes, ranks)
    device = _device_in_job(device) if dist.is_initialized() else _join(device, ranks)
    overrides: Any = None
    if device == "cuda" and dist.group.WORLD in _joined_for_cpu:
        overrides = dict.fromkeys(axes, WITH_NCCL)
    result = init_device_mesh(device, sizes, mesh_dim_names=tuple(axes), backend_override=overrides)
    if timeout is not None:
        for group in (dist.group.WORLD, *result.get_all_groups()):
            set_group_timeout(datetime.timedelta(seconds=timeout), group)
    mesh_name(result)
    return result


def _join(device: str | None, ranks: int) -> str:
    """Makes the default process group, and returns the mesh's device. The ranks' GPUs decide the backend, so
    they are compared first, through the store."""
    store: Store | None = None
    rank = 0
    if "WORLD_SIZE" not in os.environ:
        store = HashStore()
    elif "RANK" not in os.environ:
        raise InputError("WORLD_SIZE is set, but RANK is not. Set both, or launch with torchrun.")
    else:
        rank = int(os.environ["RANK"])
        if "MASTER_ADDR" in os.environ:  # Otherwise init_process_group names what is missing.
            store = PrefixStore("default_pg", next(rendezvous("env://"))[0])
    if device in (None, "cuda"):
        device = "cuda" if take_gpu(store, rank, ranks, required=device is not None) else "cpu"
    dist.init_process_group(WITH_NCCL if device == "cuda" else "gloo", None, None, ranks, rank, store)
    if device != "cuda":
        _joined_for_cpu.add(dist.group.WORLD)
    return str(device)


def _device_in_job(device: str | None) -> str:
    """The same where the default process group exists."""
    carriers = backends()
    if device is None and (dist.get_backend() == "gloo" or "cuda" not in carriers):
        device = "cpu"
    if device is None and "cpu" not in carriers:
        device = "cuda"
    adds_nccl = dist.group.WORLD in _joined_for_cpu
    if device is not None and not adds_nccl:
        require_backend(device)
    if device is not None and (device != "cuda" or dist.get_backend() == "fake"):
        return device
    required = device is not None
    shares = required and not adds_nccl and not carriers.get("cuda", "").startswith("nccl")
    store = default_store()
    return "cuda" if take_gpu(store, dist.get_rank(), dist.get_world_size(), required, shares) else "cpu"


def virtual_mesh(*, rank: int = 0, **axes: int) -> DeviceMesh:
    """A mesh that needs no job, for `sw.explain`, `sw.visualize` and `sw.plan`.

    Its collectives are logged but not run, so values on it mean nothing.

    Args:
        rank: The rank that this process plays.
        **axes: The size of each axis, as for `sw.mesh`, up to 131,072 ranks in all.
    """
    ranks = math.prod(size for size in axes.values() if type(size) is int and size > 0)
    sizes = _sizes(axes, ranks)
    if ranks > MAX_VIRTUAL_RANKS or not 0 <= rank < ranks:
        raise InputError(
            f"cannot play rank {rank} of {ranks}. Name one of the mesh's ranks, "
            f"of which there may be {MAX_VIRTUAL_RANKS}."
        )
    members = torch.arange(ranks, device="cpu").view(sizes)
    result = mesh_without_groups(members, tuple(axes), rank)
    vars(result)["_shardwright_name"] = virtual_name(axes_of(result), (members == rank).nonzero()[0].tolist())
    return result


def virtual_name(axes: dict[str, int], coordinates: list[int] | None = None) -> str:
    """Having no members keeps such a mesh apart from a real one of the same shape."""
    count = len(axes)
    return ops.define_mesh(list(axes), [*axes.values()], coordinates or [0] * count, [""] * count, [], "cpu")


def is_virtual(mesh: DeviceMesh) -> bool:
    return ops.is_virtual(mesh_name(mesh))


def mesh_name(mesh: DeviceMesh) -> str:
    """The text that stands for `mesh` in `torch.ops.shardwright.*` and in C++, such as `"dp=2,tp=4"`."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"[shardwright] expected a DeviceMesh, not {type(mesh).__name__}. Make one with sw.mesh."
        )
    if "_shardwright_name" not in vars(mesh):
        vars(mesh)["_shardwright_name"] = _define(mesh)
        meshes[vars(mesh)["_shardwright_name"]] = mesh
        if len(meshes) == 1:
            atexit.register(_leave)
    return str(vars(mesh)["_shardwright_name"])


def _leave() -> None:
    ops.note_exit()
    with failing_the_job():
        ops.finish_comparisons_at_exit()
    # gloo's thread needs Python to free the last collective's tensors, and aborts if that has begun to end.
    time.sleep(0.05)


def axes_of(mesh: DeviceMesh) -> dict[str, int]:
    names = mesh.mesh_dim_names or [f"axis{k}" for k in range(mesh.ndim)]
    return dict(zip(names, mesh.shape, strict=True))


def _sizes(axes: dict[str, int], ranks: int) -> tuple[int, ...]:
    written = ", ".join(f"{name}={size!r}" for name, size in axes.items())
    sizes = list(axes.values())
    if not sizes or sizes.count(-1) > 1 or any(type(n) is not int or (n < 1 and n != -1) for n in sizes):
        raise InputError(
            f"mesh({written}) needs axes with positive whole sizes, one of which may be -1. "
            "Write it like sw.mesh(dp=2, tp=4)."
        )
    known = abs(math.prod(sizes))
    sizes = [max(ranks // known, 1) if size == -1 else size for size in sizes]
    if math.prod(sizes) != ranks:
        raise InputError(
            f"mesh({written}) needs {math.prod(sizes)} ranks, but the job has {ranks}. "
            f"Launch with torchrun --nproc-per-node {math.prod(sizes)}, or change the sizes."
        )
    return tuple(sizes)


def _define(mesh: DeviceMesh) -> str:
    if mesh.get_coordinate() is None:
        raise InputError(f"rank {dist.get_rank()} is not in this mesh. Use it on its members only.")
    ranks = mesh.mesh
    # A process group numbers its members in ascending order, and those numbers are the coordinates.
    for axis in range(mesh.ndim):
        orders = ranks.argsort(axis).movedim(axis, -1).flatten(0, -2) if mesh.ndim > 1 else ranks[None]
        if (orders != orders[0]).any():
            raise InputError(
                f"the lines of axis {axis} of this mesh order their ranks differently. "
                "Build the mesh with ranks that ascend along each axis."
            )
    groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]
    for group in groups:
        require_backend(mesh.device_type, group)
    return ops.define_mesh(
        list(axes_of(mesh)),
        mesh.shape,
        [dist.get_rank(group) for group in groups],
        [group.group_name for group in groups],
        ranks.flatten().tolist(),
        mesh.device_type,
    )
