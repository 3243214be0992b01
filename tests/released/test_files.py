"""Files that release 0.1.0 wrote still open, with all their content. write.py says how they were made."""

import copy
import json
import shutil

import pytest
import torch
from released import commands, subjects
from released.commands import ask, read
from released.subjects import FILES
from torch.jit._serialization import load as load_script
from torch.utils._pytree import tree_flatten

import shardwright as sw
from support import assert_same

pytestmark = pytest.mark.cpu_only
MIB = 2**20

same_torch = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="an older torch cannot unpickle its metadata"
)


def unpacked(name, folder):
    shutil.unpack_archive(FILES / f"{name}.zip", folder)
    return folder


def assert_same_state(got, want):
    def content(state):
        opened = state | {name: state[name].state_dict() for name in ("model", "optimizer", "schedule")}
        opened |= {"generator": state["generator"].get_state(), "data": state["data"]["loader"].position}
        # Another torch may give an optimizer or a schedule other settings, which the file then lacks.
        settings = ("lr", "initial_lr", "betas", "eps", "weight_decay", "amsgrad", "params")
        opened["optimizer"]["param_groups"] = [
            [group[key] for key in settings] for group in opened["optimizer"]["param_groups"]
        ]
        opened["optimizer"]["state"] = {
            k: dict(sorted(moments.items())) for k, moments in sorted(opened["optimizer"]["state"].items())
        }
        return tree_flatten(opened)

    (values, tree), (wanted, wanted_tree) = content(got), content(want)
    assert tree == wanted_tree
    for value, expected in zip(values, wanted, strict=True):
        if torch.is_tensor(expected):
            assert_same(value, expected, tolerance=1e-5)
        else:
            assert (type(value), value) == (type(expected), expected)


def check_checkpoint(model, folder, rank, **options):
    assert sw.has_checkpoint(unpacked("checkpoint", folder))
    torch.nn.init.zeros_(model.weight)
    state, want = subjects.fresh_state(model), subjects.trained_state(subjects.layer(), rank)
    # Whatever the file sets must differ beforehand.
    state["optimizer"].param_groups[0].update(betas=(0.5, 0.5), eps=1.0, weight_decay=0.5, initial_lr=9.0)
    state["schedule"].step_size, state["schedule"].gamma = 9, 0.9
    sw.load(state, folder, **options)
    assert_same_state(state, want)
    subjects.train(state)
    subjects.train(want)
    assert_same_state(state, want)


@same_torch
def test_a_checkpoint_resumes_under_another_plan(mesh, tmp_path):
    model = sw.parallelize(subjects.layer(), mesh, {"weight": "S1", "bias": "F0"})
    check_checkpoint(model, tmp_path / str(mesh.get_rank()), mesh.get_rank())


@same_torch
def test_a_checkpoint_resumes_in_a_plain_process(tmp_path):
    check_checkpoint(subjects.layer(), tmp_path, 1, as_rank=1)


def test_a_checkpoints_checksums_still_count(tmp_path):
    (path,) = unpacked("checkpoint", tmp_path).glob("save-*/__1_0.distcp")
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(sw.CheckpointError, match="checksum"):
        sw.load(subjects.fresh_state(subjects.layer()), tmp_path, as_rank=0)


def test_a_checkpoint_that_holds_shardwrights_own_reports(tmp_path):
    """Its pickles name their classes by the release's modules."""
    state = dict.fromkeys(["log", "events", "explanation", "predicted", "settings"])
    sw.load(state, unpacked("reports", tmp_path), as_rank=0)
    gather = sw.Collective("all_gather", "tp", 24, "shardwright::full", "")
    assert isinstance(state["log"], sw.Traffic) and state["log"].bytes == 24
    assert list(state["log"]) == state["events"] == [gather]
    assert state["predicted"] == sw.Plan.load(FILES / "model_plan.json").predicted
    plan = state["settings"].plan
    assert plan == sw.Plan.load(FILES / "model_plan.json")
    assert (plan.axes, plan.predicted) == ({"pp": 2, "dp": 2}, state["predicted"])
    assert isinstance(state["explanation"], sw.Explanation)
    assert state["explanation"].rows[0].parameters == {"weight": "S0", "bias": "R"}
    assert "[4,5@tp]" in str(state["explanation"])


