"""The search, which needs no ranks: virtual meshes and rank counts stand in for them."""

import copy
import itertools
import json
import random
import re

import pytest
import torch
from plans import ConvNet, Transformer, tensor_parallel, tokens
from torch import nn

import shardwright as sw
from shardwright._plan.capture import capture_step


class Perceptron(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.names = [f"layer{k}" for k in range(len(sizes) - 1)]
        for name, ends in zip(self.names, itertools.pairwise(sizes), strict=True):
            self.register_parameter(name, nn.Parameter(torch.empty(ends, device="meta")))

    def forward(self, x):
        for name in self.names:
            x = (x @ getattr(self, name)).relu()
        return x.square().mean()


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("seed", range(12))
def test_the_search_equals_brute_force(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([8, 256, 2048, 8192]) for _ in range(4)]
    model, ranks = Perceptron(sizes), chance.choice([2, 4])
    capture = capture_step(model, ((meta(chance.choice([4, 512, 16384]), sizes[0]),), {}), "cpu")
    share = chance.choice([1, 0.75, 0.55])
    limit = share * sum(parameter.nbytes for parameter in model.parameters())

    def seconds(inputs=None, pinned=(None, None, None), **more):
        mesh = {"ranks": ranks, "axes": ["x"], "sizes": [ranks], "pipeline_axis": None, "preset": "A100"}
        choices = {"pinned": pinned, "inputs": [inputs], "cut_inputs": [True], "parameter_memory": limit}
        plan, *_ = torch.ops.shardwright.search_plan(capture, **mesh, **choices, **more)
        return json.loads(plan)["predicted"]["step_seconds"] if plan else float("inf")

    every = itertools.product(["R", "S0", "S1"], itertools.product(["R", "S0", "S1", "F0"], repeat=3))
    best = min(seconds(inputs, pinned) for inputs, pinned in every)
    assert seconds() == pytest.approx(best, rel=1e-9)
    assert best * (1 - 1e-9) <= seconds(enumerate=False) <= 1.05 * best


def big_transformer(depth=6):
    with torch.device("meta"):
        return Transformer(width=2048, depth=depth, heads=16, words=8192)


def big_tokens(batch, length):
    return meta(batch, length, dtype=torch.long), meta(batch, length, dtype=torch.long)


def test_few_tokens_split_a_fused_projection_by_its_groups():
    plan = sw.plan(big_transformer(), sw.virtual_mesh(tp=4), big_tokens(1, 512), hardware="A100")
    words = [
        plan[f"blocks.3.{name}"]
        for name in ("qkv.weight", "qkv.bias", "out.weight", "up.weight", "down.weight")
    ]
    assert words == ["S0/3", "S0/3", "S1", "S0", "S1"]
    assert "blocks.0-5.qkv.weight" in repr(plan)


def test_one_large_image_is_split_in_space():
    with torch.device("meta"):
        model = ConvNet(width=32)
    words = [
        sw.plan(
            model,
            sw.virtual_mesh(x=4),
            (meta(batch, 3, side, side), meta(batch, dtype=torch.long)),
            hardware="H100",
        ).to_dict()["inputs"][0]["placements"]
        for batch, side in ((1, 2048), (256, 128))
    ]
    assert words[0] in ("S2", "S3")
    assert words[1] == "S0"


def test_pins_are_kept_even_for_one_of_the_repeated_blocks():
    pinned = {"blocks.2.up.weight": "S1", "embed.*": "F0"}
    plan = sw.plan(Transformer(depth=6), sw.virtual_mesh(x=2), tokens(), pinned=pinned)
    assert [plan["blocks.2.up.weight"], plan["embed.weight"], plan["blocks.3.up.weight"]] == ["S1", "F0", "R"]


def test_folding_repeated_blocks_changes_no_figure():
    model, mesh = Transformer(depth=7, tied=False), sw.virtual_mesh(x=2)
    pinned = tensor_parallel(rest="F0")
    # Pins that are spelt differently keep the blocks apart.
    apart = {f"blocks.{k}.norm1.bias": "f0" for k in range(0, 7, 2)} | pinned
    folded, whole = (
        sw.plan(model, mesh, tokens(), pinned=p, inputs="S1", keep_gathered=False) for p in (pinned, apart)
    )
    assert folded.predicted == pytest.approx(whole.predicted, rel=1e-6)


def test_less_memory_costs_time_until_nothing_fits():
    model, mesh, batch = big_transformer(), sw.virtual_mesh(x=4), big_tokens(32, 1024)
    with pytest.raises(
        ValueError, match=r"no plan fits in 1 GiB.*parameters .*optimizer .*activations"
    ) as refusal:
        sw.plan(model, mesh, batch, memory="1GB", hardware="A100")
    least = int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])
    plans = [sw.plan(model, mesh, batch, memory=int(least * k), hardware="A100") for k in (1, 1.5, 8)]
    assert all(plan.predicted.peak_bytes <= least * k for plan, k in zip(plans, (1, 1.5, 8), strict=True))
    assert plans[0].predicted.step_seconds > plans[1].predicted.step_seconds > plans[2].predicted.step_seconds
    recomputed = [sum(block["recompute"] for block in plan.to_dict()["blocks"]) for plan in plans]
    assert recomputed[0] > recomputed[1] > recomputed[2] == 0


