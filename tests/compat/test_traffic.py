"""Watching a step does not change it."""

import pytest
import torch
from compiled import MLP, MLP_PLAN, pair

import shardwright as sw

PLAN = {f"*.{glob}": placements for glob, placements in MLP_PLAN.items()}


@pytest.mark.parametrize("watched_first", [False, True])
def test_watching_neither_compiles_again_nor_sends_more(mesh, watched_first):
    model = pair(torch.nn.Sequential(MLP(), torch.nn.Tanh()), mesh, PLAN, fullgraph=True)[1]
    x = torch.ones(4, 6, device=mesh.device_type)

    def step():
        model(x).square().sum().backward()

    def watched():
        with sw.traffic() as log:
            step()
        return list(log)

    (watched if watched_first else step)()
    graphs, logs = sw.graphs(model), []
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            step()
            logs.append(watched())
    assert sw.graphs(model) == graphs
    assert logs[0] == logs[1] == logs[2]
    assert ("all_reduce", "tp", 96, "shardwright::compile", "Sequential") in logs[0]


def test_modules_are_named_before_and_after_a_compiled_one(mesh):
    model = torch.nn.Sequential(*(torch.nn.Sequential(MLP(), torch.nn.Tanh()) for _ in range(3)))
    sw.parallelize(model, mesh, PLAN)
    model[1] = sw.compile(model[1])
    x = torch.ones(4, 6, device=mesh.device_type)
    model(x)
    with sw.traffic() as log:
        model(x)
    assert [event.module for event in log if event.module != "Sequential"] == ["0.1", "1", "2.1"]


def test_a_compiled_call_within_another_does_not_bring_the_hooks_back():
    inner, hooked = sw.compile(torch.nn.Tanh()), []

    @torch.compiler.disable
    def between_graphs(x):
        y = inner(x)
        hooked.append(bool(torch.nn.modules.module._global_forward_hooks))
        return y

    with sw.traffic(), pytest.warns(UserWarning, match="runs eagerly"):
        sw.compile(lambda x: between_graphs(x + 1) * 2)(torch.ones(2))
        assert torch.nn.modules.module._global_forward_hooks
    assert hooked == [False]


def test_the_last_block_to_end_takes_the_hooks_away():
    first, second = sw.traffic(), sw.traffic()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert torch.nn.modules.module._has_any_global_hook()
    second.__exit__(None, None, None)
    assert not torch.nn.modules.module._global_forward_hooks
