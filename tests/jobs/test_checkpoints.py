"""sw.save and sw.load within one job."""

import io
import json
import os
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny import NET_PLANS, Net, assert_equal, on_first_rank, wholes

import shardwright as sw

pytestmark = pytest.mark.cpu_only


def random_placements(chance, shape, mesh):
    while True:
        words = [
            "R",
            "P",
            *(f"{kind}{d}{tail}" for d in range(len(shape)) for kind, tail in ["S ", "F ", ("S", "/3")]),
        ]
        text = ",".join(chance.choice(words).strip() for _ in range(mesh.ndim))
        try:
            sw.local_slices(shape, mesh, text)
            return text
        except (RuntimeError, ValueError):
            continue


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("writer", ["sw", "dcp"])
@pytest.mark.parametrize("reader", ["sw", "dcp"])
def test_any_layout_loads_into_any_other(mesh, tmp_path, writer, reader):
    chance = random.Random(writer + reader)
    values = {}
    for k in range(40):
        shape = [chance.choice([0, 1, 2, 5, 6, 6, 18]) for _ in range(chance.randrange(4))]
        dtype = chance.choice([torch.float32, torch.bfloat16, torch.int64, torch.complex64])
        values[f"t{k}"] = torch.randint(100, shape[::-1]).to(dtype).permute(list(range(len(shape)))[::-1])

    def laid_out(make):
        return {
            key: sw.shard(make(v), mesh, random_placements(chance, v.shape, mesh))
            for key, v in values.items()
        }

    state, target = laid_out(torch.clone), laid_out(torch.ones_like)
    sw.save(state, tmp_path) if writer == "sw" else dcp.save(state, checkpoint_id=tmp_path)
    sw.load(target, tmp_path) if reader == "sw" else dcp.load(target, checkpoint_id=tmp_path)
    assert_equal({key: sw.full(tensor) for key, tensor in target.items()}, values)


def test_large_pieces_are_stored_in_bounded_blocks(mesh, tmp_path):
    whole = torch.arange(18 << 20, dtype=torch.int32).view(2, 3, -1)
    sw.save({"x": sw.shard(whole, mesh, "S0")}, tmp_path)
    chunks = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata["x"].chunks
    assert max(chunk.sizes.numel() * 4 for chunk in chunks) <= 32 << 20
    state = {"x": sw.shard(torch.zeros_like(whole), mesh, "S2")}
    sw.load(state, tmp_path)
    assert sw.local(state["x"]).equal(whole[sw.local_slices(whole.shape, mesh, "S2")])


def trained(mesh, plan, steps=1):
    model = sw.parallelize(Net(), mesh, plan)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(steps):
        model(torch.arange(8)).backward()
        optimizer.step()
    return model, optimizer


def moments(optimizer):
    state = optimizer.state_dict()["state"]
    return {(k, name): sw.full(moment).clone() for k in state for name, moment in state[k].items()}


@pytest.mark.parametrize("writer", ["sw", "dcp"])
def test_a_fresh_optimizers_state_dict_gets_its_moments(mesh, tmp_path, writer):
    model, optimizer = trained(mesh, NET_PLANS[0])
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    sw.save(state, tmp_path) if writer == "sw" else dcp.save(state, checkpoint_id=tmp_path)
    other, fresh = trained(mesh, NET_PLANS[1], steps=0)
    state = {"model": other.state_dict(), "optimizer": fresh.state_dict()}
    sw.load(state, tmp_path)
    fresh.load_state_dict(state["optimizer"])
    assert_equal(wholes(other), wholes(model))
    for got, want in zip(other.parameters(), model.parameters(), strict=True):
        assert sw.placements(fresh.state[got]["exp_avg"]) == sw.placements(got)
        for name, moment in optimizer.state[want].items():
            assert_equal(sw.full(fresh.state[got][name]), sw.full(moment))


@pytest.mark.parametrize("writer", ["sw", "dcp"])
def test_an_optimizer_loads_what_was_saved_by_number(mesh, tmp_path, writer):
    model, optimizer = trained(mesh, NET_PLANS[0])
    state = {"model": model, "optimizer": optimizer.state_dict()}
    sw.save(state, tmp_path) if writer == "sw" else dcp.save(state, checkpoint_id=tmp_path)
    other, fresh = trained(mesh, NET_PLANS[1], steps=0)
    before, smaller = wholes(other), torch.optim.AdamW(other.qkv.parameters())
    with pytest.raises(
        sw.CheckpointError, match=r"groups of \[2\] parameters, but the checkpoint's have \[8\]"
    ):
        sw.load({"model": other, "optimizer": smaller}, tmp_path)
    assert_equal(wholes(other), before)
    sw.load({"model": other, "optimizer": fresh}, tmp_path)
    assert_equal(moments(fresh), moments(optimizer))


