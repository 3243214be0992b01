"""Finding out whether Inductor makes a graph's steps faster, once the job is long enough to repay that."""

import re
import statistics
import time
from typing import Any

import torch

from .._compat.torch_private import backward_pass_id, has_saved_tensors_hooks
from .._core.ops import ops
from .inductor import InductorStep

#: Inductor takes up to minutes, so a graph must have been in use for this long.
LEAST_SECONDS = 600.0
#: The ranks ask each other about that once in so many calls.
ASK_EVERY = 256
#: The two take turns for so many calls, in so many rounds. A turn's first call is not timed.
TURN, ROUNDS = 5, 4
#: Inductor must take at most this share of the time, and may be tried up to this share of a GPU's memory.
MOST_TIME, MOST_MEMORY = 0.97, 0.5


def can_compete(step: Any) -> bool:
    """Inductor's code is first compared with the graph's, which would run a custom operator too often."""
    return set(re.findall(r"(\w+)::\w", step.text())) <= {"aten", "shardwright"}


class Contest:
    """It times whole steps, from one call of the graph to the next, so that lost overlap counts too."""

    def __init__(self, step: Any, rival: InductorStep) -> None:
        self.runners, self.mesh = (rival, step), step.mesh()
        self.calls, self.began, self.last = 0, time.monotonic(), 0.0
        #: For each timed call, the seconds until the next. None until the contest begins.
        self.periods: list[float] | None = None
        self.winner: Any = None

    def runner(self) -> Any:
        """For the next call. All ranks get the same."""
        if self.winner is not None:
            return self.winner
        on_gpu = torch.cuda.is_initialized()
        # A checkpoint's second run must go as its first did.
        if (
            backward_pass_id() >= 0
            or has_saved_tensors_hooks()
            or (on_gpu and torch.cuda.is_current_stream_capturing())
        ):
            return self.runners[1]
        if self.periods is None:
            self.calls += 1
            if self.calls % ASK_EVERY or not min(self._of_ranks(self._is_ready(on_gpu))):
                return self.runners[1]
            self.periods = []
        else:
            if on_gpu:
                torch.cuda.synchronize()
            self.periods.append(time.perf_counter() - self.last)
        if len(self.periods) == 2 * TURN * ROUNDS:
            self.winner = self._faster(self.periods)
            self.runners = self.winner, self.winner
        self.last = time.perf_counter()
        return self.runners[len(self.periods) // TURN % 2]

    def _is_ready(self, on_gpu: bool) -> bool:
        # A choice by the clock would round differently from run to run.
        if torch.are_deterministic_algorithms_enabled() or time.monotonic() - self.began < LEAST_SECONDS:
            return False
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory if on_gpu else 0
        return not on_gpu or bool(torch.cuda.max_memory_reserved() <= MOST_MEMORY * total)

    def _faster(self, periods: list[float]) -> Any:
        with_it, without = (
            statistics.median(s for k, s in enumerate(periods) if k % TURN and k // TURN % 2 == side)
            for side in range(2)
        )
        is_faster = statistics.median(self._of_ranks(with_it / without)) <= MOST_TIME
        return self.runners[0 if is_faster and not self.runners[0].has_failed else 1]

    def _of_ranks(self, number: float) -> list[float]:
        return [*map(float, ops.texts_of_all_ranks(repr(float(number)), self.mesh))]
