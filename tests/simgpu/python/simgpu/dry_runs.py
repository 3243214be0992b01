"""Runs the host code of PyTorch's real CUDA kernels, with their launches skipped, before their stand-ins.

So it is PyTorch that decides which arguments these operators reject and what strides their results have. A
stand-in whose results differ from the real ones in shape, dtype or device is caught.
"""

import contextlib
import ctypes
import functools
import re

import torch

from . import device

#: They write to no argument, read no value back, and use neither cuBLAS nor cuDNN.
OPERATORS = re.compile(
    r"""( _scaled_dot_product_(flash|efficient)_attention | native_(layer|group)_norm | _fused_rms_norm
        | native_dropout | _(log_)?softmax | nll_loss(2d)?(_forward)? | max_pool\dd_with_indices | avg_pool\dd
        | (_adaptive_avg|adaptive_max)_pool\dd | _?upsample_(nearest|\w+linear|linear|bicubic)(_exact)?\dd
        | (reflection|replication)_pad\dd | grid_sampler_\dd | glu | _weight_norm_interface
        )(_backward(_data)?)?
      | native_batch_norm_backward | embedding_dense_backward | index_select | gather | im2col | col2im
      | topk | sort\.stable | cumsum | roll | flip | (max|min)\.dim | argmax | var(_mean)?\.correction""",
    re.VERBOSE,
)
RANDOM = re.compile(r"(attention|dropout)$")

device.simgpuSkipKernels.restype = ctypes.c_bool
library = torch.library.Library("aten", "IMPL")


def current_kernels(names):
    return {
        name: torch.library.get_kernel(f"aten::{name}", "CUDA") for name in names if OPERATORS.fullmatch(name)
    }


def conform(name, result, real):
    """The stand-in's values, in the real kernel's form."""
    if isinstance(result, tuple):
        return tuple(conform(name, *pair) for pair in zip(result, real, strict=True))
    if isinstance(real, torch.Tensor) and real.is_cpu:  # The host code has computed it: a seed, say.
        return real
    forms = [(t.device, t.dtype, t.shape) if isinstance(t, torch.Tensor) else t for t in (result, real)]
    if forms[0] != forms[1]:
        raise AssertionError(f"[simgpu] {name} gives {forms[0]}, but on a GPU {forms[1]}")
    if not isinstance(real, torch.Tensor) or real.stride() == result.stride():
        return result
    device.simgpuPauseCounting(True)
    try:
        return real.copy_(result)
    finally:
        device.simgpuPauseCounting(False)


@contextlib.contextmanager
def skipping_kernels():
    """Yields whether they were being skipped already."""
    skipped = device.simgpuSkipKernels(True)
    try:
        yield skipped
    finally:
        device.simgpuSkipKernels(skipped)


@contextlib.contextmanager
def drawing_once(name, gpu):
    """The real kernel and its stand-in both move the generator. Yields what to call between the two."""
    generator = torch.cuda.default_generators[gpu.index]
    if not RANDOM.search(name):
        yield lambda: None
    elif not torch.cuda.is_current_stream_capturing():
        yield functools.partial(generator.set_offset, generator.get_offset())
    else:  # A capture cannot turn the generator back.
        torch.ops.simgpu.hold_generator(True)
        try:
            yield lambda: None
        finally:
            torch.ops.simgpu.hold_generator(False)


def in_turn(name, real, played):
    def kernel(keys, *arguments, **keywords):
        with torch._C.DisableTorchFunction():
            gpu = next(a.device for a in arguments if isinstance(a, torch.Tensor) and a.is_cuda)
            with drawing_once(name, gpu) as turn_back:
                with skipping_kernels() as nested:
                    blank = real.call_boxed(keys, *arguments, **keywords)
                turn_back()
                if nested:  # Inside another dry run, the arguments hold no values.
                    return blank
                return conform(name, played.call_boxed(keys, *arguments, **keywords), blank)

    return kernel


def install(real_kernels):
    for name, played in current_kernels(real_kernels).items():
        kernel = in_turn(name, real_kernels[name], played)
        library.impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)
