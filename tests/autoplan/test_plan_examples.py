"""The two examples of plans, launched as users launch them."""

import json
import re
from pathlib import Path

import pytest
from ranks import load

pytest.importorskip("transformers")
examples = load(str(Path(__file__).parents[1] / "python" / "test_examples.py"))

PROFILE = {
    "format": "shardwright-hardware",
    "version": 1,
    "name": "x86_64 CPU",
    "ranks": 2,
    "ranks_per_node": 2,
    "memory_bytes": 2**32,
    "reserved_bytes": 0,
    "half_flops": 5e9,
    "single_flops": 5e10,
    "attention_share": 0.3,
    "memory_bandwidth": 1e10,
    "kernel_latency": 1e-6,
    "overlap_slowdown": 2,
    "inside": {"latency": 1e-4, "bandwidth": 1e9},
    "collectives": [],
}


@examples.each_device
def test_a_model_is_planned_for_a_limit_and_learns(device, tmp_path):
    (path := tmp_path / "hardware.json").write_text(json.dumps(PROFILE))
    script = examples.EXAMPLES / "plan_and_train.py"
    output = examples.forked(device, script, "--hardware", path, "--memory", "50MB", "--steps", 3)
    assert float(re.search(r"Peak memory ([\d.]+) MiB", output)[1]) <= 50
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[2] < losses[0]


@examples.each_device
def test_a_pipeline_of_tensor_ranks_matches_one_device(device):
    script = examples.EXAMPLES / "pipeline_and_tensor.py"
    output = examples.forked(device, script, "--steps", 2, ranks=4)
    rows = re.findall(r"loss ([\d.]+), on one device ([\d.]+)", output)
    assert len(rows) == 2
    assert all(float(loss) == pytest.approx(float(expected), abs=1e-3) for loss, expected in rows)
