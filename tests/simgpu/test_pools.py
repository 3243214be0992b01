"""The simulation's stream-ordered pools, through CUDA's own calls."""

import ctypes

import pytest
import simgpu
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
ALLOW_INTERNAL_DEPENDENCIES, BYTES = 3, ctypes.c_size_t(12345)


def call(name, *arguments):
    assert getattr(simgpu.device, name)(*arguments) == 0


def allocate(stream):
    call("cudaMallocAsync", ctypes.byref(address := ctypes.c_void_p()), BYTES, stream)
    return address


@pytest.mark.parametrize("may_wait", [False, True])
def test_another_streams_free_is_reused_only_after_a_wait(may_wait):
    call("cudaDeviceGetDefaultMemPool", ctypes.byref(pool := ctypes.c_void_p()), torch.cuda.current_device())
    call("cudaMemPoolSetAttribute", pool, ALLOW_INTERNAL_DEPENDENCIES, ctypes.byref(ctypes.c_int(may_wait)))
    owner, other = (ctypes.c_void_p(torch.cuda.Stream().cuda_stream) for _ in range(2))
    first = allocate(owner)
    call("cudaMemsetAsync", first, 0, BYTES, owner)
    call("cudaFreeAsync", first, owner)
    assert allocate(owner).value == first.value
    call("cudaFreeAsync", first, owner)
    with simgpu.counting() as counts:
        second = allocate(other)
    assert (second.value == first.value, counts["stream.wait"]) == (may_wait, may_wait)
    call("cudaMemsetAsync", second, 0, BYTES, other)
    call("cudaFreeAsync", second, other)
    torch.cuda.synchronize()
    call("cudaMemPoolTrimTo", pool, ctypes.c_size_t(0))
