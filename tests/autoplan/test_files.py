"""Plan files: ours, those of `shardwright search`, and Galvatron's."""

import functools
import json
import random
import warnings

import pytest
import torch
from plans import Transformer, mesh_of, tokens, train_alike

import shardwright as sw


@functools.cache
def example():
    return sw.plan(
        Transformer(), sw.virtual_mesh(pp=2, dp=2), tokens(), micro_batches=2, parameter_memory=20_000
    )


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: (
            text.replace('"placements"', '"Placements"')
            .replace('"R"', '" r "')
            .replace("1f1b", "1F1B")
            .encode()
        ),
    ],
    ids=["plain", "windows", "utf16", "case"],
)
def test_a_saved_plan_loads_again(tmp_path, encode):
    path = tmp_path / "plan.json"
    example().save(path)
    path.write_bytes(encode(path.read_text()))
    assert sw.Plan.load(path) == example()


def test_the_table_shows_the_predictions_and_the_stages():
    table = str(example())
    assert all(
        text in table
        for text in ("pp=2 dp=2", "a step takes", "receives", "Peak memory", "stage 1", "every stage")
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.update(version=2), "version"),
        (lambda d: d.update(micro_batchs=2), "micro_batchs"),
        (lambda d: d.update(pipeline_axis="z"), "pipeline_axis"),
        (lambda d: d["parameters"][1].update(placements="S7"), r"parameters\[1\].placements"),
        (lambda d: d["parameters"][1].update(placements="P"), "R, S and F"),
        (lambda d: d["parameters"].append(d["parameters"][0]), "no earlier entry"),
        (lambda d: d["blocks"][-1].update(stage=0), r"blocks\[3\].stage"),
        (lambda d: d["blocks"][-1].update(stage=2), "3 stages, but the pipeline has 2"),
    ],
)
def test_a_faulty_edit_is_named(edit, message):
    document = example().to_dict()
    edit(document)
    with pytest.raises(ValueError, match=message):
        sw.Plan(document)


def test_damaged_files_load_or_raise_value_errors(tmp_path):
    text, chance, refused = json.dumps(example().to_dict()), random.Random(0), 0
    for _ in range(200):
        at = chance.randrange(len(text))
        (tmp_path / "plan.json").write_text(
            text[:at] + chance.choice(["", "-", "9" * 30, "[", '"']) + text[at + 1 :]
        )
        try:
            repr(sw.Plan.load(tmp_path / "plan.json"))
        except ValueError as error:
            refused += "plan.json" in str(error)
    assert refused > 100


@pytest.mark.parametrize(
    ("sizes", "axes", "message"),
    [
        ({}, {"pp": 2, "dp": 4}, "for the mesh pp=2,dp=2, but this one is pp=2,dp=4"),
        ({"words": 30}, {"pp": 2, "dp": 2}, r"embed.weight is \[24,16\] there, but \[30,16\] here"),
        ({"depth": 5}, {"pp": 2, "dp": 2}, "it lacks blocks.4.norm1.weight"),
        ({"depth": 3}, {"pp": 2, "dp": 2}, "this one lacks blocks.3.norm1.weight"),
    ],
)
def test_a_plan_for_something_else_is_refused(sizes, axes, message):
    model = Transformer(**sizes)
    with pytest.raises(ValueError, match=message):
        sw.parallelize(model, sw.virtual_mesh(**axes), example())
    assert not any(map(sw.is_sharded, model.parameters()))


def test_ranks_with_different_plans_are_refused(mesh):
    model = Transformer(depth=2)
    document = sw.plan(model, mesh, tokens()).to_dict()
    document["blocks"][1]["recompute"] = mesh.get_local_rank() == 0
    with pytest.raises(ValueError, match=r"different plans.*blocks\.1"):
        sw.parallelize(model, mesh, sw.Plan(document))


