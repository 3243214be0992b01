"""sw.explain, sw.visualize and virtual meshes."""

import random
import re

import pytest
import torch
import torch.distributed as dist
from tiny import NET_PLANS, Net, assert_equal, transformer, wholes

import shardwright as sw
from shardwright._core import job as _job

pytestmark = pytest.mark.cpu_only


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_virtual_mesh_predicts_a_real_step(mesh, device, stored):
    def llama(on, device):
        with torch.device(device):
            model = transformer(num_key_value_heads=2)
        return sw.parallelize(
            model, on, ({"*.mlp.*": "F0,R"} if stored else {}) | model.tp_plan, inputs="S0,R"
        )

    ids = torch.randint(1, 67, (2, 6))
    model = llama(mesh, "cpu")
    real = sw.explain(model, ids, labels=ids)
    with sw.traffic() as log:
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters()).step()
    assert real.bytes == log.bytes == sw.explain(model, ids, labels=ids).bytes
    virtual = sw.explain(llama(sw.virtual_mesh(dp=2, tp=2, rank=dist.get_rank()), device), ids, labels=ids)
    assert virtual.rows == real.rows
    assert virtual.parameter_bytes == real.parameter_bytes


def test_explaining_changes_nothing(mesh):
    model = sw.parallelize(Net(), mesh, NET_PLANS[0])
    model(torch.arange(8)).backward()
    before, gradient, generator = wholes(model), sw.full(model.gain.grad), torch.get_rng_state()
    assert sw.explain(model, torch.arange(8)).bytes > 0
    assert_equal(
        (wholes(model), sw.full(model.gain.grad), torch.get_rng_state()), (before, gradient, generator)
    )


def test_backward_starts_at_a_loss_that_comes_after_the_logits():
    class Heads(torch.nn.ModuleList):
        def forward(self, x):
            return self[0](x), self[1](x).sum()

    model = Heads([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)])
    rows = sw.explain(sw.parallelize(model, sw.virtual_mesh(dp=2), inputs="S0"), torch.zeros(2, 4)).rows
    assert {row.module for row in rows if row.backward_bytes} == {"1"}


def test_a_plan_for_512_ranks_in_one_process():
    with torch.device("meta"):
        sizes = {
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_attention_heads": 64,
            "vocab_size": 128256,
        }
        model = transformer(**sizes, num_key_value_heads=8, num_hidden_layers=3)
    sw.parallelize(model, sw.virtual_mesh(dp=64, tp=8), model.tp_plan, inputs="S0,R")
    ids = torch.zeros(1, 4096, dtype=torch.int64)
    report = sw.explain(model, ids, labels=ids, use_cache=False)
    costs = [row.bytes for row in report.rows]
    assert costs == sorted(costs, reverse=True)
    row = next(row for row in report.rows if row.module == "model.layers.1.mlp.up_proj")
    assert row.parameters == {"weight": "R,S0"}
    assert row.output == "float32[64@dp,4096,28672@tp]"
    gradient = 8192 * 28672 * 4 // 8
    assert sum(event.bytes for event in row.collectives if event.axis == "dp") == 2 * gradient * 63 // 64
    assert "model.layers.*.mlp.up_proj x3" in str(report)
    assert "No fallbacks." in str(report)


def test_split_experts_on_the_meta_device():
    with torch.device("meta"):
        model = transformer("MixtralForCausalLM", num_local_experts=4, intermediate_size=32, hidden_size=48)
    sw.parallelize(model.bfloat16(), sw.virtual_mesh(ep=2), {"*.experts.*": "S0"})
    ids = torch.ones(1, 5, dtype=torch.int64)
    report = sw.explain(model, ids, labels=ids)
    assert report.bytes > 0
    assert not any(row.fallbacks for row in report.rows)


@torch.library.custom_op("explain_test::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


class Mysterious(torch.nn.Linear):
    def forward(self, x):
        return mystery(super().forward(x))


@pytest.mark.filterwarnings("ignore:.*has no sharding rule")
def test_fallbacks_are_listed_and_names_stay_text():
    model = torch.nn.Sequential()
    model.add_module("odd\n\x1b[2J", Mysterious(4, 8))
    sw.parallelize(model, sw.virtual_mesh(tp=4), {"*": "S0"})
    with torch.no_grad():
        report = sw.explain(model, torch.ones(2, 4))
        with pytest.raises(RuntimeError, match="virtual mesh has no other ranks"):
            model(torch.ones(2, 4))
    assert report.rows[0].fallbacks == ["explain_test::mystery"]
    assert (report.rows[0].forward_bytes, report.rows[0].backward_bytes) == (2 * 6 * 4, 0)
    assert "\x1b" not in str(report)


def test_a_picture():
    assert sw.visualize((5, 6), sw.virtual_mesh(dp=2, tp=2), "S0,S1").splitlines() == [
        "[5@dp,6@tp] on dp=2,tp=2: ranks by dim 0 (down) and dim 1 (across)",
        "      0:3   3:6",
        "    +-----+-----+",
        "0:3 | 0   | 1   |",
        "    +-----+-----+",
        "3:5 | 2   | 3   |",
        "    +-----+-----+",
    ]
    huge = sw.visualize((10**6, 10**6), sw.virtual_mesh(pp=4, dp=64, tp=64), "R,S0,S1")
    assert "0,4096,8192,12288" in huge
    assert len(huge.splitlines()) < 40
    model = sw.parallelize(Net(), sw.virtual_mesh(tp=2), NET_PLANS[0])
    assert "qkv.weight\n[30@tp,10]" in sw.visualize(model)
    with pytest.raises(ValueError, match="needs both a mesh and placements"):
        sw.visualize((4, 4))
    with pytest.raises(ValueError, match="cannot play rank 4 of 4"):
        sw.virtual_mesh(tp=4, rank=4)


def test_pictures_agree_with_what_ranks_hold():
    chance = random.Random(0)
    views = [sw.virtual_mesh(a=2, b=2, rank=rank) for rank in range(4)]
    for _ in range(40):
        shape = (chance.randint(1, 4) * 4, chance.randint(1, 2) * 4)
        placements = [chance.choice(["R", "S0", "S1", "S0/2", "S1/2"]) for _ in range(2)]
        held = torch.zeros(4, *shape, dtype=torch.bool)
        for rank, view in enumerate(views):
            held[rank][sw.local_slices(shape, view, placements)] = True
        lines = sw.visualize(shape, views[0], placements).splitlines()
        columns = [slice(*map(int, band.split(":"))) for band in lines[1].split()]
        covered = 0
        for line in lines[3::2]:
            band, *cells = re.findall(r"[^| ]+", line)
            for column, cell in zip(columns, cells, strict=True):
                part = held[:, slice(*map(int, band.split(":"))), column].flatten(1)
                listed = range(4) if cell == "0-3" else list(map(int, cell.split(",")))
                assert all(part[rank].eq(rank in listed).all() for rank in range(4))
                covered += part.size(1)
        assert covered == shape[0] * shape[1]


def test_long_work_shows_progress(tmp_path, capsys, monkeypatch):
    state = {"model": Net()}
    monkeypatch.setattr(_job, "QUIET_SECONDS", 0)
    sw.save(state, tmp_path)
    assert f"saving {tmp_path}: 100%" in capsys.readouterr().err
    monkeypatch.setenv("SHARDWRIGHT_PROGRESS", "0")
    sw.load(state, tmp_path)
    assert not capsys.readouterr().err
