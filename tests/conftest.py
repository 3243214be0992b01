"""A test that takes `mesh` runs on every rank of a pool: once on the CPU and, marked gpu, once on CUDA.

`@pytest.mark.mesh((2,), (2, 2))` names the shapes; a `case` argument may bring its own under "mesh".
Tests that change their processes for good add `pool="name"`, and share processes only with their like.
pyproject.toml describes the other markers.
"""

import inspect
import math
import os
import tempfile

import pytest
import ranks

pools = {}
# These import simgpu.
collect_ignore = [] if ranks.SIMULATED else ["simgpu", "allocator/test_with_nccl.py"]


def gpus():
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def shard(text):
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return index, count


def pytest_addoption(parser):
    parser.addoption("--shard", type=shard, metavar="K/N", help="run only the Kth of every N tests")
    parser.addoption("--all-operators", action="store_true", help="sweep all of OpInfo, not a sample of it")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("all_operators"):
        items[:] = [item for item in items if getattr(item, "originalname", "") != "test_all_operators"]
    index, count = config.getoption("shard") or (1, 1)
    items[:] = items[index - 1 :: count]


def pytest_configure():
    os.environ["HF_HUB_OFFLINE"] = "1"  # It is read at import, so a forked rank could not set it.
    if ranks.SIMULATED:
        # Each worker and the processes that it starts report apart, so that a fault belongs to one test.
        os.environ["SIMGPU_FOLDER"] = tempfile.mkdtemp(dir=os.environ["SIMGPU_FOLDER"])


def pytest_generate_tests(metafunc):
    if "mesh" not in metafunc.fixturenames:
        return
    marked = metafunc.definition.get_closest_marker
    shapes = marked("mesh").args if marked("mesh") else [None if "case" in metafunc.fixturenames else (2,)]
    kinds = [] if marked("gpu_only") else [("cpu", None)]
    if marked("gpu_only") or (gpus() and not marked("cpu_only")):
        kinds += [("cuda", name) for name in (marked("allocator").args if marked("allocator") else [None])]
    choices = [
        pytest.param(
            (device, shape, allocator or "native"),
            id="-".join(map(str, filter(None, [device, *(shape or ()), allocator]))),
            marks=[pytest.mark.gpu] if device == "cuda" else [],
        )
        for device, allocator in kinds
        for shape in shapes
    ]
    metafunc.parametrize("mesh", choices)


def pytest_runtest_setup(item):
    marked = item.get_closest_marker
    if not marked("gpu"):
        return
    if not gpus():
        assert not ranks.SIMULATED, "torch does not see the simulated GPUs"
        pytest.skip("needs a CUDA device")
    if marked("hardware") and ranks.SIMULATED:
        pytest.skip("needs a real GPU")
    if marked("simulated") and not (ranks.SIMULATED and gpus() >= 4):
        pytest.skip("needs four simulated GPUs")
    if marked("own_gpus") and gpus() < math.prod(item.callspec.params["mesh"][1]):
        pytest.skip("needs a GPU for each rank")
    if marked("sends") and "nccl" not in ranks.cuda_backend(math.prod(item.callspec.params["mesh"][1])):
        pytest.skip("NCCL cannot share a GPU here, and gloo can neither send CUDA tensors nor be captured")


def close_pools():
    while pools:
        pools.popitem()[1].close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A fault that the simulation reports fails the test, even if the program swallowed the exception."""
    if not ranks.SIMULATED:
        return (yield)
    import simgpu

    try:
        yield
    finally:
        if faults := dict.fromkeys(simgpu.take_faults(everywhere=True)):
            close_pools()
            simgpu.take_faults(everywhere=True)
            item.add_report_section("call", "simgpu", "\n".join(faults))
    if faults:
        pytest.fail("\n".join(f"[simgpu] {fault}" for fault in faults), pytrace=False)


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "mesh" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    device, shape, allocator = arguments.pop("mesh")
    shape = tuple(shape or arguments["case"]["mesh"])
    # A process that has captured a CUDA graph gathers more often, which other tests would count.
    marked = pyfuncitem.get_closest_marker
    apart = bool(marked("captures")), marked("mesh") and marked("mesh").kwargs.get("pool")
    key = (math.prod(shape), device, allocator, *apart)
    if key not in pools:
        pools[key] = ranks.Pool(*key[:3])
    if errors := pools[key].run(str(pyfuncitem.path), pyfuncitem.obj.__name__, shape, arguments):
        pools.pop(key).close()
        pytest.fail("\n".join(errors), pytrace=False)
    return True


def pytest_sessionfinish():
    close_pools()
