"""The bytes of exported safetensors files."""

import pytest
import torch
from tiny import assert_equal, on_first_rank, wholes

import shardwright as sw
from shardwright._checkpoint.safetensors import header_for, read_headers

pytestmark = pytest.mark.cpu_only


def test_safetensors_of_narrow_and_quantized_dtypes(mesh, tmp_path):
    def layer(dtype, first):
        model = torch.nn.Module()
        model.weight = torch.nn.Parameter((torch.arange(72).view(2, 36) % 7 + first).to(dtype), False)
        return sw.parallelize(model, mesh, {"weight": "S1/18"})

    for dtype in (torch.uint16, torch.float8_e4m3fnuz, torch.int32):
        sw.save_pretrained(layer(dtype, 1), tmp_path)
        sw.load_pretrained(model := layer(dtype, 0), tmp_path)
        assert_equal(sw.full(model.weight).float(), torch.arange(72.0).view(2, 36) % 7 + 1)
        with pytest.raises(sw.CheckpointError, match=f"gives {dtype}"):
            sw.load_pretrained(layer(torch.float32, 0), tmp_path)
    on_first_rank(lambda: torch.save({}, tmp_path / "pytorch_model.bin"))
    with pytest.raises(sw.CheckpointError, match=r"as from torch\.save"):
        sw.load_pretrained(model, tmp_path / "pytorch_model.bin")


def test_every_exported_tensor_is_aligned_and_files_in_another_order_load(mesh, tmp_path):
    def mixed(first):
        model = torch.nn.Module()
        for k, dtype in enumerate(
            (torch.int8, torch.float64, torch.bfloat16, torch.float32, torch.complex64)
        ):
            model.register_buffer(f"b{k}", (torch.arange(3) + first + k).to(dtype))
        return sw.parallelize(model, mesh)

    saved = mixed(1)
    for limit in (1000, 40):
        sw.save_pretrained(saved, tmp_path / str(limit), max_file_bytes=limit)
        stored = read_headers(tmp_path / str(limit)).values()
        assert [tensor.offset % tensor.dtype.itemsize for tensor in stored] == [0] * 5

    tensors = saved.state_dict()
    data = b"".join(bytes(tensor.view(torch.uint8).tolist()) for tensor in tensors.values())
    on_first_rank(lambda: (tmp_path / "model.safetensors").write_bytes(header_for(tensors) + data))
    assert read_headers(tmp_path)["b1"].offset % 8 == 3
    for folder in (tmp_path, tmp_path / "1000", tmp_path / "40"):
        sw.load_pretrained(loaded := mixed(0), folder)
        assert_equal(wholes(loaded), wholes(saved))
