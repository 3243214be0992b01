"""The thread that writes a checkpoint while the training goes on."""

import atexit
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from .._core.errors import failing_the_job
from .._core.job import Job
from .._core.ops import ops

_writer = ThreadPoolExecutor(1, "shardwright-save")
_twins: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Saving(Future[None]):
    """It knows whether the program has been told of its outcome."""

    seen = False
    group: dist.ProcessGroup | None = None

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


_running: list[Saving] = []


def twin_group(group: dist.ProcessGroup | None) -> Any:
    """The same ranks over gloo, since the training goes on in `group`. They must all call this."""
    if not dist.is_initialized():
        return None
    members: Any = group or dist.group.WORLD
    if members not in _twins:
        ranks, is_part = dist.get_process_group_ranks(members), members is not dist.group.WORLD
        _twins[members] = dist.new_group(ranks, backend="gloo", use_local_synchronization=is_part)
    return _twins[members]


def start(work: Callable[[], None], group: dist.ProcessGroup | None) -> Future[None]:
    saving = Saving()
    saving.group = group
    saving.set_running_or_notify_cancel()  # All ranks must go through with it.

    def run() -> None:
        try:
            work()
        except BaseException as error:
            saving.set_exception(error)
        else:
            saving.set_result(None)

    _writer.submit(run)
    _running.append(saving)
    return saving


def job_after_saves(step: str, group: dist.ProcessGroup | None) -> Job:
    """If a save has failed and any rank's program has not been told, all raise its error now."""
    job = Job(step, group)
    if _running and _running[0].group is group:
        with job.together():
            require_finished()
    require_finished()
    return job


def require_finished() -> None:
    """Waits for the save in progress. Raises its error, unless the program has had that."""
    if (
        _running
        and threading.current_thread() is threading.main_thread()
        and not (last := _running.pop()).seen
    ):
        last.result()


@atexit.register
def _at_exit() -> None:
    with failing_the_job():
        require_finished()


def before_shutdown(original: Callable[..., Any], group: dist.ProcessGroup) -> Any:
    require_finished()
    if group is dist.group.WORLD:
        ops.finish_comparisons_at_exit()
    return original(group)
