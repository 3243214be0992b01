"""The files of sw.save_rank are whole, and run only with those of the same save."""

import os

import pytest
import torch
import torch.distributed as dist
from compiled import MLP, MLP_PLAN
from torch import nn
from torch.jit._serialization import load, save

import shardwright as sw
from support import assert_same


def test_files_of_two_saves_do_not_run_together(mesh, tmp_path):
    reference, rank = MLP().to(mesh.device_type), dist.get_rank()
    x = torch.randn(4, 6, device=mesh.device_type)
    want, model, modules = reference(x), sw.parallelize(reference, mesh, MLP_PLAN), []
    for name in ("old", "new"):
        sw.save_rank(model, tmp_path / f"{name}{rank}.pt", x)
        modules.append(load(tmp_path / f"{name}{rank}.pt"))
        assert_same(modules[-1]([x])[0], want)
    with pytest.raises(RuntimeError, match=r"different calls of sw\.save_rank"):
        modules[rank]([x])
    assert_same(modules[0]([x])[0], want)


@pytest.mark.cpu_only
def test_a_save_that_fails_on_one_rank_replaces_no_file(mesh, tmp_path):
    model, rank, x = sw.parallelize(MLP(), mesh, MLP_PLAN), dist.get_rank(), torch.randn(4, 6)
    own = tmp_path / f"model{rank}.pt"
    sw.save_rank(model, own, x)
    before = own.read_bytes()
    for paths, error, cause in [
        ([own, tmp_path / "absent" / "model.pt"], FileNotFoundError, "No such file"),
        ([own, tmp_path], IsADirectoryError, "Is a directory"),
        ([tmp_path / "model0.pt"] * 2, FileExistsError, "another rank writes the same file"),
    ]:
        with pytest.raises(error, match=cause):
            sw.save_rank(model, paths[rank], x)
        dist.barrier()
        assert own.read_bytes() == before and sorted(os.listdir(tmp_path)) == ["model0.pt", "model1.pt"]
        dist.barrier()


def test_altered_bytes_and_truncation_are_noticed(tmp_path):
    path, model, x = tmp_path / "model.pt", nn.Sequential(MLP(), nn.BatchNorm1d(6)), torch.randn(2, 6)
    sw.save_rank(model, path, x)
    whole = path.read_bytes()
    weight = model[0].down.weight.detach().numpy().tobytes()
    changes = [
        (weight, weight[:-1] + bytes([weight[-1] ^ 1]), "damaged"),
        (b"aten::relu", b"aten::tanh", "damaged"),
        (b"(K\x02X", b"(K\x01X", "no operator"),
    ]
    for old, new, cause in changes:
        assert old in whole
        path.write_bytes(whole.replace(old, new, 1))
        with pytest.raises((RuntimeError, ValueError), match=cause):
            load(path)
    path.write_bytes(whole[:-100])
    with pytest.raises(RuntimeError, match="zip archive"):
        load(path)

    # A run changes the statistics, which is no damage.
    path.write_bytes(whole)
    module = load(path)
    module([x])
    save(module, path)
    assert_same(load(path)([x])[0], model(x))
