"""The words of a tp_plan give each rank whole heads where they can."""

import copy

import pytest
import torch
from tiny import transformer

import shardwright as sw
from support import assert_same


def attention_of(model):
    layer = model.model.layers[0].self_attn
    return [str(sw.placements(getattr(layer, f"{name}_proj").weight)) for name in "qkvo"]


@pytest.mark.mesh((2,), (2, 2))
def test_three_key_heads_are_not_cut_in_two(mesh):
    one = transformer("Qwen2ForCausalLM").to(mesh.device_type)
    stored = "F0," * (mesh.ndim - 1)
    plan = {glob: stored + style for glob, style in one.tp_plan.items() if "self_attn" in glob}
    model = sw.parallelize(copy.deepcopy(one), mesh, plan)
    cuts = ["S0[16@0+8@1]", "S0[8@0+4@1]", "S0[8@0+4@1]", "S1[16@0+8@1]"]
    assert attention_of(model) == [stored + words for words in cuts]

    ids = torch.randint(3, 67, (2, 5), device=mesh.device_type)
    with sw.traffic() as log:
        loss = model(ids, labels=ids).loss
    assert stored or [event.kind for event in log] == ["all_reduce"] * 2
    loss.backward()
    one(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("key_heads", "more", "first"),
    [
        (2, {}, "S0"),
        (1, {}, "S0"),
        (3, {"*.q_proj": "colwise_gather_output"}, "S0"),
        (3, {"*.q_proj": "R"}, "R"),
    ],
)
def test_other_plans_keep_their_placements(mesh, key_heads, more, first):
    one = transformer(num_key_value_heads=key_heads)
    placed = attention_of(sw.parallelize(one, mesh, more | one.tp_plan))
    assert placed[0] == first
    assert first == "R" or placed[1:] == ["S0", "S0", "S1"]


def test_the_planner_keeps_a_pinned_style(mesh):
    one, ids = transformer(), torch.zeros(2, 5, dtype=torch.int64)
    plan = sw.plan(one, mesh, kwargs={"input_ids": ids, "labels": ids}, pinned=one.tp_plan)
    assert plan["model.layers.1.self_attn.k_proj.weight"] == "S0[8@0+4@1]"


def test_an_axis_of_one_rank_leaves_attention_to_its_kernel(mesh):
    one = transformer().to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(one), sw.mesh(dp=2, tp=1, device=mesh.device_type), one.tp_plan)
    ids = torch.randint(3, 67, (1, 5), device=mesh.device_type)
    compiled = sw.compile(model, fullgraph=True)
    assert_same(compiled(ids, labels=ids).loss, one(ids, labels=ids).loss)
    # The ring would merge its steps' results by their logarithms.
    assert "aten::logical_and" not in sw.graphs(compiled)[0]
