"""Pickled values and an export from release 0.1.0 still open, and can be replaced."""

import os
import shutil

import pytest
import torch
from released.subjects import FILES, layer

import shardwright as sw

numpy = pytest.importorskip("numpy")


def test_pickled_values_open_without_any_option(tmp_path):
    from released.values import values

    shutil.unpack_archive(FILES / "values.zip", tmp_path)
    sw.load(state := dict.fromkeys(values()), folder := tmp_path / "run")
    numpy.testing.assert_equal(state, values())

    (folder / ".metadata").rename(tmp_path / "left behind")
    assert sw.has_checkpoint(folder)
    with pytest.raises(sw.CheckpointError, match="hidden file"):
        sw.load(state, folder)
    (tmp_path / "left behind").rename(folder / ".metadata")
    sw.save(state, folder)
    assert len(os.listdir(folder)) == 2


def test_an_export_without_checksums_opens_and_is_replaced(tmp_path):
    shutil.unpack_archive(FILES / "values.zip", tmp_path)
    sw.load_pretrained(model := torch.nn.Linear(3, 5), tmp_path / "export")
    torch.testing.assert_close(model.state_dict(), layer().state_dict())
    sw.save_pretrained(model, tmp_path / "export")
    assert os.listdir(tmp_path / "export") == ["model.safetensors"]