def test_objects_are_loaded_at_any_depth(mesh, tmp_path):
    def job(plan, steps):
        model, optimizer = trained(mesh, plan, steps)
        generators = (torch.Generator().manual_seed(steps + dist.get_rank()),)
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        return {"model": model, "optimizers": [optimizer], "generators": generators, "scaler": scaler}

    saved, fresh = job(NET_PLANS[0], 2), job(NET_PLANS[1], 0)
    sw.save({"job": saved | {"step": 2}}, tmp_path)
    state = {"job": fresh | {"step": 0}}
    sw.load(state, tmp_path)
    assert state == {"job": fresh | {"step": 2}}
    assert_equal(wholes(fresh["model"]), wholes(saved["model"]))
    assert_equal(moments(fresh["optimizers"][0]), moments(saved["optimizers"][0]))
    assert fresh["generators"][0].initial_seed() == 2 + dist.get_rank()

    dcp.save({"job": {"generator": torch.Generator().manual_seed(5)}}, checkpoint_id=tmp_path / "pickled")
    state = {"job": {"generator": torch.Generator()}}
    sw.load(state, tmp_path / "pickled")
    assert state["job"]["generator"].initial_seed() == 5


def test_equal_sets_in_another_order_are_one_value(mesh, tmp_path):
    sw.save({"seen": set([0, 8][:: 1 if dist.get_rank() else -1])}, tmp_path)
    assert list(dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata) == ["seen"]


def test_a_background_save_holds_the_values_of_its_start(mesh, tmp_path):
    model, optimizer = trained(mesh, NET_PLANS[0])
    pending = sw.from_local(torch.ones(3), mesh, "P")
    for k, options in enumerate(
        (
            {"checkpoint_id": tmp_path / "0"},
            {"storage_writer": dcp.FileSystemWriter(tmp_path / "1")},
            {"checkpoint_id": tmp_path / "2", "async_stager": dcp.staging.BlockingAsyncStager()},
        )
    ):
        before = wholes(model), moments(optimizer)
        saving = dcp.async_save({"model": model, "optimizer": optimizer, "sum": pending}, **options)
        for _ in range(5):
            model(torch.arange(8)).backward()
            optimizer.step()
        saving.result()
        other, fresh = trained(mesh, NET_PLANS[1], steps=0)
        state = {"model": other, "optimizer": fresh, "sum": None}
        sw.load(state, tmp_path / str(k))
        assert_equal((wholes(other), moments(fresh)), before)
        assert state["sum"].tolist() == [2, 2, 2]


def test_a_writer_that_would_drop_blocks_is_refused(mesh, tmp_path):
    pytest.importorskip("safetensors")
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    with pytest.raises(dcp.CheckpointException, match="3 blocks of x"):
        dcp.save({"x": sw.shard(torch.arange(6), mesh, "S0/3")}, storage_writer=writer)


def test_two_weights_do_not_load_into_one_tied_parameter(mesh, tmp_path):
    untied = Net()
    untied.head.weight = torch.nn.Parameter(untied.embed.weight.detach().clone())
    sw.parallelize(untied, mesh, {"embed.weight": "S0", "head.weight": "S0"})
    sw.save_pretrained(untied, tmp_path / "equal")
    untied.head.weight.data[-1, -1] += 1
    sw.save_pretrained(untied, tmp_path / "apart")
    sw.save({"model": untied}, tmp_path)
    model, _ = trained(mesh, NET_PLANS[1])
    before = wholes(model)
    with pytest.raises(sw.CheckpointError, match=r"head.weight are one tied parameter"):
        sw.load({"model": model}, tmp_path)
    with pytest.raises(sw.CheckpointError, match=r"head.weight are one tied parameter"):
        sw.load_pretrained(model, tmp_path / "apart")
    assert_equal(wholes(model), before)
    sw.load_pretrained(model, tmp_path / "equal")
    assert_equal(wholes(model.head), wholes(untied.embed))


