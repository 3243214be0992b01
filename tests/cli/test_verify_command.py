"""`shardwright verify`."""

import json

import pytest

import shardwright as sw
from shardwright_cli import verify
from shardwright_cli.__main__ import _parser
from shardwright_cli.messages import Refusal

JOB = """
import torch
from torch import nn

import shardwright as sw


class Softmax(nn.Module):
    def forward(self, x):
        return sw.local_map(lambda x: x.softmax(-1), ["S1"], ["S1"])(x)


def wrong():
    return nn.Sequential(nn.Linear(4, 6), Softmax()), torch.randn(5, 4)


def right():
    return nn.Sequential(nn.Linear(4, 6), nn.Softmax(-1)), torch.randn(5, 4)
"""


def options_of(*words):
    return _parser().parse_args(["verify", *map(str, words)])


@pytest.fixture
def folder(tmp_path):
    small = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 40}
    small |= {"model_type": "llama", "num_attention_heads": 2, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(small))
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path


def test_alone_it_starts_ranks_and_fails_once_on_a_difference(shell, folder):
    done = shell.start(
        "verify", "job.py:wrong", "--plan", shell.write("globs.json", {"0.*": "S0"}), "--device=cpu"
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert done.stdout.count("The first module that differs from one device is 1:") == 1


@pytest.mark.cpu_only
def test_within_a_job(mesh, folder):
    def report_of(source, *words, document=None):
        options = options_of(folder / source, "--device=cpu", *words)
        return verify._verify(options, document or {})

    assert report_of("job.py:right", "--precision=amp_bf16").ok
    assert report_of("job.py:wrong", "--precision=fp64", "--mesh=tp=2").first == "1"
    document = {"format": "shardwright-model-plan", "version": 1, "mesh": [{"name": "tp", "size": 2}]}
    document |= {"pipeline_axis": None, "micro_batches": 1, "schedule": "1f1b", "inputs": [], "blocks": []}
    document["parameters"] = [
        {"name": "0.weight", "shape": [6, 4], "placements": "S1"},
        {"name": "0.bias", "shape": [6], "placements": "R"},
    ]
    sw.Plan(document).save(path := folder / f"plan{mesh.get_local_rank()}.json")
    assert report_of("job.py:right", "--plan", path, document=document).ok
    with pytest.raises(Refusal, match="its own mesh"):
        report_of("job.py:right", "--plan", path, "--inputs=S0", document=document)
    pytest.importorskip("transformers")
    report = report_of("config.json", "--sequence=8")
    assert report.ok and "model.layers.0.mlp" in str(report), report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--mesh", "dp=2,dp=2"], "its own name and a size"),
        (["--mesh", "dp=0"], "its own name and a size"),
        (["--mesh", "dp=64,tp=8"], "cannot start 512 ranks"),
        (["--plan", "absent.json"], "cannot read the plan"),
        (["--plan", __file__], "cannot read the plan"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(Refusal, match=message):
        verify.main(options_of("config.json", *words))