def test_a_saved_rank_gives_one_devices_results(mesh):
    """Between them, its two graphs hold each collective, a wait and a fused product."""
    module, x = load_script(FILES / f"rank{mesh.get_rank()}.pt"), subjects.wave(3, 4, phase=5)
    with sw.traffic() as log:
        results = module([x])
    for got, want in zip(results, subjects.filled(subjects.Served())(x), strict=True):
        assert_same(got, want, tolerance=1e-5)
    assert {event.kind for event in log} == {"all_reduce", "reduce_scatter", "all_gather", "halo"}
    with pytest.raises((RuntimeError, ValueError), match="each rank its own file"):
        load_script(FILES / f"rank{1 - mesh.get_rank()}.pt")


def test_a_model_plan_is_read_whole(tmp_path):
    plan, document = sw.Plan.load(FILES / "model_plan.json"), read("model_plan.json")
    assert plan.to_dict() == document
    assert sw.Plan(document) == plan
    assert dict(plan) == {entry["name"]: entry["placements"] for entry in document["parameters"]}
    assert {name: getattr(plan.predicted, name) for name in document["predicted"]} == document["predicted"]
    plan.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == document


@pytest.mark.mesh((4,))
def test_a_model_plan_trains_as_one_device(mesh):
    plan, (reference, tokens) = sw.Plan.load(FILES / "model_plan.json"), subjects.stack()
    model = sw.parallelize(copy.deepcopy(reference), plan.make_mesh("cpu"), plan)
    want = reference(tokens)
    want.backward()
    assert_same(sw.step(model, tokens), want)
    for (name, got), parameter in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_same(got.grad, parameter.grad, name)
    assert sw.local(model.blocks[1].up.weight).numel() == (64 if mesh.get_rank() < 2 else 0)


@pytest.mark.parametrize("name", ["search_plan.json", "galvatron_plan.json"])
def test_a_searched_plan_is_read_whole(name):
    """The two files hold one plan."""
    found = ask(f"estimate inputs/config.json --gpu A100 --plan files/{name} --details")
    assert found["plan"] == read("search_plan.json")
    assert sw.import_plan(FILES / name, *subjects.stack()).to_dict() == read("imported_plan.json")


def test_a_hardware_profile_gives_back_its_timings():
    curves = read("hardware.json")["collectives"]
    assert len(curves) == 5
    for curve in curves:
        question = f"estimate files/hardware.json --collective {curve['kind']} --gpus 2 --size"
        for size, seconds in zip(curve["bytes"], curve["seconds"], strict=True):
            assert ask(f"{question} {size // 1024}KiB")["seconds"] == pytest.approx(seconds)


def test_the_profiles_give_the_releases_prices(tmp_path):
    """Each figure of a profile shows only in a price. A deliberate change to the cost model of one stage
    moves these too; then, and only then, bring "profiles" in answers.json up to date."""
    want = read("answers.json")["profiles"]
    assert commands.profile_prices(tmp_path) == {name: pytest.approx(row) for name, row in want.items()}


def test_sw_plan_reads_a_hardware_profile(tmp_path):
    profile = read("hardware.json")
    commands.written(tmp_path / "slower.json", profile | {"kernel_latency": 1.0})
    fast, slow = (
        sw.plan(subjects.stack()[0], 2, subjects.stack()[1], hardware=path).predicted.step_seconds
        for path in (FILES / "hardware.json", tmp_path / "slower.json")
    )
    assert profile["kernel_latency"] < fast < 1 < slow


def test_galvatrons_hardware_files_give_the_releases_prices(tmp_path):
    assert commands.galvatron_prices(tmp_path) == pytest.approx(read("answers.json")["galvatron"])


@pytest.mark.parametrize(("waits", "reserved"), [("false", 320), ("true", 270)])
def test_an_allocator_trace_needs_what_it_did(waits, reserved):
    report = ask(f"replay inputs/trace.txt --options stream_waits={waits}")
    (device,) = report["devices"]
    assert (report["version"], device["device"], device["fits"], device["allocations"]) == (1, 0, True, 7)
    assert (device["peak_live_bytes"], device["peak_reserved_bytes"]) == (270 * MIB, reserved * MIB)
