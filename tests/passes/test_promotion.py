"""Fused linear promotion and epilogues in running models."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from compiled import MLP, MLP_PLAN, forward_part, pair, same_step
from torch import nn

import shardwright as sw
from support import assert_same


class Block(MLP):
    """Finishes the row-parallel product's sum before it adds the bias, as Megatron does."""

    def __init__(self, placements):
        super().__init__()
        self.placements = placements

    def forward(self, x):
        product = self.up(x).relu() @ self.down.weight.t()
        if self.placements:
            product = sw.reshard(product, self.placements)
        return (product + self.down.bias).tanh()


def bias_adds(compiled):
    text = forward_part(compiled)
    vectors = re.findall(r"(%\d+): \w+\[6\]", text)
    return [
        line
        for line in text.splitlines()
        if "aten::add." in line and set(re.findall(r"%\d+", line)) & {*vectors}
    ]


@pytest.mark.mesh((2,), (2, 2))
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("sequence", [False, True])
def test_promotion_leaves_no_bias_add_and_changes_no_result(mesh, sequence, level):
    data = ["S0"] * (mesh.ndim - 1)
    activations = ",".join([*data, "S1" if sequence else "R"])
    dtype = torch.bfloat16 if level == "O2" else torch.float32
    plan = {glob: "R," * len(data) + placement for glob, placement in MLP_PLAN.items()}
    block = Block(activations).to(mesh.device_type, dtype)
    x = torch.randn(4, 6, 6, dtype=dtype, device=mesh.device_type)
    outcomes = []
    for promote in (False, True):
        model = sw.parallelize(copy.deepcopy(block), mesh, plan)
        compiled = sw.compile(model, fullgraph=True, promote_linear=promote)
        leaf = sw.shard(x, mesh, activations).requires_grad_()
        with torch.autocast(mesh.device_type, torch.bfloat16, enabled=level == "O1"):
            y = compiled(leaf)
        loss = y.float().square().mean()
        loss.backward()
        outcomes.append([y, loss, leaf.grad, *(p.grad for p in model.parameters())])
        assert len(bias_adds(compiled)) == (0 if promote else 1)
        assert sw.placements(model.down.bias) == ",".join("R" * mesh.ndim)
    collective = "reduce_scatter" if sequence else "all_reduce"
    assert re.search(f"fused_linear.*shardwright::{collective}", forward_part(compiled), re.DOTALL)
    for want, got in zip(*outcomes, strict=True):
        want = sw.full(want.detach())
        # In half precision the bias is rounded into the product, rather than into the sum.
        limit = (1e-6 if level == "O0" else 2e-2) * want.abs().max().item()
        torch.testing.assert_close(sw.full(got.detach()), want, rtol=0, atol=limit)


@pytest.mark.parametrize("placements", [None, "R", "S1"])
def test_promotion_in_inference_and_where_the_sum_is_left_to_the_rules(mesh, placements):
    reference, compiled = pair(Block(placements), mesh, MLP_PLAN, fullgraph=True)
    reference.placements = None
    with torch.no_grad():
        same_step(reference, compiled, torch.randn(2, 3, 6, device=mesh.device_type))
    assert not bias_adds(compiled) and "fused_linear" in forward_part(compiled)


def test_promotion_sees_through_an_expanded_bias_and_a_transpose(mesh):
    def layer(x, weight, bias):
        y = sw.reshard(x @ weight, "R").transpose(0, 1)
        return y + bias.expand_as(y)

    x, weight, bias = (torch.randn(shape, device=mesh.device_type) for shape in [(2, 3, 4), (4, 6), (6,)])
    compiled = sw.compile(layer, fullgraph=True)
    got = compiled(sw.shard(x, mesh, "S2"), sw.shard(weight, mesh, "S0"), bias)
    assert_same(got, (x @ weight).transpose(0, 1) + bias)
    assert "aten::add" not in forward_part(compiled)


