"""The passes that merge products and cut them into chunks, in running models."""

import pytest
import torch
from compiled import forward_part, pair, same_step
from torch import nn

import shardwright as sw
from support import assert_same


class Projections(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(6, width, bias) for width in (8, 4, 4))

    def forward(self, x):
        return torch.cat([self.q(x).tanh(), self.k(x).relu_() * self.v(x).flatten().view(2, 3, 4)], -1)


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("bias", [False, True])
def test_merged_projections_train_as_separate_ones(mesh, bias):
    reference, compiled = pair(Projections(bias), mesh, {"*": "S0"}, fullgraph=True, merge_products=True)
    optimizers = [torch.optim.AdamW(model.parameters(), 0.1) for model in (reference, compiled)]
    for step in range(3):
        same_step(reference, compiled, torch.randn(2, 3, 6, device=mesh.device_type))
        for optimizer in optimizers:
            optimizer.step()
        if step == 0:
            memories = {sw.local(f.weight).untyped_storage().data_ptr() for f in compiled.children()}
            assert len(memories) == 1 or sw.local(compiled.k.weight).numel() == 0
            # A piece that moves elsewhere is then copied at each call.
            compiled.k.weight.data = compiled.k.weight.data.clone()
    if sw.local(compiled.k.weight).numel() > 0:
        assert forward_part(compiled).count("fused_linear") == 1 and "mm(" not in forward_part(compiled)


class Sharers(Projections):
    """Other terms join the sum of the input's gradients, or take a projection's share out of it."""

    def __init__(self, form):
        super().__init__(bias=False)
        self.form, self.gain, self.other = form, nn.Parameter(torch.rand(6)), nn.Linear(6, 4)
        self.k.requires_grad_(form != "frozen")

    def forward(self, x):
        x = x.flatten(0, 1) * self.gain
        q = self.q(x)
        between = self.other(x).sum() if self.form == "joined" else 1
        k, v = self.k(x), self.v(x.detach() if self.form == "detached" else x)
        again = self.q(x.exp()).sum() if self.form == "reused" else 0
        return q.tanh().sum() * between + (k * v).sum() + again


@pytest.mark.parametrize(
    ("form", "products"), [("plain", 2), ("joined", 4), ("frozen", 3), ("detached", None), ("reused", None)]
)
def test_projections_merge_in_backward_too(mesh, form, products):
    reference, compiled = pair(
        Sharers(form), mesh, {"*.*": "S0", "gain": "R"}, fullgraph=True, merge_products=True
    )
    same_step(reference, compiled, torch.randn(2, 3, 6, device=mesh.device_type))
    assert products in (None, sw.graphs(compiled)[0].count("aten::mm("))


def test_stacking_copies_only_what_lies_apart():
    whole = torch.arange(24.0).view(6, 4)
    for parts, shares in [
        (whole[1:].split(2), True),
        ([whole[:2], whole[3:]], False),
        ([whole[2:], whole[:2]], False),
        (whole[:, :2].split(3), False),
    ]:
        result = torch.ops.shardwright.stacked(list(parts))
        assert torch.equal(result, torch.cat(parts)) and (result.data_ptr() == parts[0].data_ptr()) == shares


class Wide(nn.Module):
    """Megatron's MLP, with activations large enough to be cut."""

    def __init__(self, placements):
        super().__init__()
        self.up, self.down, self.placements = nn.Linear(255, 6), nn.Linear(6, 255), placements

    def forward(self, x):
        y = self.down(self.up(x).tanh())
        return sw.reshard(y, self.placements) if self.placements else y


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize(("placements", "length"), [("R", 1002), ("S1", 1002), ("S1", 1001)])
def test_chunked_products_give_the_same_results_and_traffic(mesh, placements, length):
    plan, x = {"up.*": "S0", "down.weight": "S1"}, torch.randn(4, length, 255, device=mesh.device_type)
    logs = []
    for chunks in (False, True):
        reference, compiled = pair(Wide(placements), mesh, plan, fullgraph=True, chunk_products=chunks)
        reference.placements = None
        same_step(reference, compiled, x, placements=placements, mesh=mesh)
        with torch.no_grad():
            assert_same(compiled(sharded := sw.shard(x, mesh, placements)), reference(x))
            with sw.traffic() as log:
                compiled(sharded)
        logs.append(log)
    # Uneven pieces are gathered in one go.
    more = 4 if placements == "S1" and length % mesh.size() == 0 else 2
    assert len(logs[1]) == len(logs[0]) + more and logs[1].bytes == pytest.approx(logs[0].bytes, rel=1e-5)
    assert "= start shardwright::" in forward_part(compiled)
