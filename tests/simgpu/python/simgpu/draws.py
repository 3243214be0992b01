"""The common random kernels, number for number as PyTorch's grids draw them.

The others run their CPU kernels, seeded from the CUDA generator's seed and offset.
"""

import ctypes
import math

import torch

from . import device
from .routing import substitute

BLOCK = 256
device.simgpuDraw.argtypes = [*[ctypes.c_uint64] * 2, *[ctypes.c_uint32] * 2, ctypes.c_bool, ctypes.c_void_p]


def reserve(generator, words):
    """The generator's seed and offset, which then moves on."""
    seed, offset = torch.ops.simgpu.reserve(generator, words)
    return seed % 2**64, offset


def philox(seed, offset, calls, threads, normal=False):
    """The four numbers that each thread gets from each call, as [call, thread, 4]."""
    numbers = torch.empty(calls, threads, 4, dtype=torch.float32)
    device.simgpuDraw(seed, offset, calls, threads, normal, numbers.data_ptr())
    return numbers


def grid_numbers(count, generator, normal=False, width=1):
    """`count` numbers in the order of the elements, when a thread takes `width` neighbours at a time."""
    if count == 0:
        return torch.empty(0, dtype=torch.float32)
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    threads = BLOCK * min(
        math.ceil(count / BLOCK), gpu.multi_processor_count * gpu.max_threads_per_multi_processor // BLOCK
    )
    seed, offset = reserve(generator, 4 * math.ceil(count / (4 * threads)))
    rounds, calls = math.ceil(count / (threads * (4 if width == 1 else width))), math.ceil(width / 4)
    numbers = philox(seed, offset, rounds * calls, threads, normal).view(rounds, calls, threads, 4)
    ordered = numbers.transpose(2, 3) if width == 1 else numbers.transpose(1, 2).flatten(2)[..., :width]
    return ordered.flatten()[:count]


def in_memory_order(tensor):
    return tensor.permute(sorted(range(tensor.dim()), key=lambda d: -tensor.stride(d)))


def fill(tensor, values):
    ordered = in_memory_order(tensor)
    ordered.copy_(values.view(ordered.shape))
    return tensor


def multiply_add(values, factor, addend):
    """In float32 with one rounding, as nvcc compiles it."""
    factor, addend = torch.tensor([factor, addend], dtype=torch.float32).tolist()
    return (values.double() * factor + addend).float()


def checked(tensor, method, *numbers):
    """Lets the CPU's kernel reject the numbers and the dtype. Returns the tensor's real parts."""
    getattr(tensor.new_empty(1), method)(*numbers, generator=torch.Generator())
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@substitute("uniform_")
def uniform_(self, low=0.0, high=1.0, *, generator=None):
    real = checked(self, "uniform_", low, high)
    low, high = torch.tensor([low, high], dtype=real.dtype)
    values = multiply_add(grid_numbers(real.numel(), generator), (high - low).item(), low.item()).to(
        real.dtype
    )
    fill(real, values.where(values != high, low))
    return self


@substitute("normal_")
def normal_(self, mean=0.0, std=1.0, *, generator=None):
    real = checked(self, "normal_", mean, std)
    std /= math.sqrt(2) if self.is_complex() else 1
    fill(real, multiply_add(grid_numbers(real.numel(), generator, normal=True), std, mean))
    return self


@substitute("bernoulli_.float")
def bernoulli_(self, p=0.5, *, generator=None):
    return fill(checked(self, "bernoulli_", p), grid_numbers(self.numel(), generator) < p)


@substitute("native_dropout")
def native_dropout(self, p, train):
    if train is False or p == 1:
        kept = torch.full_like(self, train is False, dtype=torch.bool)
        return self.clone() if train is False else torch.zeros_like(self), kept
    width = 16 // self.itemsize if torch.empty_like(self).stride() == self.stride() else 1
    while self.data_ptr() % (width * self.itemsize) or self.numel() % width:
        width //= 2
    keep = torch.tensor(1 - p, dtype=torch.promote_types(self.dtype, torch.float32))
    chosen = grid_numbers(self.numel(), None, width=width) < keep
    mask = torch.empty_like(self, dtype=torch.bool)
    # Without vectors, the kernel counts elements by their indices rather than by their addresses.
    mask.copy_(chosen.view(self.shape)) if width == 1 else fill(mask, chosen)
    return torch.empty_like(self).copy_(self.to(keep.dtype) * mask * (1 / keep.double()).to(keep.dtype)), mask
