"""Timing contenders side by side, and reporting ratios. Each script here runs under torchrun."""

import itertools
import json
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw

Step = Callable[[], object]


def start(device: str | None = None) -> DeviceMesh:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Without this, gloo's threads interrupt each other when there are no spare cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return sw.mesh(device=device, ranks=-1)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def race(steps: Mapping[str, Step], repeats: int = 1, turns: int = 15, warm: int = 1) -> dict[str, float]:
    """Seconds per call. Contenders take turns, and each gets the lower quartile of its own."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step) in itertools.product(range(warm + turns), steps.items()):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            step()
        synchronize()
        times[name].append((time.perf_counter() - began) / repeats)
    return {name: statistics.quantiles(seconds[warm:], n=4)[0] for name, seconds in times.items()}


def on_first_rank(step: Step) -> Step:
    """For the single-device peer, which runs while the other ranks wait."""
    return step if dist.get_rank() == 0 else lambda: None


def check_agreement(steps: Mapping[str, Step]) -> None:
    """Each contender's next result must be the first one's."""
    results = {name: result for name, step in steps.items() if (result := step()) is not None}
    for name, result in results.items():
        expected = next(iter(results.values()))
        torch.testing.assert_close(result, expected, rtol=2e-3, atol=2e-4, msg=f"{name} differs: ".__add__)


def peak_bytes(step: Step, resident: Iterable[Tensor]) -> int:
    """The most tensor memory on any rank during a step: what it allocates, plus the given plain tensors."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    peak = torch.tensor(max(itertools.accumulate(changes, initial=0)) + sum(t.nbytes for t in resident))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def report(workload: str, figures: Mapping[str, float], peer: str, unit: str = "s") -> None:
    if dist.get_rank() == 0:
        print(json.dumps({"workload": workload, "peer": peer, "unit": unit, "figures": figures}), flush=True)