@pytest.mark.parametrize("placements", [None, "R", "S0", "S1"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [6, 4, 1])
def test_promotion_where_the_weight_is_the_left_operand(mesh, placements, transposed, rows):
    class Left(nn.Linear):
        def forward(self, x):
            y = self.weight @ x.t()
            y = sw.reshard(y, self.placements) if self.placements else y
            return (y.t() + self.bias if transposed else y + self.bias[:, None]).tanh()

    Left.placements = placements
    reference, compiled = pair(Left(4, 6), mesh, {"weight": "S1"}, fullgraph=True)
    reference.placements = None
    same_step(reference, compiled, torch.randn(rows, 4, device=mesh.device_type))
    # Under S0 each rank adds only a part of the bias, and under S1 one has no column.
    if placements != "S0" and (placements, rows) != ("S1", 1):
        assert "aten::add." not in forward_part(compiled)


SPELLINGS = {
    "einsum": lambda x, weight: torch.einsum("bsk,nk->bsn", x, weight),
    "einsum over heads": lambda x, weight: torch.einsum(
        "bshd,nhd->sbn", x.unflatten(-1, (3, 2)), weight.unflatten(-1, (3, 2))
    ),
    "frozen weight": lambda x, weight: x.transpose(0, 1) @ weight.detach().t(),
    "not promoted": lambda x, weight: torch.einsum("bsk,nk->bns", x, weight),
}


class Spelled(nn.Linear):
    def __init__(self, spelling, placements):
        super().__init__(6, 6)
        self.product, self.placements = SPELLINGS[spelling], placements

    def forward(self, x):
        product = self.product(x, self.weight)
        return (sw.reshard(product, self.placements) if self.placements else product) + self.bias


@pytest.mark.parametrize("placements", [None, "R", "S0"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_promotion_of_batched_products(mesh, spelling, placements):
    reference, compiled = pair(Spelled(spelling, placements), mesh, {"weight": "S1"}, fullgraph=True)
    reference.placements = None
    same_step(reference, compiled, torch.randn(6, 6, 6, device=mesh.device_type))
    assert ("fused_linear" in forward_part(compiled)) == (spelling != "not promoted")


def test_a_mask_is_not_rounded_into_a_narrower_product(mesh):
    x, weight = torch.randn(2, 6, 6, device=mesh.device_type).half()
    mask = torch.full((6,), -1e9, device=mesh.device_type)
    compiled = sw.compile(lambda x, weight, mask: (x @ weight).float() + mask, fullgraph=True)
    assert_same(compiled(sw.shard(x, mesh, "S1"), sw.shard(weight, mesh, "S0"), mask), x @ weight + mask)


def test_a_ranks_own_addend_stays_after_a_sum_placed_by_hand(mesh):
    name = sw.mesh_name(mesh)

    def layer(x, weight, own):
        return torch.ops.shardwright.all_reduce(x @ weight, name, "tp") + own

    operands = *torch.randn(2, 6, 6), torch.full((6,), float(mesh.get_rank()))
    operands = [operand.to(mesh.device_type) for operand in operands]
    assert_same(sw.compile(layer, fullgraph=True)(*operands), layer(*operands))


@pytest.mark.mesh((4,))
def test_a_pass_is_undone_if_a_rank_with_an_empty_shard_cannot_follow(mesh):
    block = Block("R")
    block.up, block.down = nn.Linear(6, 3), nn.Linear(3, 6)
    reference, compiled = pair(block, mesh, MLP_PLAN, fullgraph=True)
    reference.placements = None
    same_step(reference, compiled, torch.randn(2, 3, 6, device=mesh.device_type))
    assert len(bias_adds(compiled)) == 1


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_epilogues_are_fused_in_both_directions(mesh, activation):
    function = torch.relu if activation == "relu" else functools.partial(F.gelu, approximate="tanh")
    reference, compiled = pair(MLP(function), mesh, MLP_PLAN, fullgraph=True, fuse_epilogue=True)
    same_step(reference, compiled, torch.randn(2, 3, 6, device=mesh.device_type))
    text = sw.graphs(compiled)[0]
    assert all(
        f"fused_linear_{part}(" in text for part in ("forward", "input_gradient", "weight_gradient")
    ), text
    assert not re.search(r"aten::(relu|gelu|threshold|sum)", text), text


def test_fused_linear_on_sharded_tensors_finishes_the_sum_first(mesh):
    x, weight, bias = (torch.randn(shape, device=mesh.device_type) for shape in [(4, 6), (5, 6), (5,)])
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            got = torch.ops.shardwright.fused_linear(
                sw.shard(x, mesh, "S1"), sw.shard(weight, mesh, "S1"), bias, "relu"
            )
        assert_same(got, F.linear(x, weight, bias).relu())
