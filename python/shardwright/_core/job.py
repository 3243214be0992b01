"""What all ranks of a job do together around files: sharing small objects, and failing as one."""

import contextlib
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from .devices import backends
from .ops import ops

T = TypeVar("T")

QUIET_SECONDS = 2.0


class CheckpointError(RuntimeError):
    """A save or a load failed. All ranks raise it, with the same message."""


def _carrier(group: dist.ProcessGroup | None) -> torch.device:
    """Where the group's messages lie: on the CPU, if it has a backend for that."""
    carriers = backends(group)
    if "cpu" in carriers:
        return torch.device("cpu")
    members: Any = group or dist.group.WORLD
    return torch.device(members.bound_device_id or next(iter(carriers)))


def from_all_ranks(value: T, group: dist.ProcessGroup | None, step: str, axis: str = "") -> list[T]:
    """Every rank's small object. The traffic log and errors name `step`, and the mesh's `axis` if any."""
    members: Any = group or dist.group.WORLD
    own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    values = []
    for row in ops.bytes_of_all_ranks(own, members.group_name, str(_carrier(group)), axis, step):
        torch.frombuffer(payload := bytearray(len(row)), dtype=torch.uint8).copy_(row)
        values.append(pickle.loads(payload))
    return values


class Job:
    """The ranks of a process group, by default all; or this process alone if there are none."""

    def __init__(self, step: str, group: dist.ProcessGroup | None = None) -> None:
        self.step, self.group = step, group
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1
        # A background save may start inside sw.check_ranks on one rank, and after it on another.
        in_step = threading.current_thread() is threading.main_thread()
        if in_step and self.size > 1 and (members := group or dist.group.WORLD):
            ops.check_arrival(step, members.group_name, self.rank, self.size)

    @property
    def device(self) -> torch.device:
        return _carrier(self.group)

    def gather(self, value: T) -> list[T]:
        return [value] if self.size == 1 else from_all_ranks(value, self.group, self.step)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around work that does not communicate. If it fails on any rank, all raise."""
        failure, own = None, ""
        try:
            yield
        except CheckpointError as error:
            own = str(error)
        except Exception as error:
            failure, own = error, f"[shardwright] rank {self.rank} met {type(error).__name__}: {error}"
        if messages := list(filter(None, self.gather(own))):
            raise CheckpointError(messages[0]) from failure

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of such work."""
        with self.together():
            result = work()
        return self.gather(result)

    def first(self, work: Callable[[], T]) -> T:
        """The result of such work that rank 0 does for all."""
        return cast(T, self.each(lambda: work() if self.rank == 0 else None)[0])


def refusal(message: str) -> CheckpointError:
    return CheckpointError(f"[shardwright] {message}")


def some(names: list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def sync_folder(folder: Path) -> None:
    """Makes the folder's entries survive a power cut, where the file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


@contextlib.contextmanager
def durable_file(path: Path) -> Iterator[io.BufferedWriter]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount just done. Rank 0 reports to stderr if the work is long."""
    setting = os.environ.get("SHARDWRIGHT_PROGRESS", "1").strip().lower()
    silent = setting in ("0", "false", "no", "off") or (dist.is_initialized() and dist.get_rank() != 0)
    terminal = sys.stderr.isatty()
    start = time.monotonic()
    done, due, shown = 0, start + QUIET_SECONDS, False

    def show(end: str) -> None:
        percent = min(100 * done // max(total, 1), 100)
        line = f"[shardwright] {title}: {percent}% after {time.monotonic() - start:.0f} s"
        print(line, end=end, file=sys.stderr, flush=True)

    def advance(amount: int) -> None:
        nonlocal done, due, shown
        done += amount
        if not silent and time.monotonic() >= due:
            due, shown = time.monotonic() + (0.2 if terminal else 10), True
            show("\r" if terminal else "\n")

    try:
        yield advance
    finally:
        if shown:
            show("\n")
