"""Whether the ranks of a machine can keep there what they are to offload."""

import collections
import json
import socket
from collections.abc import Iterable
from pathlib import Path

from .._core.errors import InputError
from .._core.ops import ops

MEMINFO, CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")


def _fields(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


def available() -> int:
    """The bytes that this machine can still give out, within a container's limit."""
    free = _fields(MEMINFO)["MemAvailable:"] * 1024
    limit = CGROUP / "memory.max"
    if limit.exists() and (most := limit.read_text().strip()).isdecimal():
        used = _fields(CGROUP / "memory.stat")  # Cached files give way, so they do not count.
        free = min(free, int(most) - used["anon"] - used["shmem"])
    return free


def _machines(mesh: str, own: int) -> dict[str, tuple[list[int], int]]:
    """By name: what each of its ranks has passed, and the bytes that are free there."""
    told = ops.texts_of_all_ranks(json.dumps([socket.gethostname(), own, available()]), mesh)
    machines = collections.defaultdict(list)
    for host, needed, free in map(json.loads, told):
        machines[host].append((needed, free))
    return {host: ([n for n, _ in ranks], min(f for _, f in ranks)) for host, ranks in machines.items()}


def _pinned(sizes: Iterable[int]) -> int:
    """PyTorch rounds each pinned buffer up to a power of two."""
    return sum(1 << (size - 1).bit_length() for size in sizes if size)


def require_room(mesh: str, sizes: Iterable[int], kind: str, what: str) -> None:
    """`sizes` are the bytes of this rank's buffers. Raises on every rank if a machine has too little."""
    for host, (ranks, free) in _machines(mesh, _pinned(sizes)).items():
        if (needed := sum(ranks)) > free:
            raise InputError(
                f'offload="{kind}" needs {needed / 2**20:,.0f} MiB of host memory on {host} for {what}, but '
                f'{free / 2**20:,.0f} MiB are free. Take "{kind}" out of offload=, split the parameters with '
                "F0, or use more machines."
            )


def least_share(mesh: str, reserved: Iterable[int]) -> int:
    """The bytes that any rank may take, once each has room for its buffers of these sizes."""
    machines = _machines(mesh, _pinned(reserved)).values()
    return min(max(free - sum(ranks), 0) // len(ranks) for ranks, free in machines)