def test_going_back_to_before_the_first_step_drops_the_moments(mesh, tmp_path):
    model, optimizer = trained(mesh, NET_PLANS[0], steps=0)
    sw.save({"model": model, "optimizer": optimizer}, tmp_path)
    model, optimizer = trained(mesh, NET_PLANS[0])
    sw.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert not optimizer.state


@pytest.mark.mesh((2, 2))
def test_stages_hold_different_keys(mesh, tmp_path):
    def layers(numbers, on):
        model = torch.nn.ModuleDict({str(k): torch.nn.Linear(4, 4) for k in numbers})
        sw.parallelize(model, on, {"*.weight": "S0" if on.ndim == 1 else "S1,S0"})
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.0, momentum=0.5)}

    stage = mesh.get_coordinate()[0]
    state = layers([stage], mesh["tp"])
    for parameter in state["model"].parameters():
        parameter.grad = torch.full_like(parameter, 5 + stage)
        parameter.data.fill_(1 + stage)
    state["optimizer"].step()
    sw.save(state, tmp_path / "stages")
    sw.save_pretrained(state["model"], tmp_path / "export")

    for other in (layers([0, 1], mesh), layers([1 - stage], mesh["tp"])):
        sw.load(other, tmp_path / "stages")
        for name, parameter in other["model"].named_parameters():
            assert sw.full(parameter).eq(1 + int(name[0])).all()
            assert sw.full(other["optimizer"].state[parameter]["momentum_buffer"]).eq(5 + int(name[0])).all()
    joined = layers([0, 1], mesh)["model"]
    sw.load_pretrained(joined, tmp_path / "export")
    assert [tensor.mean().item() for tensor in wholes(joined).values()] == [1, 1, 2, 2]
    with pytest.raises(sw.CheckpointError, match="different values for the same part of x"):
        sw.save({"x": sw.shard(torch.full((4,), stage), mesh["tp"], "S0")}, tmp_path / "clash")


def test_plain_values_come_back_as_they_were(mesh, tmp_path):
    rank = dist.get_rank()
    saved = {
        "step": 7,
        "loader": {"position": 100 + rank, "seen": {3: "a", "4": None}},
        "history": [{"loss": 1.5}, {"loss": 0.5}],
        "python": random.Random(rank).getstate(),
        "best": torch.tensor([1.0, 2.0]),
        "counts": {(1, 2): 3, 0.5: {}, None: 4},
        "done": {f"file{rank}": True},
        "queue": [{"row": k} for k in range(rank + 1)],
    }
    generator = torch.Generator().manual_seed(rank)
    sw.save(saved | {"generator": generator}, tmp_path)
    loader = {"position": 0, "seen": {}}
    state = {
        "step": 0,
        "loader": loader,
        "history": [],
        "python": None,
        "best": None,
        "counts": {},
        "done": {},
        "queue": [],
        "generator": torch.Generator(),
    }
    sw.load(state, tmp_path)
    assert_equal(state.pop("generator").get_state(), generator.get_state())
    assert_equal(state.pop("best"), saved.pop("best"))
    assert state == saved
    assert state["loader"] is loader
    state["done"].clear()
    sw.load(state, tmp_path, as_rank=1)
    assert (loader["position"], state["done"]) == (101, {"file1": True})


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "missing": lambda path: path.unlink(),
    "altered": flip_a_byte,
}


# Without .metadata, the manifest's copy serves.
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (name, damage)
        for name in ("__1_0.distcp", ".metadata", "manifest.json")
        for damage in DAMAGE
        if (name, damage) != (".metadata", "missing")
    ],
)
def test_a_damaged_file_is_named_and_changes_nothing(mesh, tmp_path, name, damage):
    model, optimizer = trained(mesh, NET_PLANS[0])
    sw.save({"model": model, "optimizer": optimizer, "step": 1}, tmp_path)
    on_first_rank(lambda: DAMAGE[damage](next(tmp_path.rglob(name))))
    model, optimizer = trained(mesh, NET_PLANS[1], steps=0)
    before, state = wholes(model), {"model": model, "optimizer": optimizer, "step": 0}
    with pytest.raises(sw.CheckpointError, match=name):
        sw.load(state, tmp_path)
    assert_equal(wholes(model), before)
    assert not optimizer.state
    assert state["step"] == 0


