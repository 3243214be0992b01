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


def require_room(mesh: str, sizes: Iterable[int], kind: str, what: str) -> None:
    """`sizes` are the bytes of this rank's buffers. Raises on every rank if a machine has too little."""
    # PyTorch rounds each pinned buffer up to a power of two.
    own = sum(1 << (size - 1).bit_length() for size in sizes if size)
    told = ops.texts_of_all_ranks(json.dumps([socket.gethostname(), own, available()]), mesh)
    machines = collections.defaultdict(list)
    for host, needed, free in map(json.loads, told):
        machines[host].append((needed, free))
    for host, ranks in machines.items():
        if (needed := sum(n for n, _ in ranks)) > (free := min(f for _, f in ranks)):
            raise InputError(
                f'offload="{kind}" needs {needed / 2**20:,.0f} MiB of host memory on {host} for {what}, but '
                f'{free / 2**20:,.0f} MiB are free. Take "{kind}" out of offload=, split the parameters with '
                "F0, or use more machines."
            )
