"""The demo and the examples, launched as users launch them, with tiny models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "python_examples"


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_without_a_network():
    pytest.importorskip("transformers")
    output = torchrun("-m", "shardwright.demo", "--model", "absent/model", "--steps", 2)
    assert "Using random weights" in output
    rows = re.findall(r"^ +\d +([\d.]+) +([\d.]+) +[\d.]+ MB$", output, re.MULTILINE)
    assert len(rows) == 2
    assert all(float(loss) == pytest.approx(float(expected), abs=1e-3) for loss, expected in rows)


def test_the_unet_learns():
    losses = [
        float(loss)
        for loss in re.findall(r"loss ([\d.]+)", torchrun(EXAMPLES / "unet_volume.py", "--steps", 4))
    ]
    assert len(losses) == 4
    assert losses[-1] < losses[0]


def test_the_resnet_matches_one_device(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    assert "of one device" in torchrun(EXAMPLES / "resnet_by_height.py", "--model", tmp_path)
