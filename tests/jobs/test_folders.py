"""Saves and exports that are killed, that meet another job's, or whose files are damaged or copied."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
from unittest import mock

import pytest
import torch
from tiny import assert_equal, transformer
from torch import nn

import shardwright as sw
from shardwright._checkpoint import export_folder, load


def filled(number):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for parameter in model.parameters():
        nn.init.constant_(parameter, number)
    return model


def number_in(model):
    (number,) = {value for parameter in model.parameters() for value in parameter.flatten().tolist()}
    return number


def save(number, folder):
    sw.save({"model": filled(number), "best": {3: 0.5}}, folder)


def export(limit):
    return lambda number, folder: sw.save_pretrained(filled(number), folder, max_file_bytes=limit)


ONE_FILE, TWO_FILES = export("1MB"), export(80)


def read(write, folder):
    model = filled(0)
    sw.load({"model": model, "best": {}}, folder) if write is save else sw.load_pretrained(model, folder)
    return number_in(model)


@contextlib.contextmanager
def before_each_change(work):
    """Runs `work` before each call that makes a change to a folder visible or durable."""
    busy = False

    def watching(original):
        def call(*args, **kwargs):
            nonlocal busy
            if not busy:
                busy = True
                work()
                busy = False
            return original(*args, **kwargs) if original is not fsync else None

        return call

    fsync = os.fsync
    with contextlib.ExitStack() as stack:
        for name in ("replace", "unlink", "mkdir", "rmdir", "link", "fsync"):
            stack.enter_context(mock.patch.object(os, name, watching(getattr(os, name))))
        yield


def wrecks(write, folder):
    """Copies of the folder, as a kill at each moment of `write` would leave it."""
    copies = []
    with before_each_change(lambda: copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))):
        write()
    return copies


PAIRS = [(save, save), *itertools.product((ONE_FILE, TWO_FILES), repeat=2)]


@pytest.mark.parametrize(("old", "new"), PAIRS)
def test_a_kill_at_any_moment_leaves_a_whole_one_and_the_next_cleans_up(tmp_path, old, new):
    old(1, folder := tmp_path / "run")
    copies = wrecks(lambda: new(2, folder), folder)
    numbers = [read(new, copy) for copy in copies]
    assert numbers == sorted(numbers) and set(numbers) == {1, 2}
    with before_each_change(lambda: None):
        for copy in copies:
            new(3, copy)
            assert (read(new, copy), len(os.listdir(copy))) == (3, len(os.listdir(folder)))


def test_a_first_save_that_is_killed_is_no_checkpoint(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for copy in wrecks(lambda: save(1, folder), folder):
        assert sw.has_checkpoint(copy) == os.path.exists(f"{copy}/.metadata")


@pytest.mark.parametrize("limit", ["1MB", "20KB"])
def test_config_and_weights_change_together(tmp_path, limit):
    old, new = transformer(intermediate_size=8), transformer()
    old.save_pretrained(folder := tmp_path / "run", max_shard_size="20KB")
    seen = set()
    for copy in [*wrecks(lambda: sw.save_pretrained(new, folder, max_file_bytes=limit), folder), folder]:
        if (files := (*sorted(f for f in os.listdir(copy) if f[0] != "."), config_of(copy))) not in seen:
            seen.add(files)
            opened = type(new).from_pretrained(copy)
            want = old if opened.config.intermediate_size == 8 else new
            assert_equal(opened.state_dict(), want.state_dict())
            sw.load_pretrained(opened, copy)
            assert_equal(opened.state_dict(), want.state_dict())
    assert "transformers_weights" not in config_of(folder)
    assert not list(folder.glob("model-?????-of-?????.safetensors")) + list(folder.glob(".*"))


def config_of(folder):
    with open(f"{folder}/config.json") as file:
        return file.read()


@pytest.mark.parametrize("locks", [True, False], ids=["one host", "locks that stay on each host"])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_another_job_at_any_moment_leaves_a_whole_one(tmp_path, monkeypatch, ours, theirs, locks):
    monkeypatch.setattr(export_folder, "PATIENCE_SECONDS", 0.01)
    if not locks:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    for moment in itertools.count():
        folder, calls, done = tmp_path / str(moment), itertools.count(), []

        def attempt(write, number, folder=folder, done=done):
            try:
                write(number, folder)
                done.append(number)
            except sw.CheckpointError as error:
                assert "another job" in str(error)

        with before_each_change(lambda: None):
            theirs(1, folder)
        with before_each_change(lambda: next(calls) == moment and attempt(theirs, 3)):  # noqa: B023
            attempt(ours, 2)
        assert read(ours, folder) in done
        if next(calls) <= moment:
            break
        assert len(done) == 2 or not (locks and ours is save)


def test_a_save_does_not_pull_the_files_from_under_a_load(tmp_path):
    save(1, tmp_path)
    verify = load._Reading.verify
    with mock.patch.object(load._Reading, "verify", lambda self: (verify(self), save(2, tmp_path))):
        assert read(save, tmp_path) == 1
    save(3, tmp_path)
    assert len(os.listdir(tmp_path)) == 2


def test_a_copy_without_hidden_files_resumes_and_is_never_deleted(tmp_path):
    def copy(source):
        shutil.copytree(tmp_path / source, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)

    folder = tmp_path / "copy"
    save(1, tmp_path / "a")
    save(2, tmp_path / "b")
    copy("a")
    assert sw.has_checkpoint(folder) and read(save, folder) == 1
    copy("b")
    with pytest.raises(sw.CheckpointError, match="keep only one"):
        read(save, folder)
    copied = set(folder.rglob("*"))
    save(3, folder)
    save(4, folder)
    assert copied < set(folder.rglob("*")) and read(save, folder) == 4


@pytest.mark.parametrize("write", [save, ONE_FILE, TWO_FILES])
def test_every_file_notices_a_changed_byte_and_a_changed_length(tmp_path, write):
    write(1, tmp_path)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        whole = path.read_bytes()
        places = range(0, len(whole), max(len(whole) // 60, 1))
        flipped = (whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :] for k in places)
        for data in (b"", whole[:-1], whole + b"0", *flipped):
            path.write_bytes(data)
            with pytest.raises(sw.CheckpointError, match=path.name):
                read(write, tmp_path)
        path.write_bytes(whole)
    assert read(write, tmp_path) == 1


def test_files_of_two_exports_do_not_mix_but_a_tool_may_rewrite_one(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    TWO_FILES(1, tmp_path / "a")
    TWO_FILES(2, tmp_path / "b")
    path = shutil.copy(max(tmp_path.glob("b/*.safetensors")), max(tmp_path.glob("a/*.safetensors")))
    with pytest.raises(sw.CheckpointError, match="from another export"):
        read(TWO_FILES, tmp_path / "a")
    with safetensors.safe_open(path, "pt") as file:
        ones, metadata = {key: file.get_tensor(key) / 2 for key in list(file.keys())}, file.metadata()
    safetensors.save_file(ones, path, metadata)
    assert read(TWO_FILES, tmp_path / "a") == 1


def test_a_folder_with_variants(tmp_path):
    TWO_FILES(1, tmp_path)
    index = (tmp_path / "model.safetensors.index.json").rename(tmp_path / "model.safetensors.index.fp16.json")
    assert read(TWO_FILES, tmp_path) == 1
    shutil.copy(index, tmp_path / "model.safetensors.index.bf16.json")
    with pytest.raises(sw.CheckpointError, match=r"index.bf16.json, .*index.fp16.json. Name the one"):
        read(TWO_FILES, tmp_path)


def test_the_size_of_a_file_is_read_as_typed(tmp_path):
    numpy = pytest.importorskip("numpy")
    for size in ("80B", "0.08 KB", 80.0, numpy.int64(80), numpy.float32(80)):
        export(size)(1, tmp_path)
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert len(set(index["weight_map"].values())) == 2
    for size in ("lots", None, True, -1, float("nan"), torch.ones(2)):
        with pytest.raises(ValueError, match="max_file_bytes"):
            export(size)(2, tmp_path)
    assert read(TWO_FILES, tmp_path) == 1
