"""A test that takes `mesh` runs on every rank of a pool: once on the CPU and, marked gpu, once on CUDA.

`@pytest.mark.mesh((2,), (2, 2))` names the shapes; a `case` argument may bring its own under "mesh".
"""

import inspect
import math

import pytest
import ranks

pools = {}


def has_cuda():
    import torch

    return torch.cuda.is_available()


def count_gpus():
    import torch

    return torch.cuda.device_count()


def pytest_generate_tests(metafunc):
    if "mesh" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("mesh")
    shapes = marker.args if marker else [None if "case" in metafunc.fixturenames else (2,)]
    devices = (
        ["cpu", "cuda"] if has_cuda() and not metafunc.definition.get_closest_marker("cpu_only") else ["cpu"]
    )
    choices = [
        pytest.param(
            (device, shape),
            id="-".join([device, *map(str, shape or ())]),
            marks=[pytest.mark.gpu] if device == "cuda" else [],
        )
        for device in devices
        for shape in shapes
    ]
    metafunc.parametrize("mesh", choices)


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not has_cuda():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("sends") and count_gpus() < math.prod(item.callspec.params["mesh"][1]):
        pytest.skip("needs a GPU for each rank: gloo cannot send CUDA tensors from one rank to another")


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "mesh" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    device, shape = arguments.pop("mesh")
    shape = tuple(shape or arguments["case"]["mesh"])
    key = (math.prod(shape), device)
    if key not in pools:
        pools[key] = ranks.Pool(*key)
    if errors := pools[key].run(str(pyfuncitem.path), pyfuncitem.obj.__name__, shape, arguments):
        pools.pop(key).close()
        pytest.fail("\n".join(errors), pytrace=False)
    return True


def pytest_sessionfinish():
    while pools:
        pools.popitem()[1].close()
