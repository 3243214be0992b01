"""The `shardwright` command, and the questions whose answers show what it has read from a file."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))


def run(line, **environment):
    command = [COMMAND, *shlex.split(line)]
    done = subprocess.run(
        command, cwd=HERE, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def ask(line):
    return json.loads(run(f"{line} --json"))


def read(name):
    return json.loads((HERE / "files" / name).read_text())


def written(path, document):
    path.write_text(json.dumps(document))
    return shlex.quote(str(path))


def two_rank_plan(folder, degree):
    strategy = {"data": 1, "tensor": 1, "ulysses": 1, "context": 1, "sharding": "none", "recompute": "none"}
    strategy |= {"sequence_parallel": degree == "tensor"}
    plan = {"format": "shardwright-plan", "version": 1, "ranks": 2, "batch": 4, "micro_batches": 2}
    plan |= {"stages": 1, "schedule": "1f1b", "interleave": 1, "division": [4]}
    if degree == "stages":
        plan |= {"stages": 2, "division": [2, 2]}
    else:
        strategy[degree] = 2
    return written(folder / "plan.json", plan | {"embedding": strategy, "layers": [strategy | {"count": 4}]})


def profile_prices(folder):
    """Measured times hide a model's products and the hardware's rates, so it is also priced without them."""
    untimed = read("model.json")
    for layer in [*untimed["types"], untimed["embedding"], untimed["head"]]:
        del layer["forward_seconds"], layer["backward_seconds"]
    models = {
        "timed": "files/model.json",
        "untimed": written(folder / "untimed.json", untimed),
        "untimed in bf16": written(folder / "half.json", untimed | {"precision": "bf16"}),
    }
    prices = {}
    for name, model in models.items():
        for degree in ("data", "tensor", "context"):
            plan = two_rank_plan(folder, degree)
            found = ask(f"estimate {model} --hardware files/hardware.json --plan {plan} --details")
            figures = [found["iteration_s"], found["budget_bytes"], *found["stage_bytes"][0].values()]
            prices[f"{name}, {degree}"] = figures
    beyond = "estimate files/hardware.json --gpus 2 --size 64MiB --collective"
    kinds = [curve["kind"] for curve in read("hardware.json")["collectives"]]
    return prices | {"beyond the samples": [ask(f"{beyond} {kind}")["seconds"] for kind in kinds]}


def galvatron_prices(folder):
    question = "estimate inputs/problem.json --cost-model galvatron --plan"
    return {
        degree: ask(f"{question} {two_rank_plan(folder, degree)}")["iteration_s"]
        for degree in ("data", "tensor", "ulysses", "stages")
    }
