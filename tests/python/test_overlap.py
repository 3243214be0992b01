"""Gradient buckets, and fetching F parameters ahead."""

import copy
import gc
import time

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardwright as sw
from support import assert_same


def pair(mesh, plan=None):
    reference = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(12, 12), nn.Tanh())))
    reference.to(mesh.device_type, torch.float64)
    return reference, sw.parallelize(copy.deepcopy(reference), mesh, plan)


def train(mesh, reference, model, schedule, set_to_none=True):
    """Takes one step per entry, of that many passes. Yields the traffic of the passes and of the update."""
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (reference, model)]
    for passes in schedule:
        with sw.traffic() as during:
            for _ in range(passes):
                x = torch.randn(7, 12, dtype=torch.float64).to(mesh.device_type)
                for m, batch in ((reference, x), (model, sw.shard(x, mesh, ",".join(["S0"] * mesh.ndim)))):
                    m(batch).square().sum().backward()
        with sw.traffic() as after:
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        yield [event for event in during if event.bytes > 16], list(after)
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(got, want)


@pytest.mark.mesh((2,), (2, 2))
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_one_sum_a_step_which_starts_in_backward_once_the_rhythm_is_known(mesh, passes, set_to_none):
    logs = train(mesh, *pair(mesh), [passes] * 4, set_to_none)
    counts = [(len(during) / mesh.ndim, len(after) / mesh.ndim) for during, after in logs]
    assert counts == [(0, 1), (0, 1), (1, 0), (1, 0)]


@pytest.mark.mesh((3,))
def test_a_broken_rhythm_costs_at_most_one_more_sum(mesh):
    logs = train(mesh, *pair(mesh), [1, 1, 1, 3, 2, 2, 2, 1, 2])
    assert [len(during + after) for during, after in logs] == [1, 1, 1, 2, 1, 1, 1, 1, 1]


@pytest.mark.mesh((2,), (2, 2))
@pytest.mark.cpu_only
def test_a_large_gradient_is_summed_where_it_lies_unless_somebody_holds_it(mesh):
    reference = nn.Sequential(nn.Linear(12, 16384), nn.Tanh(), nn.Linear(16384, 12)).double()
    model = sw.parallelize(copy.deepcopy(reference), mesh)
    x = torch.randn(8, 12, dtype=torch.float64)
    for m, batch in ((reference, x), (model, sw.shard(x, mesh, ",".join(["S0"] * mesh.ndim)))):
        m(batch).square().sum().backward()
    free, held = model[0].weight.grad, model[2].weight.grad
    address, piece = sw.local(free).data_ptr(), sw.local(held)
    addend = piece.clone()
    assert_same(free, reference[0].weight.grad)
    assert_same(held, reference[2].weight.grad)
    assert sw.local(free).data_ptr() == address and torch.equal(piece, addend)
    for m in (reference, model):
        m.zero_grad()
    logs = train(mesh, reference, model, [1] * 4)
    assert [len(during) / mesh.ndim for during, _ in logs][-1] == 3


def test_autograd_grad_leaves_the_gradients_pending(mesh):
    _, model = pair(mesh)
    x = sw.shard(torch.randn(4, 12, dtype=torch.float64).to(mesh.device_type), mesh, "S0")
    model(x).sum().backward()
    for _ in range(4):
        torch.autograd.grad(model(x).sum(), list(model.parameters()))
    assert {sw.placements(p.grad) for p in model.parameters()} == {"P"}


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("placements", ["F0", "F1", "F0/2", "F0[5@1+7@0]"])
def test_stored_parameters_are_fetched_ahead_at_no_extra_traffic(mesh, placements):
    logs = [during for during, _ in train(mesh, *pair(mesh, {"*.weight": placements}), [1] * 5)]
    gathers = [[event for event in log if event.kind == "all_gather"] for log in logs]
    if mesh.device_type == "cuda":  # The last block stays for backward, and the first is not needed there.
        assert [event.module for event in gathers[-1]] == ["0", "0", "2", "4", "6", "4"]
        return
    assert {len(events) for events in gathers} == {4 + 3}
    assert [event.module for event in gathers[0][:4]] == ["0", "2", "4", "6"]
    if "[" not in placements:
        assert [event.module for event in gathers[-1][:4]] == ["0", "0", "2", "4"]


def test_a_batch_of_the_weights_shape_stays_split(mesh):
    model, x = pair(mesh, {"*": "F0"})[1], torch.ones(12, 12, dtype=torch.float64).to(mesh.device_type)
    assert sw.placements(model[0](sw.shard(x, mesh, "S0"))) == "S0"
    assert sw.placements(model[0](x)) == "R"


def watch(tensors):
    return [StorageWeakRef(sw.local(tensor.data).untyped_storage()) for tensor in tensors]


def assert_freed(pieces):
    gc.collect()
    deadline = time.monotonic() + 10  # the backend's worker lets go in its own time
    while not all(piece.expired() for piece in pieces) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [piece.expired() for piece in pieces] == [True] * len(pieces)


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("trained", [False, True])
def test_a_deleted_model_is_freed_whatever_it_fetched_ahead(mesh, trained):
    model = pair(mesh, {"*.weight": "F0"})[1].requires_grad_(trained)
    for _ in range(4):  # without backward, the last layer learns to fetch the first
        output = model(torch.ones(3, 12, dtype=torch.float64).to(mesh.device_type))
        if trained:
            output.sum().backward()
    pieces = watch(layer.weight for layer in model[::2])
    del model, output
    assert_freed(pieces)


@pytest.mark.mesh((2,))
def test_a_gradient_that_is_dropped_before_its_sum_is_freed(mesh):
    model = pair(mesh)[1]
    model(sw.shard(torch.ones(4, 12, dtype=torch.float64).to(mesh.device_type), mesh, "S0")).sum().backward()
    pieces = watch(parameter.grad for parameter in model.parameters())
    model.zero_grad()
    assert_freed(pieces)


def test_a_kept_copy_is_gathered_once_a_step(mesh):
    reference, model = pair(mesh, {"*": "F0"})
    for parameter in model.parameters():
        torch.ops.shardwright.keep_gathered(parameter)
    for during, _ in train(mesh, reference, model, [2] * 4):
        assert sum(event.kind == "all_gather" for event in during) == (8 if mesh.device_type == "cpu" else 4)
    with pytest.raises(RuntimeError, match="no F parameter"):
        torch.ops.shardwright.keep_gathered(reference[0].weight)


def test_a_write_discards_what_was_fetched(mesh):
    reference, model = pair(mesh, {"*": "F0"})
    x = torch.randn(3, 12, dtype=torch.float64).to(mesh.device_type)
    for k in range(6):
        with torch.inference_mode(k % 2 == 1):
            assert_same(model(x), reference(x))
        sw.local(model[0].weight.data).mul_(2)
        reference[0].weight.data.mul_(2)
        for m in (model, reference):
            m[0].bias.data.add_(1)


def test_gradients_share_a_bucket_after_the_model_is_cast(mesh):
    model = sw.parallelize(torch.nn.Linear(4, 4), mesh, inputs="S0").double()
    model(torch.randn(2, 4, dtype=torch.float64)).sum().backward()
    with sw.traffic() as log:
        torch.optim.SGD(model.parameters()).step()
    assert len(log) == 1
