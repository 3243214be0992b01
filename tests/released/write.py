"""How files/ was written: by release 0.1.0 (commit 921bd28), with torch 2.16, on two CPU ranks. With that
release installed, run this in tests/:

    python -m released.write

The files stand for those that users hold, so never write them again to make a test pass. A later release
that changes a format adds files of its own. inputs/ holds what the release reads but does not write.
"""

import inspect
import json
import re
import shutil
import tempfile
import types
import zipfile
from operator import attrgetter
from pathlib import Path

import ranks
import torch
from released import commands, subjects
from released.commands import run
from released.subjects import FILES

import shardwright as sw

METHODS = ["load", "save", "to_dict", "make_mesh"]
COMMANDS = ["search", "estimate", "profile hardware", "profile model", "replay", "demo", "doctor"]
# Those that the manual shows, and those that a saved rank or a saved TorchScript module can hold.
OPERATORS = """
define_mesh shard reshard from_local local full placements is_sharded keep_gathered run_passes propagate
cpu_tensor_bytes all_reduce sum_gradient reduce_scatter all_gather fused_linear
all_reduce_many exchange wait restride addend bias_gradient
"""
SEARCH = """search inputs/config.json --gpu A100 --gpus 8 --batch 32 --micro-batches 8 --memory 8.3GiB
--max-data 2 --max-tensor 2 --max-ulysses 1 --max-context 1"""


def signature(name):
    found = inspect.signature(attrgetter(name)(sw))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def write_interface():
    names = [name for name in sw.__all__ if inspect.isfunction(getattr(sw, name))]
    names += ["Plan", *(f"Plan.{name}" for name in METHODS), "allocator.install", "allocator.library_path"]
    packets = [getattr(torch.ops.shardwright, name) for name in OPERATORS.split()]
    helps = {name: run(f"{name} --help") for name in COMMANDS}
    options = {name: re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", text) for name, text in helps.items()}
    lists = {
        "signatures": map(signature, names),
        "schemas": [str(getattr(op, overload)._schema) for op in packets for overload in op.overloads()],
        "options": [" ".join([name, *sorted(set(found) - {"--help"})]) for name, found in options.items()],
    }
    for name, lines in lists.items():
        (FILES / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))


def save_on_ranks(mesh, folder):
    rank = mesh.get_rank()
    model = sw.parallelize(subjects.layer(), mesh, {"weight": "S0"})
    sw.save(subjects.trained_state(model, rank), folder / "checkpoint")

    plan = {"up.*": "S0", "*.weight": "S1"}
    served = sw.parallelize(subjects.filled(subjects.Served()), mesh, plan).eval()
    sw.save_rank(served, folder / f"rank{rank}.pt", subjects.wave(3, 4))

    with sw.traffic() as log:
        sw.full(model.weight.detach())
    reports = {"log": log, "events": list(log), "explanation": sw.explain(model, subjects.wave(4, 3))}
    reports["predicted"] = sw.Plan.load(FILES / "model_plan.json").predicted
    reports["settings"] = types.SimpleNamespace(plan=sw.Plan.load(FILES / "model_plan.json"))
    sw.save(reports, folder / "reports")


def write_job_files():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        errors = ranks.job(save_on_ranks, 2, folder=folder)
        assert not errors, errors
        for checkpoint in ("checkpoint", "reports"):
            shutil.make_archive(FILES / checkpoint, "zip", folder / checkpoint)
        # TorchScript's source maps are left out, since they hold the paths of the installation.
        for file in ("rank0.pt", "rank1.pt"):
            with zipfile.ZipFile(folder / file) as source, zipfile.ZipFile(FILES / file, "w") as copy:
                for entry in source.namelist():
                    if not entry.endswith(".debug_pkl"):
                        copy.writestr(entry, source.read(entry), zipfile.ZIP_DEFLATED)


def write_planner_files():
    model, tokens = subjects.stack()
    pinned = {"blocks.0.*": "F0", "blocks.1.up.*": "S0"}
    choices = {"micro_batches": 2, "recompute": True, "keep_gathered": True, "hardware": "A100"}
    plan = sw.plan(model, sw.virtual_mesh(pp=2, dp=2), tokens, pinned=pinned, inputs="S0", **choices)
    plan.save(FILES / "model_plan.json")
    run(f"{SEARCH} --output files/search_plan.json")
    run(f"{SEARCH} --format galvatron --output files/galvatron_plan.json")
    hardware = "profile hardware --ranks 2 --backend gloo --max-size 64KiB --samples 3"
    run(f"{hardware} --output files/hardware.json")
    run(f"{hardware} --format galvatron --output files/galvatron_hardware")
    model = "profile model inputs/small_config.json --device cpu --precision fp32 --samples 3"
    run(f"{model} --output files/model.json")


def write_answers():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        answers = {
            "profiles": commands.profile_prices(folder),
            "galvatron": commands.galvatron_prices(folder),
        }
    (FILES / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    model, tokens = subjects.stack()
    sw.import_plan(FILES / "search_plan.json", model, tokens).save(FILES / "imported_plan.json")


if __name__ == "__main__":
    write_interface()
    write_planner_files()
    write_answers()
    write_job_files()