def test_an_altered_file_from_dcp_and_a_mixture_of_checkpoints_are_refused(mesh, tmp_path):
    state = {"x": sw.shard(torch.ones(10_000), mesh, "S0")}
    dcp.save(state, checkpoint_id=tmp_path / "0")
    sw.save(state, tmp_path / "1")
    with pytest.raises(sw.CheckpointError, match="ranks 0 and 1 find different checkpoints"):
        sw.load(state, tmp_path / str(dist.get_rank()))
    on_first_rank(lambda: flip_a_byte(tmp_path / "0" / "__1_0.distcp"))
    with pytest.raises(sw.CheckpointError, match=r"__1_0.distcp: it fails its checksum"):
        sw.load(state, tmp_path / "0")
    assert sw.full(state["x"]).eq(1).all()


def test_a_folder_under_the_home_directory(mesh, tmp_path):
    os.environ["HOME"] = str(tmp_path)
    sw.save({"step": 3}, "~/run")
    assert sw.has_checkpoint(tmp_path / "run")
    state = {"step": 0}
    sw.load(state, "~/run")
    assert state == {"step": 3}


def test_no_writer_saves_an_unfilled_tensor(mesh, tmp_path):
    # The second rank's piece is empty.
    state = sw.parallelize(torch.nn.Linear(4, 1, device="meta"), mesh, {"*": "S0"}).state_dict()
    for write in (
        lambda: torch.save(state, io.BytesIO()),
        lambda: dcp.save(state, checkpoint_id=tmp_path),
        lambda: dcp.async_save(state, checkpoint_id=tmp_path).result(),
    ):
        with pytest.raises((RuntimeError, dcp.CheckpointException), match="has no values yet"):
            write()
    state["weight"][:, :3] = 1
    assert sw.full(state["weight"]).isnan().tolist() == [[False, False, False, True]]


def test_a_state_that_does_not_match_is_refused(mesh, tmp_path):
    model, optimizer = trained(mesh, NET_PLANS[0])
    sw.save({"model": model}, tmp_path)
    wider, smaller, larger = (sw.parallelize(Net(width), mesh) for width in (12, 10, 10))
    del smaller.out
    larger.extra = torch.nn.Linear(2, 2)
    for other, cause in (
        (wider, r"model.gain has shape \[12\], but \[10\]"),
        (smaller, "holds model.out.bias"),
        (larger, "lacks model.extra.weight"),
    ):
        before = wholes(other)
        with pytest.raises(sw.CheckpointError, match=cause):
            sw.load({"model": other}, tmp_path)
        assert_equal(wholes(other), before)
    with pytest.raises(sw.CheckpointError, match=r"no optimizer.param_groups"):
        sw.load({"model": model, "optimizer": optimizer}, tmp_path)
    sw.load({"model": larger}, tmp_path, strict=False)
    assert_equal(wholes(larger.qkv), wholes(model.qkv))

    manifest = next(tmp_path.rglob("manifest.json"))
    on_first_rank(lambda: manifest.write_text(json.dumps({"version": 2})))
    with pytest.raises(sw.CheckpointError, match="has version 2"):
        sw.load({"model": model}, tmp_path)


def test_a_save_that_cannot_work_raises_everywhere_and_keeps_the_last(mesh, tmp_path):
    sw.save({"step": 1}, tmp_path)
    endless = {}
    endless["again"] = endless
    for state, path, cause in (
        ({"f": (lambda: 0) if dist.get_rank() else 0}, tmp_path, "f cannot be saved"),
        ({"x": endless}, tmp_path, "nested over 64"),
        ({"a.b": 1, "a": {"b": 2}}, tmp_path, "both have the key a.b"),
        ({"step": 2}, tmp_path / ".metadata", "cannot save to"),
        (Net(), tmp_path, "Pass a dict"),
    ):
        with pytest.raises(sw.CheckpointError, match=cause):
            sw.save(state, path)
    state = {"step": 0}
    sw.load(state, tmp_path)
    assert state == {"step": 1}


def test_torch_save_stores_the_whole(mesh, tmp_path):
    model, _ = trained(mesh, NET_PLANS[0])
    path = tmp_path / f"{dist.get_rank()}.pt"
    torch.save({"state": model.state_dict(), "parameter": model.qkv.weight}, path)
    loaded, plain = torch.load(path), Net()
    plain.load_state_dict(loaded["state"])
    assert_equal(wholes(plain), wholes(model))
    assert_equal(loaded["parameter"], plain.qkv.weight)
