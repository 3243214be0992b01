"""The allocator as Python users meet it. Each test starts a process, as a process has one allocator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright._core.library import installed_file

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("library")]
HERE = Path(__file__).parent
BENCHMARK = HERE.parent.parent / "benchmarks" / "allocator" / "training.py"


@pytest.fixture
def library():
    try:
        return installed_file("libshardwright_allocator.so")
    except FileNotFoundError:
        pytest.skip("the allocator was not built")


def python(*arguments, timeout=300, **variables):
    environment = {**os.environ, "SHARDWRIGHT_ALLOCATOR": "", "NCCL_SOCKET_IFNAME": "lo", **variables}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_checks(name, settings, **variables):
    # The default import mode lets a spawned process find the file's functions.
    options = ["-q", "-p", "no:cacheprovider", "--import-mode=prepend"]
    return python("-m", "pytest", *options, HERE / name, SHARDWRIGHT_ALLOCATOR=settings, **variables)


@pytest.mark.parametrize("settings", ["caching", "async,auto_free_on_launch=false"])
def test_pytorchs_interface(settings):
    assert " passed" in run_checks("interface_checks.py", settings)


@pytest.mark.parametrize("settings", ["caching", "async,ipc=true"])
def test_programs_compute_right(settings):
    assert " passed" in run_checks("gpu_checks.py", settings, SIMGPU_MEMORY_MIB="256")


INSTALL = """
import pytest, torch
from shardwright import allocator

assert torch.cuda.get_allocator_backend() == "native"
for mode, options, message in [
    ("fast", {}, "the modes are caching and async"),
    ("caching", {"stich": False}, "unknown option 'stich'"),
    ("caching", {"stitch": "true,stream_waits=false"}, "not one setting"),
    ("async", {"throttle": 2}, "from 0 to 1"),
]:
    with pytest.raises(ValueError, match=message):
        allocator.install(mode, **options)
assert torch.cuda.get_allocator_backend() == "native"

allocator.install("caching", stitch=False)
allocator.install("async")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = torch.zeros(8, device="cuda")
graph.replay()
graph.replay()
allocator.install("async")
print(torch.cuda.get_allocator_backend(), allocator.library_path())
"""


def test_only_a_valid_call_installs_it(library):
    output = python("-c", INSTALL, PYTORCH_CUDA_ALLOC_CONF="backend:native")
    assert output.split() == ["shardwright_async", str(library)]


def test_every_allocator_trains_alike():
    """The benchmark fails if the losses differ."""
    assert "shardwright async" in python(BENCHMARK, "--small")
