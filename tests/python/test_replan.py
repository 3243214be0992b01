"""sw.replan: a live job changes its plan, and trains on as one device does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from support import assert_same

BY_HEADS = {"0.*": "S0", "2.weight": "S1"}


def net(mesh):
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 5)).to(mesh.device_type)


def backward(one, model, mesh, inputs):
    x = torch.randn(7, 6, device=mesh.device_type)
    one(x).square().mean().backward()
    model(x[sw.local_slices(x.shape, mesh, inputs)] if inputs else x).square().mean().backward()


def assert_alike(one, model, optimizers):
    for want, got in zip(one.parameters(), model.parameters(), strict=True):
        assert_same(got, want)
        moments = [own.state[p]["exp_avg"] for own, p in zip(optimizers, (want, got), strict=True)]
        assert_same(moments[1], moments[0])
        assert sw.placements(moments[1]) == sw.placements(got)


@pytest.mark.mesh((2,), (2, 2))
def test_gradients_and_moments_follow_to_any_mesh(mesh):
    one, flat = net(mesh), sw.mesh(device=mesh.device_type, all=-1)
    first = (mesh, {"*": "F0"}, "S0") if mesh.ndim == 1 else (mesh, {"*.weight": "F0,S1"}, "S0,R")
    model = sw.parallelize(copy.deepcopy(one), *first)
    parameters = list(model.parameters())
    optimizers = [torch.optim.Adam(own.parameters(), 1e-2, eps=1e-4) for own in (one, model)]
    now = first
    for later in ((flat, BY_HEADS, None), (flat, {}, "S0"), first, (flat, {"*": "F0"}, "S0")):
        backward(one, model, now[0], now[2])
        now = later
        assert sw.replan(model, *now) is model
        if optimizers[0].state:
            assert_alike(one, model, optimizers)
        backward(one, model, now[0], now[2])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_alike(one, model, optimizers)
    assert all(p is q for p, q in zip(parameters, model.parameters(), strict=True))


@pytest.mark.parametrize("other_mesh", [False, True])
def test_only_what_changes_owner_moves(mesh, other_mesh):
    model = sw.parallelize(
        nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8, False)), mesh, {"*": "F0"}
    )
    target = sw.mesh(device=mesh.device_type, other=2) if other_mesh else mesh
    with sw.traffic() as log:
        sw.replan(model, target, BY_HEADS)
    assert sum(event.bytes for event in log if event.kind == "all_to_all") == 4 * 4 * 4
    assert log.bytes < 100
    assert [sw.placements(p) for p in model.parameters()] == ["S0", "S0", "S1"]


def test_the_graphs_of_both_plans_stay(mesh):
    one = net(mesh)
    model = sw.compile(sw.parallelize(copy.deepcopy(one), mesh), fullgraph=True)
    seen = []
    for plan, inputs in [({"*": "F0"}, "S0"), (BY_HEADS, None)] * 2:
        sw.replan(model, mesh, plan, inputs)
        one.zero_grad(), model.zero_grad()
        backward(one, model, mesh, inputs)
        for want, got in zip(one.parameters(), model.parameters(), strict=True):
            assert_same(got.grad, want.grad)
        assert sw.placements(model[2].weight.grad) == sw.placements(model[2].weight)
        seen.append(sw.graphs(model))
    assert len(seen[1]) == 2 and seen[1] == seen[2] == seen[3]


def test_a_refused_replan_changes_nothing(mesh):
    one = net(mesh)
    with pytest.raises(sw.InputError, match=r"sw\.parallelize"):
        sw.replan(one, mesh, {})
    model = sw.parallelize(copy.deepcopy(one), mesh, {"*": "F0"}, "S0")
    for arguments in (
        (mesh, {"0.weight": "S0", "2.bias": "S1"}),
        (mesh, {"*": f"S{dist.get_rank()}"}),
        (mesh, BY_HEADS, {"nothing": "S0"}),
        (sw.virtual_mesh(tp=2), BY_HEADS),
    ):
        with pytest.raises(sw.InputError):
            sw.replan(model, *arguments)
    assert {sw.placements(p) for p in model.parameters()} == {"F0"}
    backward(one, model, mesh, "S0")
    assert_same(model[0].weight.grad, one[0].weight.grad)


def test_two_optimizers_of_one_model_keep_their_own_states(mesh):
    one = net(mesh)
    model = sw.parallelize(copy.deepcopy(one), mesh, {"*": "F0"}, "S0")
    pairs = [None, None]
    for k in (0, 1) if dist.get_rank() else (1, 0):  # The order in which a search finds them.
        pairs[k] = [torch.optim.Adam(own.parameters(), 1e-2, eps=1e-4) for own in (one, model)]
    for pair in pairs:
        backward(one, model, mesh, "S0")
        for optimizer in pair:
            optimizer.step()
            optimizer.zero_grad()
    flat = sw.mesh(device=mesh.device_type, all=-1)
    with pytest.raises(sw.InputError, match="two Adam optimizers"):
        sw.replan(model, flat, BY_HEADS)
    for name, pair in zip("ab", pairs, strict=True):
        pair[1].param_groups[0]["name"] = name
    sw.replan(model, flat, BY_HEADS)
    for pair in pairs:
        assert_alike(one, model, pair)
