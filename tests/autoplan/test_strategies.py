"""Each strategy, alone and mixed, against one device."""

import copy
import gc

import pytest
import torch
from plans import ConvNet, Transformer, mesh_of, tensor_parallel, tokens, train_alike

import shardwright as sw
from support import assert_same

STRATEGIES = {
    "data": {"inputs": "S0", "pinned": {"*": "R"}},
    "accumulation": {"inputs": "S0", "pinned": {"*": "R"}, "micro_batches": 4},
    "zero2": {"inputs": "S0", "pinned": {"*": "F0"}, "keep_gathered": True},
    "zero3": {"inputs": "S0", "pinned": {"*": "F0"}, "keep_gathered": False},
    "tensor": {"inputs": "R", "pinned": tensor_parallel()},
    "sequence": {"inputs": "S1", "pinned": tensor_parallel()},
    "context": {"inputs": "S1", "pinned": {"*": "R"}},
    "recompute": {"inputs": "S0", "pinned": {"*": "R"}, "recompute": True},
    "recompute_sequence": {"inputs": "S1", "pinned": tensor_parallel(), "recompute": True},
}
MIXES = {
    "data_tensor": {"inputs": "S0,R", "pinned": tensor_parallel("R,")},
    "zero3_sequence_recompute": {
        "inputs": "S0,S1",
        "pinned": tensor_parallel("F0,"),
        "recompute": True,
        "keep_gathered": False,
    },
    "zero2_context_accumulation": {
        "inputs": "S0,S1",
        "pinned": {"*": "F0,F0"},
        "keep_gathered": True,
        "micro_batches": 2,
    },
    "searched": {"parameter_memory": 20_000},
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_matches_one_device(mesh, name):
    model, batch = Transformer(depth=2, dropout=0.1), tokens()
    plan = sw.plan(model, mesh, batch, **STRATEGIES[name])
    train_alike(model, mesh, plan, batch, pieces=plan.spec.micro_batches)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("name", MIXES)
def test_a_mix_matches_one_device(mesh, name):
    model, batch = Transformer(depth=2, dropout=0.1), tokens()
    plan = sw.plan(model, mesh, batch, **MIXES[name])
    train_alike(model, mesh, plan, batch, pieces=plan.spec.micro_batches)


def test_context_parallel_with_heads_that_do_not_divide(mesh):
    model, batch = Transformer(depth=2, heads=1), tokens()
    train_alike(model, mesh, sw.plan(model, mesh, batch, **STRATEGIES["context"]), batch)


def test_accumulated_gradients_are_summed_once(mesh):
    model, batch = Transformer(depth=2), tokens()
    log = train_alike(model, mesh, sw.plan(model, mesh, batch, **STRATEGIES["accumulation"]), batch, steps=4)
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert size <= log.bytes < 1.1 * size


def test_recomputation_updates_running_statistics_once(mesh):
    model, batch = ConvNet(), (torch.randn(2, 3, 8, 8), torch.randint(5, (2,)))
    train_alike(model, mesh, sw.plan(model, mesh, batch, inputs={"images": "S2"}, recompute=True), batch)


def test_recomputation_leaves_a_cache_of_keys_alone(mesh):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=24, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).to(mesh.device_type)
    batch = dict.fromkeys(("input_ids", "labels"), tokens()[0].to(mesh.device_type))
    reference = copy.deepcopy(model)
    reference(**batch).loss.backward()
    sw.parallelize(model, mesh, sw.plan(model, mesh, kwargs=batch, recompute=True))
    output = model(**batch)
    output.loss.backward()
    assert output.past_key_values.get_seq_length() == 8
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(got.grad, want.grad)


def test_pieces_of_a_batch_move_to_the_plans_layout(mesh):
    model, batch = Transformer(depth=1).to(mesh.device_type), [t.to(mesh.device_type) for t in tokens()]
    want = model(*batch)
    sw.parallelize(model, mesh, sw.plan(model, mesh, batch, **STRATEGIES["sequence"]), inputs="S0")
    assert_same(sw.step(model, *(t.chunk(2)[mesh.get_local_rank()] for t in batch)), want)


def test_a_second_plan_replaces_the_first(mesh):
    model, batch = Transformer(depth=1).to(mesh.device_type), [t.to(mesh.device_type) for t in tokens()]
    want = model(*batch)
    sw.parallelize(model, mesh, sw.plan(model, mesh, batch, **STRATEGIES["recompute"]))
    assert_same(sw.step(copy.deepcopy(model), *batch), want)
    sw.parallelize(model, mesh, {})
    with sw.traffic() as log:
        assert_same(sw.step(model, *batch), want)
    assert "forward" not in vars(model.blocks[0])
    assert log.bytes < 200


def peak_bytes(mesh, shape, options):
    """The most bytes that any rank's tensors take in a third step, and the plan's prediction of that."""
    gc.collect()
    start, _ = torch.ops.shardwright.cpu_tensor_bytes()
    model, batch = Transformer(width=shape["width"], depth=4, tied=False), tokens(*shape["batch"])
    plan = sw.plan(model, mesh, batch, **options)
    optimizer = torch.optim.AdamW(sw.parallelize(model, mesh, plan).parameters())
    for _ in range(3):
        torch.ops.shardwright.cpu_tensor_bytes()
        sw.step(model, *batch)
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.tensor(torch.ops.shardwright.cpu_tensor_bytes()[1] - start)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    peak = peak.item()
    assert plan.predicted.peak_bytes == pytest.approx(peak, rel=0.2), (options, plan.predicted, peak)
    return peak


@pytest.mark.cpu_only
def test_sharding_the_state_lowers_the_peak(mesh):
    shape = {"width": 96, "batch": (2, 4)}
    peaks = {name: peak_bytes(mesh, shape, STRATEGIES[name]) for name in ("data", "zero2", "zero3", "tensor")}
    peaks["pipeline"] = peak_bytes(mesh_of("cpu", pp=2), shape, {"micro_batches": 2})
    assert peaks["zero3"] < peaks["zero2"] < 0.85 * peaks["data"]
    assert max(peaks["zero3"], peaks["tensor"], peaks["pipeline"]) < 0.62 * peaks["data"]


@pytest.mark.cpu_only
def test_splitting_or_dropping_activations_lowers_the_peak(mesh):
    shape = {"width": 16, "batch": (16, 64)}
    names = ("data", "accumulation", "tensor", "sequence", "context", "recompute")
    peaks = {name: peak_bytes(mesh, shape, STRATEGIES[name]) for name in names}
    whole = peak_bytes(mesh, shape, {"inputs": "R", "pinned": {"*": "R"}})
    assert max(peaks["data"], peaks["context"]) < 0.6 * whole
    assert peaks["sequence"] < peaks["tensor"] < 0.75 * whole
    assert max(peaks["recompute"], peaks["accumulation"]) < 0.5 * peaks["data"]
    gpipe, one_f_one_b = (
        peak_bytes(mesh_of("cpu", pp=2), shape, {"micro_batches": 8, "schedule": name})
        for name in ("gpipe", "1f1b")
    )
    assert one_f_one_b < 0.5 * gpipe < 0.5 * 0.65 * whole
