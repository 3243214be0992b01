"""The demo and the examples as whole programs, with tiny models."""

import contextlib
import io
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu.launching import launch
from loops.rigs import tokenizer
from tiny import transformer

EXAMPLES = Path(__file__).parents[2] / "python_examples"
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def visible_gpus(device, ranks):
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip("needs a GPU for each rank")
    return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


def torchrun(device, *arguments, ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += map(str, arguments)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= visible_gpus(device, ranks)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def printed_by(words):
    torch.set_num_threads(1)
    sys.argv[:] = words
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(words[0], run_name="__main__")
    return {"printed": output.getvalue()}


def forked(device, *arguments, ranks=2):
    """As `torchrun`, but the ranks have their imports already, which take longer than an example does."""
    variables = {"LOCAL_RANK": list(range(ranks)), "LOCAL_WORLD_SIZE": ranks} | visible_gpus(device, ranks)
    results = launch(printed_by, ranks, variables, seconds=400, words=list(map(str, arguments)))
    assert not (errors := [result for result in results if isinstance(result, str)]), "\n".join(errors)
    return "".join(result["printed"] for result in results)


@each_device
def test_the_demo_without_a_network(device):
    pytest.importorskip("transformers")
    output = torchrun(device, "-m", "shardwright.demo", "--model", "absent/model", "--steps", 2)
    assert "Using random weights" in output
    assert "From here on compiled" in output
    assert bool(re.search(r"over NCCL, with the \S*shardwright\S* allocator", output)) == (device == "cuda")
    rows = re.findall(r"^ +\d +([\d.]+) +([\d.]+) +[\d.]+ MiB$", output, re.MULTILINE)
    assert len(rows) == 2
    assert all(float(loss) == pytest.approx(float(expected), abs=1e-3) for loss, expected in rows)


@each_device
def test_the_unet_learns(device):
    output = forked(device, EXAMPLES / "unet_volume.py", "--steps", 4)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 4
    assert losses[-1] < losses[0]


@each_device
def test_the_resnet_matches_one_device(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    assert "of one device" in forked(device, EXAMPLES / "resnet_by_height.py", "--model", tmp_path)


def language_model(folder):
    torch.manual_seed(0)
    transformer(eos_token_id=1).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    return folder / "model"


def logged(output, name):
    return [float(value) for value in re.findall(rf"'{name}': '?([-\d.e]+)", output)]


@each_device
def test_the_trainer_tunes_adapters_and_goes_on_with_other_ranks(device, tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("peft")
    (tmp_path / "text").write_text("\n\n".join(["w1 w2 w3 w4 w5", "w6 w7 w8 w9"] * 8))
    words = [EXAMPLES / "trainer_lora.py", "--model", language_model(tmp_path), "--text", tmp_path / "text"]
    words += ["--out", tmp_path / "out"]
    first = logged(forked(device, *words, "--steps", 4), "loss")
    then = logged(forked(device, *words, "--steps", 6, "--tp", 3, "--batch", 4, ranks=3), "loss")
    assert (len(first), len(then)) == (4, 2)
    assert then[-1] < first[0]
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


def test_preferences_are_learnt(tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "w1 w2", "chosen": " w3", "rejected": " w4 w5"}\n' * 8)
    words = [
        "--model",
        language_model(tmp_path),
        "--pairs",
        tmp_path / "pairs.jsonl",
        "--out",
        tmp_path / "out",
    ]
    losses = logged(forked("cpu", EXAMPLES / "trl_dpo.py", *words, "--steps", 3, "--rate", 1e-3), "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3)
    assert losses[2] < losses[1] < losses[0]
    assert (tmp_path / "out" / "model.safetensors").exists()


@each_device
def test_lightning_learns_to_segment_images_that_are_split_by_height(device, tmp_path):
    pytest.importorskip("lightning")
    output = forked(
        device, EXAMPLES / "lightning_segmentation.py", "--size", 18, "--epochs", 2, "--out", tmp_path
    )
    first, second = (float(loss) for loss in re.findall(r"loss ([\d.]+)", output))
    assert second < first
    assert len(list(tmp_path.rglob("*.ckpt"))) == 1
