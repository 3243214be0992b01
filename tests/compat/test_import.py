"""A program that shards nothing behaves as if shardwright were not there."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright._compat.patches import PATCHES

SCRIPT = str(Path(__file__).with_name("fresh_process.py"))


@pytest.fixture(scope="module")
def report():
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_import_only_registers_a_backend_and_loads_nothing_slow(report):
    assert report["import changed"] == ["Backend.SHARDWRIGHT"]  # register_backend adds it.
    assert report["import loaded"] == []


@pytest.mark.parametrize("moment", ["after import", "after a mesh"])
def test_plain_tensors_behave_as_without_it(report, moment):
    assert report[moment] == report["without"]


@pytest.mark.cpu_only
def test_they_also_do_if_the_mesh_comes_before_the_compiler(mesh, report):
    assert runpy.run_path(SCRIPT)["plain_results"]() == report["without"]


def test_a_mesh_from_torchscript_makes_the_listed_changes_and_no_others(report):
    assert report["sharded"] == [0, 1, 2]
    listed = {patch.target.partition(":")[2] for patch in PATCHES if patch.replace}
    listed |= {"autograd._make_grads", "_muon._single_tensor_muon"}  # It names a function with its module.
    others = {"sys.meta_path", "RemovableHandle.next_id"}
    others |= {f"module._global_{kind}_registration_hooks[]" for kind in ("module", "parameter")}
    assert "Tensor.tolist" in report["mesh changed"]
    assert set(report["mesh changed"]) - listed == others


def test_a_library_is_patched_when_it_is_imported_later(report):
    assert report["late"] == [False, True]
