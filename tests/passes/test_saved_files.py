"""The files of sw.save_rank are whole, and run only with those of the same save."""

import contextlib
import os
import shutil
from unittest import mock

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


@pytest.mark.cpu_only
def test_a_kill_at_any_moment_leaves_the_files_of_one_save(mesh, tmp_path):
    model, rank, x = sw.parallelize(MLP(), mesh, MLP_PLAN), dist.get_rank(), torch.randn(4, 6)
    (folder := tmp_path / "run").mkdir(exist_ok=True)

    def wrecks(folder):
        """Saves there. Returns this rank's copies of the folder from before and after each of its renames,
        while the other rank is yet to make its own or has made it."""
        copies, replace = [], os.replace

        def keep():
            copies.append(shutil.copytree(folder, f"{folder}-{rank}-{len(copies)}", symlinks=True))

        def in_turn(source, target):
            if os.path.basename(target) == "current":  # Only the first rank has the switch.
                return replace(source, target)
            for turn in (1, 0):
                dist.barrier()
                keep()
                dist.barrier()
                if turn == rank:
                    replace(source, target)

        with mock.patch.object(os, "replace", in_turn):
            sw.save_rank(model, f"{folder}/model{rank}.pt", x)
        dist.barrier()
        return copies

    def save_in(folder):
        contents = []
        for k in range(2):
            with open(f"{folder}/model{k}.pt", "rb") as file:
                contents.append(file.read())
        return contents

    sw.save_rank(model, folder / f"model{rank}.pt", x)
    dist.barrier()
    # The later rounds begin from a wreck: one from before the switch, and one from after it.
    for start in (folder, f"{folder}-0-1", f"{folder}-0-3"):
        old, want = save_in(start), sw.full(model(x))
        copies = wrecks(start)
        assert [save_in(copy) for copy in copies] == [old] * 2 + [save_in(start)] * 2 and old != save_in(
            start
        )
        assert_same(load(f"{copies[-1]}/model{rank}.pt")([x])[0], want)
        assert sorted(os.listdir(start)) == ["model0.pt", "model1.pt"]
        assert not os.path.islink(f"{start}/model{rank}.pt")
        dist.barrier()


@pytest.mark.cpu_only
def test_a_file_system_without_links_takes_a_save(mesh, tmp_path):
    model, x = sw.parallelize(MLP(), mesh, MLP_PLAN), torch.randn(4, 6)
    path = tmp_path / f"{dist.get_rank()}.pt"
    with (
        mock.patch.object(os, "symlink", side_effect=PermissionError)
        if dist.get_rank()
        else contextlib.nullcontext()
    ):
        sw.save_rank(model, path, x)
    assert_same(load(path)([x])[0], sw.full(model(x)))


def test_altered_bytes_and_truncation_are_noticed(tmp_path):
    path, model, x = tmp_path / "model.pt", nn.Sequential(MLP(), nn.BatchNorm1d(6)), torch.randn(2, 6)
    sw.save_rank(model, path, x)
    whole = path.read_bytes()
    weight = model[0].down.weight.detach().numpy().tobytes()
    changes = [
        (weight, weight[:-1] + bytes([weight[-1] ^ 1]), "damaged"),
        (b"aten::relu", b"aten::tanh", "damaged"),
        (b"(K\x03X", b"(K\x01X", "no operator"),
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