def strategy(**changes):
    degrees = dict.fromkeys(("data", "tensor", "ulysses", "context"), 1)
    return degrees | {"sequence_parallel": False, "sharding": "none", "recompute": "none"} | changes


GALVATRON = {
    "pp_deg": 1,
    "tp_sizes_enc": "1,2,4,2",
    "tp_consecutive_flags": "1,1,1,1",
    "dp_types_enc": "1,0,0,1",
    "use_sp": "0,0,0,1",
    "checkpoint": "1,1,0,0",
    "global_bsz": 8,
    "chunks": 2,
    "pp_division": "4",
    "pipeline_type": "pipedream_flush",
    "default_dp_type": "zero2",
    "vtp": 2,
    "vsp": 0,
    "embed_sdp": 1,
}
SEARCHED = {
    "format": "shardwright-plan",
    "version": 1,
    "ranks": 4,
    "batch": 8,
    "micro_batches": 4,
    "stages": 2,
    "schedule": "1f1b",
    "interleave": 1,
    "division": [3, 1],
    "embedding": strategy(data=2, sharding="zero2"),
    "layers": [
        strategy(count=2, tensor=2),
        strategy(count=1, context=2, recompute="full"),
        strategy(count=1, data=2),
    ],
}


def imported(folder, document, model, rank=0):
    (path := folder / f"plan{rank}.json").write_text(json.dumps(document))
    return sw.import_plan(path, model, tokens(), ranks=4)


def test_each_layer_gets_its_own_strategy(tmp_path):
    plan = imported(tmp_path, GALVATRON, Transformer())
    assert list(plan.axes.values()) == [2, 2]
    assert [plan[f"blocks.{k}.qkv.weight"] for k in range(4)] == ["F0,F0", "F0,S0/3", "S0/3,S0/3", "F0,F0"]
    blocks = plan.to_dict()["blocks"]
    assert [block["input"] for block in blocks] == ["S0,S0", "S0,S1", "S1,S1", "S0,S1"]
    assert [block["recompute"] for block in blocks] == [True, True, False, False]
    with pytest.raises(ValueError, match="it has 4 layers, but this one calls 3"):
        imported(tmp_path, GALVATRON, Transformer(depth=3))
    with pytest.raises(ValueError, match=r"sw\.import_plan"):
        sw.Plan.load(tmp_path / "plan0.json")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, None),
        ({"layers": [strategy(count=4, data=2, recompute="selective")]}, "4 layers selective recomputation"),
        ({"layers": [strategy(count=4, context=2)]}, "4 layers context parallelism"),
        ({"embedding": strategy(data=2, recompute="full")}, "recomputes the embedding"),
        ({"batch": 16}, "a batch of 16, but the example has 8"),
    ],
)
def test_importing_warns_of_what_it_cannot_apply(tmp_path, capfd, changes, message):
    document = SEARCHED | {"layers": [strategy(count=4, ulysses=2, recompute="full")]} | changes
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        imported(tmp_path, document, Transformer())
    # Torch 2.11 prints the warnings of an operator that takes a script object, and raises none.
    printed = capfd.readouterr().err.splitlines() if torch.__version__ < "2.12" else []
    told = [*(str(warning.message) for warning in caught), *printed]
    ours = [text for text in told if "plan0.json" in text]
    assert [message in text for text in ours] == ([True] if message else [])


