"""What programs written for release 0.1.0 call. Additions pass; removals and changes fail."""

import ctypes
import importlib
import inspect
import itertools
import os
import re
import subprocess
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
from released import commands
from released.subjects import FILES, layer, wave

import shardwright as sw

CLASSES = ["CheckpointError", "Collective", "Explanation", "Plan", "Traffic"]
COMPILE_OPTIONS = """propagate promote_linear simplify drop_repeats scatter_sums merge_products fuse_epilogue
merge_sums chunk_products overlap reduce_gradients inductor verbose"""
PASSES = "promote_linear simplify drop_repeats scatter_sums merge_products fuse_epilogue merge_sums overlap"


def lines(name):
    return (FILES / f"{name}.txt").read_text().splitlines()


def each_line(name):
    found = lines(name)
    return pytest.mark.parametrize("line", found, ids=[re.split(r"\(| --", line)[0] for line in found])


def broken_calls(old, new):
    """Why a call that fits the signature `old` would mean something else under `new`."""
    was, now = inspect.signature(old).parameters, inspect.signature(new).parameters
    for place, (name, p) in enumerate(was.items()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            q = next((q for q in now.values() if q.kind == p.kind), None)
        elif p.kind == p.POSITIONAL_ONLY:
            q = next(itertools.islice(now.values(), place, None), None)
        else:
            q = now.get(name)
        if q is None:
            yield f"{name} is gone"
        elif q.kind != p.kind and (p.kind, q.kind) != (p.KEYWORD_ONLY, q.POSITIONAL_OR_KEYWORD):
            yield f"{name} is now {q.kind.description}"
        elif p.kind < p.KEYWORD_ONLY and list(now).index(q.name) != place:
            yield f"{name} has moved"
        elif p.default is not p.empty and q.default != p.default:
            yield f"{name} has another default"
    for place, (name, q) in enumerate(now.items()):
        optional = q.default is not q.empty or q.kind in (q.VAR_POSITIONAL, q.VAR_KEYWORD)
        if not (optional or name in was or (q.kind == q.POSITIONAL_ONLY and place < len(was))):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: 0, []),
        (lambda a, b=1: 0, ["d is gone"]),
        (lambda a, c=2, b=1, *, d=3: 0, ["b has moved"]),
        (lambda a, *, b=1, d=3: 0, ["b is now keyword-only"]),
        (lambda a, b=2, *, d=3, e: 0, ["b has another default", "e is new and required"]),
    ],
)
def test_the_comparison_of_signatures(new, faults):
    assert list(broken_calls(lambda a, b=1, *, d=3: 0, new)) == faults


@each_line("signatures")
def test_function(line):
    name, parameters = line.removesuffix(")").split("(", 1)
    assert name.split(".")[0] in sw.__all__
    assert not list(broken_calls(eval(f"lambda {parameters}: 0"), attrgetter(name)(sw)))


def test_classes_and_their_fields():
    assert all(name in sw.__all__ and inspect.isclass(getattr(sw, name)) for name in CLASSES)
    assert issubclass(sw.CheckpointError, RuntimeError)
    assert sw.Collective._fields[:5] == ("kind", "axis", "bytes", "op", "module")
    assert importlib.import_module("shardwright.demo").PLAN["*.c_attn.weight"] == "S1/3"

    model = sw.parallelize(torch.nn.Sequential(layer()), sw.virtual_mesh(tp=2), {"0.weight": "F0"})
    with sw.traffic() as log, torch.no_grad():
        model(wave(4, 3))
    assert isinstance(log, sw.Traffic) and log.bytes == sum(event.bytes for event in log)
    assert log[len(log) - 1][:5] == ("all_gather", "tp", 24, "aten::addmm", "0")
    report = sw.explain(model, wave(4, 3))
    (row,) = (row for row in report.rows if row.module == "0")
    assert isinstance(report, sw.Explanation) and report.bytes == sum(row.bytes for row in report.rows)
    assert (row.forward_bytes, row.backward_bytes) == (24, 0)
    assert (row.collectives[0].kind, set(row.parameters)) == ("all_gather", {"weight", "bias"})
    assert ("[4,5]" in row.output, row.fallbacks, row.rewrites) == (True, [], [])


@each_line("schemas")
def test_operator(line):
    """Saved graphs give arguments by position, so new ones come last, with defaults."""
    old = torch._C.parse_schema(line)
    packet = getattr(torch.ops.shardwright, old.name.removeprefix("shardwright::"))
    new = getattr(packet, old.overload_name or "default")._schema

    def described(arguments):
        return [
            (a.name, str(a.real_type), a.kwarg_only, a.has_default_value(), a.default_value)
            for a in arguments
        ]

    count = len(old.arguments)
    assert described(new.arguments[:count]) == described(old.arguments)
    assert all(argument.has_default_value() for argument in new.arguments[count:])
    assert [str(result.type) for result in new.returns] == [str(result.type) for result in old.returns]


def test_compile_options_and_graphs_as_text():
    for value in (False, True):
        assert sw.graphs(sw.compile(layer(), **dict.fromkeys(COMPILE_OPTIONS.split(), value))) == []
    graph = """input %0: float32[4,8] varies("tp")
input %1: float32[6,8] varies("tp")
%2: float32[8,6] strides[1,8] = aten::t(%1)
%3: float32[4,6] = aten::mm(%0, %2)
%4: float32[4,6] = start shardwright::all_reduce(%3, "tp=2", "tp")
shardwright::wait([%4])
return %4"""
    sw.virtual_mesh(tp=2)
    assert torch.ops.shardwright.run_passes(graph, [])[0].strip() == graph
    assert "all_reduce" in torch.ops.shardwright.run_passes(graph, PASSES.split())[0]


