"""`shardwright estimate` and sw.plan share their count of bytes, their divider and their reader of files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from plans import Transformer
from torch import nn
from torch.nn import functional

import shardwright as sw

COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))
LAYERS, WIDTH, WORDS, LENGTH, RANKS = 2, 32, 48, 8, 4
RUN = {
    "gpu": "H100",
    "gpus": RANKS,
    "layers": LAYERS,
    "hidden": WIDTH,
    "heads": 1,
    "ffn": 4 * WIDTH,
    "seq": LENGTH,
    "vocab": WORDS,
    "dp": RANKS,
    "tp": 1,
    "pp": 1,
    "interleave": 1,
    "global_batch": RANKS,
    "microbatch": 1,
    "recompute": "none",
    "sequence_parallel": False,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x):
        x = x + self.out(functional.scaled_dot_product_attention(*self.qkv(self.norm1(x)).chunk(3, -1)))
        return x + self.down(self.up(self.norm2(x)).relu())


class Gpt(nn.Module):
    """The model that `RUN` describes."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))

    def forward(self, tokens):
        return functional.linear(self.norm(self.blocks(self.embed(tokens))), self.embed.weight).mean()


@pytest.mark.parametrize(
    ("precision", "states", "master", "each"),
    [
        ("bf16", 2, True, 16),
        ("bf16", 2, False, 8),
        ("fp16", 1, True, 12),
        ("amp_bf16", 2, True, 16),
        ("fp32", 0, False, 8),
    ],
)
@pytest.mark.parametrize("sharding", ["none", "zero2", "zero3"])
def test_states_take_the_same_bytes(tmp_path, precision, states, master, each, sharding):
    (path := tmp_path / "run.json").write_text(
        json.dumps(RUN | {"precision": precision, "sharding": sharding})
    )
    options = ["--details", "--optimizer-states", str(states), *([] if master else ["--no-master-weights"])]
    estimate = json.loads(subprocess.check_output([COMMAND, "estimate", path, *options], timeout=60))

    model = Gpt().to({"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32))
    with torch.autocast("cpu", enabled=precision.startswith("amp")):
        predicted = sw.plan(
            model,
            sw.virtual_mesh(dp=RANKS),
            torch.zeros(RANKS, LENGTH, dtype=torch.long),
            pinned={"*": "R" if sharding == "none" else "F0"},
            inputs="S0",
            hardware="H100",
            keep_gathered=sharding == "zero2",
            optimizer_states=states,
            master_weights=master,
        ).predicted

    expected = sum(p.numel() for p in model.parameters()) * each / (1 if sharding == "none" else RANKS)
    if sharding == "zero2":
        expected += sum(p.nbytes for p in model.parameters())
    assert estimate["stage_bytes"][0]["model_states"] == expected
    assert predicted.parameter_bytes + predicted.gradient_bytes + predicted.optimizer_bytes == expected


def test_stages_are_divided_by_time_and_then_by_memory():
    with torch.device("meta"):
        model = Transformer(width=1024, depth=14, heads=16, words=60000, tied=False)
        batch = tuple(torch.empty(2, 16, 1024, dtype=torch.long))

    def divided(**options):
        plan = sw.plan(model, sw.virtual_mesh(pp=4), batch, hardware="A100", recompute=False, **options)
        stages = [block["stage"] for block in plan.to_dict()["blocks"]]
        return [stages.count(stage) for stage in range(4)], plan.predicted.peak_bytes

    # The head is as dear as several blocks, and the first stage holds the most micro-batches.
    counts, peak = divided(micro_batches=8)
    assert sorted(counts[:3]) == [4, 4, 5] and counts[3] == 1
    tighter, lower = divided(micro_batches=8, memory=peak - 1)
    assert tighter[0] < counts[0] and lower < peak
    assert sorted(divided(micro_batches=1)[0]) == sorted(counts)


def test_the_command_refuses_each_file_in_another_place_by_its_name(tmp_path):
    config = {"model_type": "gpt2", "n_embd": WIDTH, "n_head": 1, "n_layer": LAYERS, "vocab_size": WORDS}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("hardware", "model", "plan"):
        (tmp_path / name).write_text(json.dumps({"format": f"shardwright-{name}", "version": 1}))
    sw.plan(Gpt(), 1, torch.zeros(1, LENGTH, dtype=torch.long)).save(tmp_path / "model-plan")
    kinds = {
        "hardware": "a hardware profile",
        "model": "a model profile",
        "plan": "a layer plan",
        "model-plan": "a model plan",
    }
    places = {
        "estimate config.json --gpu H100 --plan {}": "plan",
        "search config.json --gpus 1 --hardware {}": "hardware",
        "estimate {} --collective send --size 1m": "hardware",
        "search {} --gpu H100 --gpus 1": "model",
        "estimate {}": "model",
    }
    for words, own in places.items():
        for name in kinds.keys() - {own}:
            done = subprocess.run(
                [COMMAND, *words.format(name).split()],
                cwd=tmp_path,
                capture_output=True,
                text=True,
                timeout=60,
            )
            assert done.returncode == 1 and f"{name} is {kinds[name]}" in done.stderr, (words, done.stderr)
