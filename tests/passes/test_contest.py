"""Inductor takes over a graph where it measures faster."""

import contextlib
import types
from unittest.mock import patch

import pytest
import torch
from compiled import MLP, MLP_PLAN, pair, same_step

from shardwright._compile import contest, inductor

pytestmark = pytest.mark.cpu_only


@contextlib.contextmanager
def clock_with(share):
    """A step takes half a second, and less or more with Inductor. Yields Inductor's runs."""
    now, runs = [0.0], []

    def compile_part(module, inputs, options):
        def run(*tensors):
            runs.append(None)
            now[0] += (share - 1) / 4
            return module(*tensors)

        return run

    def read():
        now[0] += 0.5
        return now[0]

    with (
        patch.object(contest, "time", types.SimpleNamespace(perf_counter=read, monotonic=read)),
        patch.multiple(contest, ASK_EVERY=2, LEAST_SECONDS=1, TURN=2, ROUNDS=2),
        patch.object(inductor, "inductor_compile", compile_part),
    ):
        yield runs


@pytest.mark.parametrize(
    ("share", "options", "wins"), [(0.7, {}, True), (1.2, {}, False), (0.7, {"inductor": False}, False)]
)
def test_the_faster_one_stays(mesh, share, options, wins):
    with clock_with(share) as runs:
        models = pair(MLP(), mesh, MLP_PLAN, **options)
        for _ in range(14):
            same_step(*models, torch.randn(4, 6))
        assert bool(runs) == (not options)
        runs.clear()
        same_step(*models, torch.randn(4, 6))
    assert len(runs) == 2 * wins
