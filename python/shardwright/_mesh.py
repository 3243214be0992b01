"""Making meshes, and telling the plugin about them."""

import datetime
import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, HashStore
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ._ops import ops

MAX_VIRTUAL_RANKS = 1 << 17

#: By the name that the plugin knows them by.
meshes: dict[str, DeviceMesh] = {}


def mesh(*, device: str | None = None, timeout: float | None = None, **axes: int) -> DeviceMesh:
    """A mesh over all ranks of the job, which it joins if need be. One size may be -1.

    `device` is "cuda" by default if every rank of this machine can have a GPU, and otherwise "cpu".
    `timeout` is how many seconds a collective waits for the other ranks; by default, torch's own limit.
    """
    if timeout is not None and not 0 < timeout <= 1e7:
        raise ValueError(f"[shardwright] timeout={timeout} is no number of seconds to wait. Pass 600, say.")
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    sizes = _sizes(axes, ranks)
    device = device or _default_device()
    if device == "cuda" and not dist.is_initialized():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        if "WORLD_SIZE" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    if timeout is None:
        result = init_device_mesh(device, sizes, mesh_dim_names=tuple(axes))
    else:
        result = _mesh_with_timeout(device, sizes, tuple(axes), datetime.timedelta(seconds=timeout))
    mesh_name(result)
    return result


def _mesh_with_timeout(
    device: str, sizes: tuple[int, ...], names: tuple[str, ...], timeout: datetime.timedelta
) -> DeviceMesh:
    overrides: Any = None
    if device == "cpu" and "gloo" in dist.get_backend_config():
        # A pipeline's sends and receives keep the timeout that gloo's group was made with. That also bounds
        # the making, so the ranks meet first.
        dist.all_reduce(torch.zeros(1, device="cpu"))
        overrides = {name: ("gloo", Backend.Options("gloo", timeout)) for name in names}
    result = init_device_mesh(device, sizes, mesh_dim_names=names, backend_override=overrides)
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for group in (dist.group.WORLD, *result.get_all_groups()):
        set_timeout(timeout, group)
    return result


def virtual_mesh(*, rank: int = 0, **axes: int) -> DeviceMesh:
    """A mesh for sw.explain and sw.visualize that needs no job: this process plays `rank`."""
    ranks = math.prod(size for size in axes.values() if type(size) is int and size > 0)
    sizes = _sizes(axes, ranks)
    if ranks > MAX_VIRTUAL_RANKS or not 0 <= rank < ranks:
        raise ValueError(
            f"[shardwright] cannot play rank {rank} of {ranks}. Name one of the mesh's ranks, "
            f"of which there may be {MAX_VIRTUAL_RANKS}."
        )
    members = torch.arange(ranks, device="cpu").view(sizes)
    result = DeviceMesh("cpu", members, mesh_dim_names=tuple(axes), _init_backend=False, _rank=rank)
    coordinates = (members == rank).nonzero()[0].tolist()
    # Having no members keeps it apart from a real mesh of the same shape.
    vars(result)["_shardwright_name"] = ops.define_mesh(
        list(axes), sizes, coordinates, [""] * len(axes), [], "cpu"
    )
    return result


def is_virtual(mesh: DeviceMesh) -> bool:
    return bool(ops.is_virtual(mesh_name(mesh)))


def mesh_name(mesh: DeviceMesh) -> str:
    """The text that stands for this mesh in torch.ops.shardwright.*, such as "dp=2,tp=4"."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"[shardwright] expected a DeviceMesh, not {type(mesh).__name__}. Make one with sw.mesh."
        )
    if "_shardwright_name" not in vars(mesh):
        vars(mesh)["_shardwright_name"] = _define(mesh)
        meshes[vars(mesh)["_shardwright_name"]] = mesh
    return str(vars(mesh)["_shardwright_name"])


def _sizes(axes: dict[str, int], ranks: int) -> tuple[int, ...]:
    written = ", ".join(f"{name}={size!r}" for name, size in axes.items())
    sizes = list(axes.values())
    if not sizes or sizes.count(-1) > 1 or any(type(n) is not int or (n < 1 and n != -1) for n in sizes):
        raise ValueError(
            f"[shardwright] mesh({written}) needs axes with positive whole sizes, one of which may be -1. "
            "Write it like sw.mesh(dp=2, tp=4)."
        )
    known = abs(math.prod(sizes))
    sizes = [max(ranks // known, 1) if size == -1 else size for size in sizes]
    if math.prod(sizes) != ranks:
        raise ValueError(
            f"[shardwright] mesh({written}) needs {math.prod(sizes)} ranks, but the job has {ranks}. "
            f"Launch with torchrun --nproc-per-node {math.prod(sizes)}, or change the sizes."
        )
    return tuple(sizes)


def _default_device() -> str:
    if dist.is_initialized() and dist.get_backend() == "gloo":
        return "cpu"
    return "cuda" if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "cpu"


def _define(mesh: DeviceMesh) -> str:
    if mesh.get_coordinate() is None:
        raise ValueError(
            f"[shardwright] rank {dist.get_rank()} is not in this mesh. Use it on its members only."
        )
    ranks = mesh.mesh
    # A process group numbers its members in ascending order, and those numbers are the coordinates.
    for axis in range(mesh.ndim):
        orders = ranks.argsort(axis).movedim(axis, -1).flatten(0, -2) if mesh.ndim > 1 else ranks[None]
        if (orders != orders[0]).any():
            raise ValueError(
                f"[shardwright] the lines of axis {axis} of this mesh order their ranks differently. "
                "Build the mesh with ranks that ascend along each axis."
            )
    groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]
    return str(
        ops.define_mesh(
            list(mesh.mesh_dim_names or (f"axis{axis}" for axis in range(mesh.ndim))),
            list(mesh.shape),
            [dist.get_rank(group) for group in groups],
            [group.group_name for group in groups],
            ranks.flatten().tolist(),
            mesh.device_type,
        )
    )
