"""Writes that PyTorch's version counter would miss, and the copies and graphs that must learn of them."""

import ctypes

import pytest
import torch
from torch import nn

import shardwright as sw
from support import assert_same, randn


def on(mesh, *shape):
    return randn(*shape).to(mesh.device_type)


def through_data(piece):
    piece().data.neg_()


def in_inference_mode(piece):
    with torch.inference_mode():
        piece().neg_()


def through_numpy(piece):
    piece().detach().numpy()[:] *= -1


def through_a_pointer(piece):
    negated = -piece().detach()
    ctypes.memmove(piece().data_ptr(), negated.data_ptr(), negated.nbytes)


def writes_for(mesh):
    return [through_data, in_inference_mode] + [through_numpy, through_a_pointer] * (
        mesh.device_type == "cpu"
    )


@pytest.mark.parametrize("alias", ["taken later", "taken earlier", "given"])
def test_gathers_and_views_follow_a_write_to_the_piece(mesh, alias):
    whole, weight = on(mesh, 4, 8), on(mesh, 8, 64)
    for write in writes_for(mesh):
        given = whole[sw.local_slices(whole.shape, mesh, "S0")].clone()
        x = sw.from_local(given, mesh, "S0") if alias == "given" else sw.shard(whole, mesh, "S0")
        kept = {"given": given, "taken earlier": alias == "taken earlier" and sw.local(x)}.get(alias)
        row, w = x[3], sw.shard(weight, mesh, "S1")
        for sign in (-1, 1):
            x @ w
            write(lambda kept=kept, x=x: sw.local(x) if kept is None else kept)
            assert_same(x @ w, sign * whole @ weight, write.__name__)
            assert_same(row, sign * whole[3], write.__name__)


@pytest.mark.parametrize("keeps_alias", [False, True])
def test_a_gathered_parameter_follows_a_write_to_its_piece(mesh, keeps_alias):
    model = nn.Linear(8, 6, bias=False).to(mesh.device_type, torch.float64)
    x, weight = on(mesh, 4, 8), model.weight.detach().clone()
    sw.parallelize(model, mesh, {"weight": "F0"})
    torch.ops.shardwright.keep_gathered(model.weight, True)
    with torch.no_grad():
        kept = sw.local(model.weight) if keeps_alias else None
        for write in writes_for(mesh):
            model(x)
            write(lambda: sw.local(model.weight) if kept is None else kept)
            assert_same(model(x), x @ weight.neg_().t(), write.__name__)


def test_one_rank_alone_may_read_its_piece(mesh):
    x, w = sw.shard(on(mesh, 4, 8), mesh, "S0"), sw.shard(on(mesh, 8, 64), mesh, "S1")
    row, _ = x[3], x @ w
    if mesh.get_rank() == 0:
        sw.local(x).tolist()
    with sw.traffic() as log:
        x @ w, row.sum().item()
    assert len(log) == 0


@pytest.mark.parametrize("placements", ["R", "S0"])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_backward_refuses_a_weight_that_an_optimizer_has_changed(mesh, placements, kind):
    model = sw.parallelize(nn.Linear(4, 4).to(mesh.device_type), mesh, {"*": placements})
    optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
    loss = model(on(mesh, 2, 4).float().requires_grad_()).square().sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["_foreach_add_", "_foreach_copy_", "_foreach_pow_"])
def test_a_foreach_operator_counts_as_a_write_to_each_of_its_targets(mesh, name):
    targets = [sw.shard(on(mesh, 4), mesh, "S0"), on(mesh, 4)]
    sources = [sw.shard(on(mesh, 4), mesh, "S0"), sw.shard(on(mesh, 4), mesh, "R")]
    getattr(torch, name)(targets, sources)
    assert [tensor._version > 0 for tensor in targets + sources] == [True, True, False, False]


def test_backward_refuses_the_changed_input_of_a_real_transform(mesh):
    x = sw.shard(on(mesh, 4, 6), mesh, "S1").requires_grad_().clone()
    spectrum = torch.fft.rfft(x, dim=0)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spectrum.abs().sum().backward()
