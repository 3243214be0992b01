"""Compiling neither adds to what a model does on the side, nor drops any of it."""

import copy
import logging

import numpy as np
import pytest
import torch
from compiled import MLP, pair, same_step
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from support import assert_same

runs = []


@torch.library.custom_op("side_effects::counted", mutates_args=())
def counted(x: torch.Tensor, label: str) -> torch.Tensor:
    runs.append(label)
    return (2 * x).t().contiguous().t()


# Its strides are not the kernel's.
counted.register_fake(lambda x, label: x.new_empty(x.shape))
counted.register_autograd(lambda ctx, gradient: (counted(gradient, "backward"), None))


def doubled(x):
    return counted(x, "forward").reshape(-1).cumsum(0).reshape(x.shape)


@pytest.mark.filterwarnings("ignore:.*rule")
def test_a_custom_operator_runs_as_often_as_in_eager_code(mesh):
    reference, compiled = pair(MLP(doubled), mesh, {"up.weight": "S0"}, fullgraph=True)
    for rows in (4, 4, 3):
        runs.clear()
        same_step(reference, compiled, torch.randn(rows, 6, device=mesh.device_type))
        assert runs == ["forward", "backward"] * 2


@torch.library.custom_op("side_effects::counts", mutates_args=())
def counts(x: torch.Tensor) -> torch.Tensor:
    return x.abs() + 1


counts.register_fake(torch.empty_like)


def test_an_error_from_made_up_values_is_not_the_users():
    x = torch.arange(4)
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert_same(sw.compile(lambda x: x // counts(x))(x), x // (x + 1))


logger = logging.getLogger(__name__)


class Talking(MLP):
    def inner(self, x):
        logger.warning("inside", stacklevel=1)
        return self.up(x)

    def forward(self, x):
        logger.info("%d rows with the sum %.0f", len(x), x.sum())
        return self.down(checkpoint(self.inner, x, use_reentrant=False))


def test_a_loggers_notices_come_at_every_call(caplog):
    compiled = sw.compile(Talking(), fullgraph=True)
    with caplog.at_level(logging.INFO, __name__):
        for value in (1.0, 2.0):
            compiled(torch.full((2, 6), value))
    assert caplog.messages == ["2 rows with the sum 12", "inside", "2 rows with the sum 24", "inside"]


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_propagation_may_come_after_gradients_and_the_optimizers_state(mesh, options):
    reference = MLP().to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(reference), mesh, {"up.weight": "S0"})
    compiled, x = sw.compile(model, fullgraph=True), torch.randn(4, 6, device=mesh.device_type)
    for first, later in ((reference, reference), (model, compiled)):
        optimizer = torch.optim.AdamW(first.parameters(), 0.1, **options)
        # The gradients are never cleared, so those from before the first compiled call count too.
        for own in (first, later, later):
            own(x).sin().sum().backward()
            optimizer.step()
    assert sw.placements(model.down.weight) == "S1"
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(got, want)
        assert sw.placements(optimizer.state[got]["exp_avg"]) == sw.placements(got)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_numpy_draws_what_it_draws_in_eager_code(mesh):
    def noisy(x):
        return x * torch.from_numpy(np.random.rand(4)).to(x.device) + torch.rand_like(x)

    x, results = torch.ones(4, dtype=torch.float64, device=mesh.device_type), []
    for function, operand in ((noisy, x), (sw.compile(noisy), sw.shard(x, mesh, "S0"))):
        np.random.seed(0)
        torch.manual_seed(0)
        results.append([sw.full(function(operand)) for _ in range(2)])
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_lengths_are_read_as_a_list_between_graphs(mesh):
    def parts(x):
        lengths = x.gt(0).sum(1)
        return torch.stack([x.flatten()[:length].sum() for length in lengths[lengths > 0].tolist()])

    x = torch.randn(4, 6, device=mesh.device_type)
    torch.testing.assert_close(sw.full(sw.compile(parts)(sw.shard(x, mesh, "S0"))), parts(x))


def test_a_second_backward_after_an_inputs_view_was_transposed_in_place(mesh):
    def product(x, weight):
        return x[:].t_() @ weight

    def gradient(function, x):
        weight = torch.arange(4.0, device=mesh.device_type, requires_grad=True)
        loss = function(x, weight).square().sum()
        (loss + torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum()).backward()
        return weight.grad

    x = torch.randn(4, 6, device=mesh.device_type)
    assert_same(gradient(sw.compile(product, True), sw.shard(x, mesh, "S1")), gradient(product, x))