HARDWARE = {
    "format": "shardwright-hardware",
    "version": 1,
    "name": "x86_64 CPU",
    "ranks": 2,
    "ranks_per_node": 2,
    "memory_bytes": 2**30,
    "reserved_bytes": 0,
    "half_flops": 1e11,
    "single_flops": 1e11,
    "attention_share": 0.5,
    "memory_bandwidth": 1e10,
    "kernel_latency": 1e-6,
    "overlap_slowdown": 2,
    "inside": {"latency": 1e-5, "bandwidth": 1e9},
}
KINDS = {
    "a model plan from sw.plan": (lambda: example().to_dict(), {"load", "import"}),
    "a layer plan from `shardwright search`": (lambda: SEARCHED, {"import"}),
    "a layer plan in Galvatron's format": (lambda: GALVATRON, {"import"}),
    "a hardware profile": (lambda: HARDWARE, {"hardware"}),
    "a model profile": (lambda: {"format": "shardwright-model", "version": 1}, set()),
    "a transformers config": (lambda: {"model_type": "gpt2"}, set()),
}
READERS = {
    "load": sw.Plan.load,
    "import": lambda path: sw.import_plan(path, Transformer(), tokens(), ranks=4),
    "hardware": lambda path: sw.plan(Transformer(), 1, tokens(), hardware=path),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_read_or_refused_by_its_kind(tmp_path, kind, reader):
    document, readers = KINDS[kind]
    (path := tmp_path / "file.json").write_text(json.dumps(document()))
    if reader in readers:
        assert set(READERS[reader](path)) == set(example())
    else:
        with pytest.raises(ValueError, match=rf"file\.json is {kind}, not .*\. \w+"):
            READERS[reader](path)


def test_a_saved_plan_is_imported_whole_and_only_for_its_model(tmp_path):
    assert imported(tmp_path, example().to_dict(), Transformer()) == example()
    with pytest.raises(ValueError, match=r"it lacks blocks\.4"):
        imported(tmp_path, example().to_dict(), Transformer(depth=5))


def test_a_profile_is_priced_by_its_device_and_not_by_its_name(tmp_path):
    def seconds(**changes):
        (path := tmp_path / "hardware.json").write_text(json.dumps(HARDWARE | changes))
        return sw.plan(Transformer(depth=1), 1, tokens(), hardware=path).predicted.step_seconds

    assert seconds() == seconds(name="Xeon", device="cpu") > seconds(device="cuda") == seconds(name="T4")


@pytest.mark.mesh((4,))
@pytest.mark.parametrize(
    "document",
    [
        GALVATRON,
        pytest.param(SEARCHED, marks=pytest.mark.sends),
        pytest.param(
            SEARCHED | {"schedule": "interleaved", "interleave": 2, "division": [1, 1, 1, 1]},
            marks=pytest.mark.sends,
        ),
    ],
    ids=["galvatron", "searched", "interleaved"],
)
def test_an_imported_plan_matches_one_device(mesh, tmp_path, document):
    model = Transformer()
    plan = imported(tmp_path, document, model, mesh.get_local_rank())
    train_alike(model, mesh_of(mesh.device_type, **plan.axes), plan, tokens())


def test_each_operator_is_priced_by_its_entry_in_the_profile_or_by_the_nearest(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(50, 20, bias=False), torch.nn.Tanh()), torch.ones(10, 50)

    def seconds(**costs):
        costs = dict.fromkeys(("mm", "view", "update", "other"), (0, 0)) | costs
        operators = [{"name": name, "latency": a, "slowdown": b} for name, (a, b) in costs.items()]
        (path := tmp_path / "hardware.json").write_text(json.dumps(HARDWARE | {"operators": operators}))
        return sw.plan(model, 1, x, hardware=path).predicted.step_seconds

    assert seconds() == 0
    assert seconds(tanh=(3, 0)) == seconds(update=(3, 0)) == 3
    assert seconds(tanh=(0, 5)) == pytest.approx(5 * (2 * 10 * 20 * 4) / HARDWARE["memory_bandwidth"])
    assert seconds(mm=(1, 0)) == 2
    assert seconds(other=(1, 0)) == seconds(other=(1, 0), tanh=(0, 0)) + 1
    model[0] = torch.nn.Linear(50, 20)
    assert seconds(mm=(1, 0)) == seconds(mm=(1, 0), addmm=(0, 0)) + 1
    with pytest.raises(ValueError, match=r"operators\[0\].latency' is -1"):
        seconds(mm=(-1, 0))
