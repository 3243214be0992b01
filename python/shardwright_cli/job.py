"""The ranks that profile together, and how they time a call."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from .messages import Refusal, say

Call = Callable[[], object]

SAMPLE_SECONDS = 0.005  # long enough to hide the barrier and the clock
MOST_REPEATS = 100


def now(device: torch.device) -> float:
    """The time once the device has finished all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@dataclass(frozen=True)
class Reading:
    seconds: float  # the median
    spread: float  # the interquartile range over the median


@dataclass(frozen=True)
class Job:
    device: torch.device
    samples: int
    timeout: timedelta
    rank: int = 0
    ranks: int = 1

    def report(self, text: str) -> None:
        if self.rank == 0:
            say(text)

    def ranks_per_node(self) -> int:
        """Where nodes differ, the largest block of ranks that never straddles two."""
        if self.ranks == 1:
            return 1
        nodes: list[str | None] = [None] * self.ranks
        dist.all_gather_object(nodes, os.environ.get("GROUP_RANK", socket.gethostname()))
        return math.gcd(self.ranks, *(i for i in range(1, self.ranks) if nodes[i] != nodes[i - 1]))

    def once(self, calls: Sequence[Call]) -> list[float]:
        """A rough time for each call, after a first run. All ranks get the same figures."""
        for call in calls:
            call()
        return [min(row) for row in self._rounds(calls, [1] * len(calls), 2).tolist()]

    def time(self, calls: Sequence[Call]) -> list[Reading]:
        repeats = [min(MOST_REPEATS, math.ceil(SAMPLE_SECONDS / seconds)) for seconds in self.once(calls)]
        rounds = self._rounds(calls, repeats, self.samples)
        quartiles = rounds.quantile(torch.tensor([0.25, 0.5, 0.75], dtype=rounds.dtype), dim=1).T.tolist()
        return [Reading(median, (high - low) / median) for low, median, high in quartiles]

    def _rounds(self, calls: Sequence[Call], repeats: Sequence[int], rounds: int) -> torch.Tensor:
        """The slowest rank's seconds, by call and round. Calls take turns, so that noise hits all alike."""
        seconds = torch.empty(len(calls), rounds, dtype=torch.float64)
        token = torch.zeros(1, device=self.device)
        for turn in range(rounds):
            for index, (call, count) in enumerate(zip(calls, repeats, strict=True)):
                self._greatest(token)  # a barrier
                start = now(self.device)
                for _ in range(count):
                    call()
                seconds[index, turn] = (now(self.device) - start) / count
        return self._greatest(seconds.to(self.device)).cpu()

    def _greatest(self, values: torch.Tensor) -> torch.Tensor:
        if self.ranks > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values


def _device(backend: str) -> torch.device:
    if backend == "gloo":
        return torch.device("cpu")
    local, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    needed = max(local + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if needed > count:
        raise Refusal(
            f"nccl needs a GPU for each rank, but this node has {count} for {needed}. "
            "Start fewer ranks, or use --backend gloo."
        )
    torch.cuda.set_device(local)
    return torch.device("cuda", local)


@contextmanager
def joined(backend: str | None, samples: int, timeout_seconds: int) -> Iterator[Job]:
    """Joins the launcher's job. Without one, this process is the only rank."""
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    device, timeout = _device(backend), timedelta(seconds=timeout_seconds)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield Job(device, samples, timeout)
        return
    try:
        dist.init_process_group(backend, timeout=timeout)
    except (ValueError, RuntimeError) as error:
        raise Refusal(f"cannot join the other ranks: {error}\nStart all of them with torchrun.") from error
    try:
        yield Job(device, samples, timeout, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
