"""The allocator as Python users meet it. Each test starts a process, as a process has one allocator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright._library import installed_file

HERE = Path(__file__).parent
BENCHMARK = HERE.parent.parent / "benchmarks" / "allocator" / "training.py"


def built(name):
    try:
        return installed_file(name)
    except FileNotFoundError:
        pytest.skip(f"{name} was not built")


@pytest.fixture
def simulated():
    return {"LD_PRELOAD": str(built("simulated_cuda/libcuda.so.1")), "CUDA_VISIBLE_DEVICES": "0,1"}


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
def test_pytorchs_interface_on_the_simulated_runtime(simulated, settings):
    assert " passed" in run_checks("interface_checks.py", settings, **simulated)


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


def test_only_a_valid_call_installs_it(simulated):
    output = python("-c", INSTALL, PYTORCH_CUDA_ALLOC_CONF="backend:native", **simulated)
    assert output.split() == ["shardwright_async", str(built("libshardwright_allocator.so"))]


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("settings", ["caching", "async,ipc=true"])
@pytest.mark.parametrize("name", ["interface_checks.py", "gpu_checks.py"])
def test_on_a_gpu(name, settings):
    assert " passed" in run_checks(name, settings, timeout=900)


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_gpu_refuses_to_relaunch_without_auto_free():
    assert " passed" in run_checks("interface_checks.py", "async,auto_free_on_launch=false")


@pytest.mark.gpu
@pytest.mark.hardware
def test_every_allocator_trains_alike(capsys):
    """The benchmark fails if the losses differ. Its times and sizes are shown, not judged."""
    table = python(BENCHMARK, timeout=1800)
    with capsys.disabled():
        print("\n" + table)
    assert "shardwright async" in table
