"""A saved rank takes arguments of any size, and can be an AOTInductor package."""

import copy
import warnings

import pytest
import torch
from compiled import MLP, MLP_PLAN
from serving import run_rank
from tiny import transformer
from torch import nn
from torch.jit._serialization import load, save

import shardwright as sw
from shardwright._compile import package as packages
from support import assert_same

needs_packages = pytest.mark.skipif(torch.__version__ < packages.OLDEST_TORCH, reason="this torch is too old")


def saved(model, folder, mesh, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*example's shapes")
        sw.save_rank(model, path := folder / f"rank{mesh.get_rank()}.pt", *args, **kwargs)
    save(load(path), path)
    return load(path)


@pytest.mark.parametrize("example", [(2, 6), (1, 1)], ids=str)
def test_a_language_model_takes_any_batch_and_length(mesh, tmp_path, example):
    one = transformer(use_cache=False).to(mesh.device_type).eval()
    model = sw.parallelize(copy.deepcopy(one), mesh, one.tp_plan)
    ids = torch.ones(example, dtype=torch.long, device=mesh.device_type)
    module = saved(model, tmp_path, mesh, ids, attention_mask=ids.clone())
    for shape in (example, (1, 1), (1, 9), (4, 1), (3, 2), (2, one.config.hidden_size), (5, 200)):
        ids = torch.randint(67, shape, device=mesh.device_type)
        mask = (torch.arange(shape[1]) < torch.randint(shape[1], (shape[0], 1)) + 1).long().to(ids.device)
        assert_same(module([ids, mask])[0], one(ids, attention_mask=mask).logits)


def test_each_rank_may_bring_its_own_number_of_rows(mesh, tmp_path):
    one = MLP().to(mesh.device_type)
    model = sw.parallelize(copy.deepcopy(one), mesh, {"*": "F0"}, inputs="S0")
    x = torch.randn(9, 6, device=mesh.device_type)
    module = saved(model, tmp_path, mesh, x[:2])
    for counts in ([2, 2], [2, 5], [1, 0], [4, 3]):
        rows = x[: sum(counts)]
        assert_same(module([rows.split(counts)[mesh.get_rank()]])[0], one(rows))


class Sizing(nn.Linear):
    def forward(self, x):
        y = (
            super().forward(x)[: (len(x) + 1) // 2].repeat(len(x) % 3 + 1, 1) * len(x) ** -0.5
            + min(len(x), 6) / 4
        )
        return (y.tanh() if len(x) < 12 else y), y.max(1).indices.mul(torch.tensor(2.5, device=x.device))


def test_arithmetic_follows_the_sizes_and_another_branch_is_refused(mesh, tmp_path):
    one = Sizing(6, 4).to(mesh.device_type)
    x = torch.randn(12, 6, device=mesh.device_type)
    module = saved(sw.parallelize(copy.deepcopy(one), mesh, {"*": "S0"}), tmp_path, mesh, x[:5])
    for rows in (1, 5, 8, 11):
        for got, want in zip(module([x[:rows]]), one(x[:rows]), strict=True):
            assert_same(got, want)
    for bad, cause in (
        (x, "goes another way"),
        (x[:3, :5], "does not take arguments of shapes"),
        (x[: 5 + mesh.get_rank()], "differ in shape"),
        (x[:5].double() if mesh.get_rank() else x[:5], "must be like float32|another rank's arguments"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            module([bad])


@pytest.mark.cpu_only
@needs_packages
def test_a_package_runs_the_ranks_graph_and_checks_its_arguments(mesh, tmp_path):
    one, x = nn.Sequential(MLP(), nn.LayerNorm(6), MLP()).eval(), torch.randn(4, 6)
    model = sw.parallelize(copy.deepcopy(one), mesh, {f"*.{glob}": p for glob, p in MLP_PLAN.items()})
    sw.save_rank(model, tmp_path / f"model{mesh.get_rank()}.pt2", torch.zeros(4, 6))
    own, other = (
        torch._inductor.aoti_load_package(tmp_path / f"model{rank}.pt2")
        for rank in (mesh.get_rank(), 1 - mesh.get_rank())
    )
    assert_same(own(x)[0], one(x))
    assert_same(own(x.t().contiguous().t())[0], one(x))
    longer = torch.randn(6, 9).t()
    for rows in (1, 2, 9):
        assert_same(own(longer[:rows])[0], one(longer[:rows]))
    for package, argument, cause in (
        (own, x[:, :5], "does not take arguments of shapes"),
        (own, x[: 4 - mesh.get_rank()], "differ in shape"),
        (own, x[0], "must be like float32"),
        (own, x.double() if mesh.get_rank() else x, "must be like float32|another rank's arguments"),
        (other, x, "Give each rank its own file"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            package(argument)
    whole, weight = (
        (tmp_path / f"model{mesh.get_rank()}.pt2").read_bytes(),
        sw.local(model[0].up.weight.detach()).numpy().tobytes(),
    )
    assert whole.count(weight) == 1
    (altered := tmp_path / f"altered{mesh.get_rank()}.pt2").write_bytes(whole.replace(weight, weight[::-1]))
    with pytest.raises(RuntimeError, match="damaged"):
        torch._inductor.aoti_load_package(altered)(x)
    torch.save([longer], tmp_path / f"in{mesh.get_rank()}.pt")
    done = run_rank("tp=2", tmp_path, False, ".pt2")
    assert done.returncode == 0, done.stderr
    assert_same(torch.load(tmp_path / f"out{mesh.get_rank()}.pt")[0], one(longer))


def test_a_torch_whose_packages_hide_errors_is_refused(mesh, tmp_path):
    model = sw.parallelize(MLP(), mesh, MLP_PLAN)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(sw.InputError, match=r"before torch 10.*\.pt file"),
    ):
        patch.setattr(packages, "OLDEST_TORCH", "10")
        sw.save_rank(model, tmp_path / f"old{mesh.get_rank()}.pt2", torch.zeros(4, 6))
    assert not list(tmp_path.glob("old*"))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 1)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        y = super().forward(x) + self.calls.add_(1)
        return (y.tanh() if len(x) < 12 else y).squeeze()


@pytest.mark.cpu_only
@needs_packages
def test_a_packages_ranks_take_one_way_whatever_rows_each_brings(mesh, tmp_path):
    one, x = Counting(), torch.randn(12, 6)
    model = sw.parallelize(copy.deepcopy(one), mesh, {"bias": "R", "weight": "F1"}, inputs="S0")
    sw.save_rank(model, path := tmp_path / f"model{mesh.get_rank()}.pt2", x[:2])
    package = torch._inductor.aoti_load_package(path)
    for counts in ([2, 2], [2, 5], [1, 0], [2, 2], [4, 3]):
        rows = x[: sum(counts)]
        with torch.profiler.profile() as profile:
            (got,) = package(rows.split(counts)[mesh.get_rank()])
        assert_same(got, one(rows))
        assert any(event.name == "shardwright::run_sized" for event in profile.events()) == (counts != [2, 2])
    with pytest.raises(RuntimeError, match="goes another way"):
        package(x[:6])
