"""A seeded sample of the fuzzer's programs, and proof that it notices what is wrong."""

import json
import warnings

import pytest
import torch

from fuzz.judging import HARMLESS, judge, judge_as_written
from fuzz.minimising import minimise
from fuzz.programs import shown
from fuzz.running import attempt
from fuzz.writer import write

pytestmark = pytest.mark.cpu_only


def run_seeds(mesh, seeds, **options):
    """Each rank judges its own outcome."""
    warnings.simplefilter("ignore")
    kinds = []
    for seed in seeds:
        written = write(seed, mesh.shape, **options)
        program, (kind, details) = judge_as_written(written, lambda program: [attempt(program, mesh)])
        assert kind in HARMLESS, f"{kind}: {details}\n{shown(program)}"
        kinds.append(kind)
    assert kinds.count("ok") > 0.8 * len(kinds)


@pytest.mark.mesh((2,), (3,), (2, 2))
@pytest.mark.parametrize("special", [False, True])
def test_programs_equal_one_devices(mesh, special):
    run_seeds(mesh, range(1000, 1030) if special else range(100), special=special)


def test_compiled_programs_equal_one_devices(mesh):
    run_seeds(mesh, range(6), compiled=True)


def test_a_seed_gives_one_program():
    first = write(4583, (2, 2))
    torch.rand(3)
    assert json.loads(json.dumps(write(4583, (2, 2)))) == first
    assert write(4584, (2, 2)) != first


def program_of(*lines, values="normal", backward="plain"):
    spec = {
        "name": "a0",
        "shape": [6, 4],
        "dtype": "f",
        "seed": 3,
        "param": False,
        "place": "S0",
        "grad": True,
    }
    return {"seed": 0, "mesh": [2], "inputs": [spec], "lines": list(lines), "compile": None} | {
        "outs": [f"v{k}" for k in range(len(lines))],
        "values": values,
        "backward": backward,
    }


def with_fault(right, wrong):
    """Stands for ranks that compute something else."""
    return lambda program: [attempt(program | {"lines": [t.replace(right, wrong) for t in program["lines"]]})]


@pytest.mark.parametrize("values", ["normal", "special"])
@pytest.mark.parametrize(
    ("wrong", "kind"),
    [
        ("a0.tanh() * 1.00001", "value"),
        ("a0.tanh().detach() + 0 * a0.tanh()", "value"),
        ("a0.tanh() + 0 * torch.rand(1)", "value"),
        ("a0.tanh() / 0", "nonfinite"),
        ("a0.tanh().float()", "type"),
        ("a0.tanh().mT", "type"),
        ("a0.tanh(1)", "raises"),
    ],
)
def test_a_fault_is_noticed(wrong, kind, values):
    program = program_of("v0 = a0.tanh()", values=values)
    assert judge(program, with_fault("a0.tanh()", "a0.tanh()"))[0] == "ok"
    assert judge(program, with_fault("a0.tanh()", wrong))[0] == kind


def test_ranks_that_part_are_noticed():
    program = program_of("v0 = a0.tanh()")
    for other, kind in (("waits", "hang"), ("raised", "hang"), ("died", "crash")):
        assert judge(program, lambda program, other=other: [attempt(program), (other, "")])[0] == kind


def test_a_failure_is_minimised():
    program, ranks = program_of("v0 = a0 + 1", "v1 = v0.sin()", "v2 = v1 * 2"), with_fault("sin", "cos")
    small, _ = minimise(program, judge(program, ranks), ranks, seconds=60)
    assert (small["lines"], small["backward"], small["inputs"][0]["place"]) == (["v1 = a0.sin()"], None, "R")
