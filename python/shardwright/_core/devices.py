"""Which GPU each rank takes, and whether the ranks' choices can work together."""

import collections
import itertools
import json
import os
import socket
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from .._compat.torch_private import FileStore, PrefixStore, Store, TCPStore
from .errors import InputError

_meetings = itertools.count()

FEWER_RANKS = 'Start at most one rank for each GPU (torchrun --nproc-per-node gpu), or pass device="cpu".'
NAME_LOCAL_RANK = "Launch with torchrun, or set LOCAL_RANK to each rank's number on its machine."


class Seat(NamedTuple):
    """What one rank knows of its machine. A GPU is named by its UUID, since ranks may number them apart."""

    host: str  #: as NCCL tells machines apart
    gpus: int = 0
    neighbours: int = 1  #: the ranks on this machine, if the launcher says
    local_rank: int | None = None
    bound: bool = False
    due: int = 0  #: the index of the GPU that it is due
    due_name: str = ""
    current_name: str = ""  #: of the GPU that the program has selected, if it may stay there
    fault: str = ""


class Verdict(NamedTuple):
    fault: str = ""
    stays: bool = False  #: whether the ranks keep the GPUs that they have selected
    crowded: bool = False  #: whether a machine shows fewer GPUs than it has ranks


def backends(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """The name of the group's backend for each type of device."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: name for device, _, name in pairs}


def require_backend(device: str, group: dist.ProcessGroup | None = None) -> None:
    if dist.get_world_size(group) == 1 or device not in ("cpu", "cuda"):
        return
    remedy = 'Pass "cpu:gloo,cuda:nccl" to init_process_group, or leave that call to sw.mesh.'
    if device == "cuda" and dist.get_backend(group) == "gloo":
        raise InputError(
            "a CUDA mesh cannot use a plain gloo process group, which stages each collective "
            f"on the host and cannot send CUDA tensors. {remedy} To use gloo anyway, pass "
            '"cpu:gloo,cuda:gloo".'
        )
    if device not in backends(group):
        raise InputError(
            f"the process group ({dist.get_backend_config(group)}) has no backend for a mesh "
            f"on {device}. {remedy}"
        )


def take_gpu(store: Store | None, rank: int, ranks: int, required: bool, shares: bool = False) -> bool:
    """Selects this rank's GPU, or raises on every rank. With `shares`, several ranks may take the same one.

    Unless a GPU is `required`, a job with more ranks than GPUs gets none, and all ranks return False.
    """
    seat = _seat(rank)
    if ranks > 1 and store is not None and _reaches_others(store):
        verdict = _agree(store, rank, ranks, seat, shares)
    else:
        verdict = _guess(seat, rank, ranks, shares)
    if not verdict.fault:
        if not verdict.stays:
            torch.cuda.set_device(seat.due)
        return True
    if required or not verdict.crowded:
        raise InputError(verdict.fault)
    if seat.gpus:
        warnings.warn(f"[shardwright] the mesh is on the CPU, because {verdict.fault}", stacklevel=4)
    return False


def _seat(rank: int) -> Seat:
    seat = Seat(os.environ.get("NCCL_HOSTID") or socket.gethostname(), torch.cuda.device_count())
    if seat.gpus == 0:
        return seat._replace(
            fault=f"rank {rank} sees no GPU. Check CUDA_VISIBLE_DEVICES, the driver and that torch is a CUDA "
            'build, or pass device="cpu".'
        )
    local, neighbours = os.environ.get("LOCAL_RANK"), os.environ.get("LOCAL_WORLD_SIZE", "1")
    for name, text in (("LOCAL_RANK", local), ("LOCAL_WORLD_SIZE", neighbours)):
        if text is not None and not text.strip().isdecimal():
            return seat._replace(fault=f"{name} is {text!r} on rank {rank}. Set it to a whole number from 0.")
    seat = seat._replace(neighbours=int(neighbours), local_rank=None if local is None else int(local))
    # PyTorch's NCCL backend binds a new group by the same rule.
    due = (rank if seat.local_rank is None else seat.local_rank) % seat.gpus
    world = dist.group.WORLD
    if world and (bound := world.bound_device_id) is not None and bound.type == "cuda":
        seat, due = seat._replace(bound=True), bound.index
    try:
        if world and not seat.bound and torch.cuda.is_initialized():
            seat = seat._replace(current_name=_name(torch.cuda.current_device()))
        return seat._replace(due=due, due_name=_name(due))
    except RuntimeError as error:
        return seat._replace(fault=f"rank {rank} cannot use GPU {due}. CUDA says: {error}")


def _name(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _reaches_others(store: Store) -> bool:
    """Any other kind of store may belong to one process that rehearses a job, and would never answer."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return isinstance(store, TCPStore | FileStore)


def _agree(store: Store, rank: int, ranks: int, own: Seat, shares: bool) -> Verdict:
    """Rank 0 judges for all. It may be serving the store, so it stays until all have read the verdict."""
    store = PrefixStore(f"shardwright/devices/{next(_meetings)}", store)
    seats, receipts = ([f"{kind}/{r}" for r in range(ranks)] for kind in ("seat", "read"))
    try:
        store.set(seats[rank], json.dumps(own))
        if rank == 0:
            store.wait(seats)
            store.set("verdict", json.dumps(_judge([Seat(*json.loads(store.get(s))) for s in seats], shares)))
        verdict = Verdict(*json.loads(store.get("verdict")))
        store.set(receipts[rank], "")
        if rank == 0:
            store.wait(receipts)
            for key in ("verdict", *seats, *receipts):  # A restarted job may meet in the same store.
                store.delete_key(key)
    except RuntimeError as error:
        raise dist.DistStoreError(
            f"[shardwright] rank {rank} did not meet the others in sw.mesh. One has probably died, or did "
            f"not call it with the same device, as every rank must. The store says: {error}"
        ) from None
    return verdict


def _judge(seats: list[Seat], shares: bool) -> Verdict:
    crowded = any(seat.gpus < seat.neighbours for seat in seats)
    if 0 < len(lacking := [rank for rank, seat in enumerate(seats) if not seat.gpus]) < len(seats):
        return Verdict(
            f"rank {lacking[0]} sees no GPU, but others do. Check its CUDA_VISIBLE_DEVICES and driver."
        )
    if faults := [seat.fault for seat in seats if seat.fault]:
        return Verdict(faults[0], crowded=crowded)
    if all(seat.current_name for seat in seats) and (
        shares or not _clash([(seat.host, seat.current_name) for seat in seats])
    ):
        return Verdict(stays=True)
    if shares or not (pair := _clash([(seat.host, seat.due_name) for seat in seats])):
        return Verdict()

    seat = seats[pair[1]]
    clash = f"ranks {pair[0]} and {pair[1]} would share GPU {seat.due} of {seat.host}, which NCCL refuses"
    here = [other for other in seats if other.host == seat.host]
    gpus = max(len({other.due_name for other in here}), *(other.gpus for other in here))
    if len(here) > gpus:
        unnamed = " LOCAL_RANK is not set either." * (seat.local_rank is None)
        fault = f"there are more ranks than GPUs, {len(here)} for {gpus}: {clash}.{unnamed} {FEWER_RANKS}"
    elif seat.local_rank is None:
        fault = f"LOCAL_RANK is not set, so {clash}. {NAME_LOCAL_RANK}"
    else:
        settings = "LOCAL_RANK and CUDA_VISIBLE_DEVICES" + ", and init_process_group's device_id" * seat.bound
        fault = f"{clash}. Give each rank its own GPU: check {settings}."
    return Verdict(fault, crowded=crowded)


def _clash(places: list[tuple[str, str]]) -> list[int]:
    """Two ranks that have the same place, if there are any."""
    takers = collections.defaultdict(list)
    for rank, place in enumerate(places):
        takers[place].append(rank)
    return next((ranks[:2] for ranks in takers.values() if len(ranks) > 1), [])


def _guess(seat: Seat, rank: int, ranks: int, shares: bool) -> Verdict:
    """What a rank can tell alone. If it sees one GPU, each of the others may see another."""
    crowded = seat.gpus < seat.neighbours
    if seat.fault:
        return Verdict(seat.fault, crowded=crowded)
    stays = bool(seat.current_name) and (ranks == 1 or torch.cuda.current_device() != 0)
    if shares or ranks == 1 or seat.gpus == 1 or "NCCL_HOSTID" in os.environ:
        return Verdict(stays=stays)
    if (needed := max(seat.neighbours, (seat.local_rank or 0) + 1)) > seat.gpus:
        return Verdict(
            f"there are more ranks than GPUs, {needed} for {seat.gpus}. {FEWER_RANKS}", False, crowded
        )
    if seat.local_rank is None and not (stays or seat.bound) and ranks > seat.gpus and ranks % seat.gpus:
        return Verdict(
            f"LOCAL_RANK is not set, and {ranks} ranks do not fill machines of {seat.gpus} GPUs, so rank "
            f"{rank} cannot tell which GPU is its own. {NAME_LOCAL_RANK}"
        )
    return Verdict(stays=stays)