def test_too_little_parameter_memory_names_the_least():
    model, mesh = Transformer(), sw.virtual_mesh(x=2)
    half = sum(parameter.nbytes for parameter in model.parameters()) // 2
    with pytest.raises(ValueError, match=f"least parameter_memory that would do is {half} bytes"):
        sw.plan(model, mesh, tokens(), parameter_memory=100)
    assert sw.plan(model, mesh, tokens(), parameter_memory=half).predicted.parameter_bytes == half


def test_a_rank_count_chooses_the_mesh():
    plan = sw.plan(big_transformer(), 16, big_tokens(4, 2048), hardware="H100", micro_batches=2)
    assert torch.Size(plan.axes.values()).numel() == 16
    assert (
        plan.predicted.step_seconds
        < sw.plan(big_transformer(), 1, big_tokens(4, 2048), hardware="H100").predicted.step_seconds / 4
    )


def test_planning_allocates_nothing_and_leaves_no_trace():
    model, batch = ConvNet(width=64), (torch.randn(8, 3, 64, 64), torch.randint(5, (8,)))
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    start, _ = torch.ops.shardwright.cpu_tensor_bytes()
    sw.plan(model, 2, batch)
    assert torch.ops.shardwright.cpu_tensor_bytes()[1] - start < 1.2 * batch[0].nbytes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.get_rng_state().equal(generator)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_that_reads_its_values_is_run_for_real():
    class Gate(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y[y > 0].sum()

    model = Gate(4, 4)
    with pytest.warns(UserWarning, match="runs it once"):
        assert list(sw.plan(model, 2, torch.randn(4, 4))) == ["weight", "bias"]
    assert model.weight.grad is None
    with pytest.raises(ValueError, match="Plan with real weights"):
        sw.plan(model.to("meta"), 2, meta(4, 4))


def test_inference_needs_no_gradients_or_optimizer():
    with torch.no_grad():
        predicted = sw.plan(Transformer(), 2, tokens()).predicted
    assert predicted.gradient_bytes == predicted.optimizer_bytes == 0 < predicted.activation_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": ()}, "needs one example batch"),
        ({"mesh": 0}, "ranks"),
        ({"mesh": 10**6}, "4096"),
        ({"memory": -1}, "memory"),
        ({"memory": "plenty"}, "plenty"),
        ({"hardware": "abacus"}, "presets are"),
        ({"hardware": "absent.json"}, "absent.json"),
        ({"pinned": {"*.upp.*": "S0"}}, "nearest is"),
        ({"pinned": {"*.up.bias": "S1"}}, "up.bias"),
        ({"pinned": {"*.up.bias": "P"}}, "up.bias"),
        ({"inputs": {"token": "S0"}}, "no input"),
        ({"inputs": "F0"}, "tokens"),
        ({"micro_batches": 3}, "cannot be cut into 3"),
        ({"schedule": "zigzag"}, "zigzag"),
        ({"schedule": 1}, 'schedule is 1. Pass "1f1b"'),
        ({"recompute": "yes"}, "recompute is 'yes'. Pass True"),
        ({"keep_gathered": "no"}, "keep_gathered is 'no'. Pass True"),
        ({"master_weights": "no"}, "master_weights is 'no'. Pass True"),
        ({"optimizer_states": 1.5}, "optimizer_states is 1.5. Pass a whole number"),
        ({"parameter_memory": [1]}, r"parameter_memory is \[1\]. Pass a number of bytes"),
        ({"hardware": 100}, "hardware is 100. Pass a path"),
        ({"pinned": "S0"}, "pinned is 'S0'. Pass a dict"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sw.plan(Transformer(depth=1), **{"mesh": sw.virtual_mesh(x=2), "args": tokens()} | options)


def test_all_ranks_get_the_first_ranks_plan(mesh):
    plan = sw.plan(Transformer(depth=1), mesh, tokens(8 if mesh.get_local_rank() == 0 else 2))
    assert plan.to_dict()["inputs"][0]["shape"] == [8, 8]


def test_a_profile_that_one_rank_lacks_leaves_none_waiting(mesh):
    def plan(lacking):
        hardware = "absent.json" if mesh.get_local_rank() == lacking else "H100"
        return sw.plan(torch.nn.Linear(4, 4), mesh, torch.zeros(2, 4), hardware=hardware)

    assert plan(lacking=1) == plan(lacking=None)
    with pytest.raises(sw.InputError, match=r"absent\.json"):
        plan(lacking=0)


def test_an_axis_may_be_named_rank(mesh):
    line = sw.mesh(rank=2, device=mesh.device_type)
    assert sw.plan(torch.nn.Linear(4, 4), line, torch.zeros(2, 4), pinned={"weight": "S0"})["weight"] == "S0"


@pytest.mark.mesh((2,), (2, 2))
def test_predicted_traffic_is_what_the_ranks_receive(mesh):
    front = "F0," * (mesh.ndim - 1)
    for inputs, pinned in (
        ("S0", {"*": front + "F0"}),
        ("R", tensor_parallel(front)),
        ("S1", tensor_parallel(front)),
    ):
        model, batch = Transformer(width=32), [t.to(mesh.device_type) for t in tokens(8, 32)]
        plan = sw.plan(
            model, mesh, batch, inputs=front.replace("F", "S") + inputs, pinned=pinned, keep_gathered=False
        )
        sw.parallelize(model, mesh, plan)
        with sw.traffic() as log:
            sw.step(model, *batch)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert plan.predicted.traffic_bytes == pytest.approx(log.bytes, rel=0.1), inputs


def test_planning_leaves_hooks_and_attributes_as_they_were():
    class Lazy(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "hooked"):
                self.hooked = self.register_forward_hook(lambda *call: 2 * call[2])
            self.log["calls"].append(len(x))
            self.steps.add_(1)
            return super().forward(x).sum()

    model, x = Lazy(4, 4), torch.randn(2, 4)
    model.log, model.steps = {"calls": []}, torch.zeros(())
    reference = copy.deepcopy(model)
    sw.plan(model, 2, x)
    assert model.log == {"calls": []} and model.steps == 0
    assert [model(x), model(x)] == [reference(x), reference(x)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_may_convert_a_layer_in_its_forward(dtype):
    class Router(nn.Sequential):
        def forward(self, x):
            return self[0].to(dtype)(x.to(dtype)).square().mean()

    model = Router(nn.Linear(16, 4))
    weight = model[0].weight
    plan = sw.plan(model, sw.virtual_mesh(x=2), torch.randn(8, 16), inputs="S0", pinned={"*": "R"})
    assert plan.predicted.traffic_bytes >= weight.nbytes
    assert model[0].weight is weight and model[0].half().weight.dtype == torch.float16


def test_a_long_causal_sequence_is_planned_in_zigzag():
    class Attending(torch.nn.Linear):
        def forward(self, x, causal):
            heads = super().forward(x).unsqueeze(1)
            return torch.nn.functional.scaled_dot_product_attention(
                heads, heads, heads, is_causal=causal
            ).sum()

    for causal, words in ((True, "Z1"), (False, "S1")):
        example = {"x": torch.randn(1, 16384, 64), "causal": causal}
        plan = sw.plan(Attending(64, 64), sw.virtual_mesh(cp=4), kwargs=example)
        assert [entry["placements"] for entry in plan.to_dict()["inputs"]] == [words]


def test_a_plan_for_gpus_offloads_only_what_it_must():
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(120)))
        batch = torch.empty(4, 1024)
    share = 120 * 1024 * 1024 * 4 / 2
    plans = [sw.plan(model, 2, batch, memory=k * share, hardware="H100") for k in (4.5, 2.8, 1.9)]
    offloads = [plan.to_dict().get("offload") for plan in plans]
    assert offloads == [None, ["optimizer"], ["optimizer", "parameters"]]
    assert plans[0].predicted.step_seconds < plans[1].predicted.step_seconds < plans[2].predicted.step_seconds
    assert "offloading optimizer and parameters" in repr(sw.Plan(plans[2].to_dict()))
    with pytest.raises(sw.InputError, match="no plan fits"):
        sw.plan(model, 2, batch, memory=2.8 * share, hardware="H100", offload=False)
    with pytest.raises(sw.InputError, match="offload"):
        sw.Plan(plans[1].to_dict() | {"offload": ["weights"]})