@each_line("options")
def test_command(line):
    name, *options = line.split(" --")
    text = commands.run(f"{name} --help")
    assert name in text
    assert set(options) <= set(re.findall(r"--([\w-]+)", text))


def test_the_words_that_options_take():
    search = (
        "search inputs/config.json --gpus 4 --batch 4:8:4 --micro-batches 2 --max-ulysses 1 --max-context 1"
    )
    choices = [
        "--gpu A100-40GB --precision fp16 --attention unfused --schedule gpipe --sharding none,zero2",
        "--gpu A100-80GB --precision amp_bf16 --attention fused --schedule 1f1b,interleaved --sharding zero3",
        "--gpu H100-80GB --precision amp_fp16 --recompute none,selective,full --memory '24 GiB'",
        "--gpu H100 --precision fp32 --cost-model accurate --format shardwright --no-sequence-parallel",
        "--gpu A100 --precision bf16 --gpus-per-node 2 --sequence 512 --max-interleave 1 --max-stages 2",
    ]
    for words in choices:
        found = commands.ask(f"{search} {words} --top 2")
        assert found["throughput"] > 0 and found["plan"]["batch"] in (4, 8) and len(found["runners_up"]) == 1
    assert commands.ask("replay inputs/trace.txt --options stitch=false,virtual_memory=false")["version"] == 1


def test_the_variable_that_names_python(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho the chosen one\n")
    python.chmod(0o755)
    assert commands.run("doctor", SHARDWRIGHT_PYTHON=str(python)) == "the chosen one\n"


@pytest.mark.cpu_only
def test_the_variables_that_steer_operators(mesh):
    q = sw.shard(wave(1, 2, 6, 8), mesh, "S2")
    kinds = {}
    for method in ("", "ring"):
        os.environ["SHARDWRIGHT_ATTENTION"] = method
        with sw.traffic() as log:
            torch.nn.functional.scaled_dot_product_attention(q, q, q)
        kinds[method] = {event.kind for event in log}
    assert kinds[""] == {"all_to_all"} and kinds["ring"] and "all_to_all" not in kinds["ring"]

    library = torch.library.Library("released", "FRAGMENT")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x * 2, "CompositeExplicitAutograd")
    os.environ["SHARDWRIGHT_STRICT"] = "1"
    with pytest.raises(RuntimeError, match="released::double"):
        torch.ops.released.double(q)


def compare_ranks(mesh):
    os.environ.update(SHARDWRIGHT_CHECK="1", SHARDWRIGHT_CHECK_TIMEOUT="60")
    x = sw.shard(torch.ones(4), sw.mesh(checked=2), "S0")
    with pytest.raises(RuntimeError, match="should be replicated"):
        x + torch.full((4,), mesh.get_rank())
    os.environ["SHARDWRIGHT_CHECK_TIMEOUT"] = "soon"
    with pytest.raises((RuntimeError, ValueError), match="SHARDWRIGHT_CHECK_TIMEOUT"):
        sw.mesh(checked=2)


def test_the_variables_that_compare_ranks():
    assert not ranks.job(compare_ranks, 2)


@pytest.mark.parametrize("setting", [None, "0"])
def test_the_variable_that_hides_progress(setting, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("SHARDWRIGHT_PROGRESS", raising=False)
    if setting:
        monkeypatch.setenv("SHARDWRIGHT_PROGRESS", setting)
    with mock.patch("time.monotonic", itertools.count(step=60).__next__):
        sw.save({"model": layer()}, tmp_path)
    assert ("saving" in capsys.readouterr().err) == (setting is None)


def install_allocator(mesh):
    options = "throttle=0.5,release_threshold=8GiB,auto_free_on_launch=false,ipc=true"
    os.environ["SHARDWRIGHT_ALLOCATOR"] = f"async,{options}"
    library = ctypes.CDLL(sw.allocator.library_path())
    assert library.shardwright_try_install_allocator(b"neither") == 1
    library.shardwright_install_allocator()
    assert torch.cuda.get_allocator_backend() == "shardwright_async"
    assert library.shardwright_allocator_unfreed(ctypes.c_uint64(0)) == 0


def test_the_allocators_variable_and_c_interface():
    try:
        sw.allocator.library_path()
    except FileNotFoundError:
        pytest.skip("built without the allocator")
    assert not ranks.job(install_allocator, 1)
    header = Path(sw.library_path()).parent / "include" / "shardwright_allocator.h"
    assert "void shardwright_install_allocator(void);" in header.read_text()


def test_the_documented_includes(tmp_path):
    """tests/jobs/test_install.py also links a program, through the CMake package."""
    program = """
#include <shardwright.h>
#include "plugin/rules/registry.h"

at::Tensor use(const at::Tensor& whole) {
  shardwright::registerRule("mylib::project", "... k, k n -> ... n", "k");
  const shardwright::Mesh& mesh = shardwright::Mesh::define({{.name = "tp", .size = 4, .device = "cpu"}}, {});
  const at::Tensor split = shardwright::shard(whole, shardwright::parseLayout("S1", mesh, {3, 8}));
  return shardwright::describe(split).empty() ? shardwright::local(split) : shardwright::full(split);
}
"""
    folders = [Path(sw.library_path()).parent / "include", Path(torch.__path__[0], "include")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    command += [f"-I{folder}" for folder in folders]
    done = subprocess.run(command, input=program, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (config,) = Path(sw.cmake_prefix_path()).rglob("shardwrightConfig.cmake")
    assert "SHARDWRIGHT_TORCH_DIR" in config.read_text()
