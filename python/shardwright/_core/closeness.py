"""Whether two results differ by more than rounding.

A fixed allowance covers a well-conditioned computation. Where that fails, the caller nudges the inputs by a
rounding error and measures how far the expected result moves. That needs no wider dtype, so it also works
for float64 and for kernels that take one dtype only.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

#: In elements. It bounds the float64 copies that a comparison makes.
CHUNK = 2**16
CUDA_CHUNK = 2**22
#: The seeds of the nudges. A negative one mirrors its twin, so one of the two crosses any nearby threshold.
NUDGES = (1, -1, 2, -2, 3, -3)
#: How many times the effect of a nudge is still rounding.
MARGIN = 3.0
#: Only a difference that no rounding explains is infinite.
LARGEST = 1e100


class Precision(NamedTuple):
    """`max` of several gives the coarsest."""

    unit: float = 0.0  #: the relative error of a few operators in a row
    floor: float = 0.0  #: below this size, errors are absolute

    @staticmethod
    def of(dtype: torch.dtype) -> "Precision":
        # A cast to 8 bits is the same everywhere, and nothing is added up in them.
        if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1:
            return Precision()
        limits = torch.finfo(dtype)
        # Kernels add halves in float32, but wider types in their own precision, so those errors pile up.
        return Precision(limits.eps * {16: 1, 32: 2**5, 64: 2**16}[limits.bits], limits.tiny)

    @staticmethod
    def of_products(device: torch.device, operation: str = "matmul") -> "Precision":
        """What the backend's settings, such as TF32, make of a float32 "matmul", "conv" or "rnn"."""
        backends = torch.backends
        cuda = backends.cuda if operation == "matmul" else backends.cudnn
        setting = getattr(cuda if device.type == "cuda" else backends.mkldnn, operation).fp32_precision
        return Precision({"tf32": 2.0**-10, "bf16": 2.0**-7}.get(setting, 0.0), torch.finfo().tiny)


class Gap(NamedTuple):
    """A relative difference."""

    overall: float = 0.0  #: of the norms; for integers, the share that differs
    worst: float = 0.0  #: of one element, against its own size plus the typical one

    def widest(self, other: "Gap") -> "Gap":
        return Gap(*map(max, self, other))

    def share_of(self, allowed: "Gap") -> float:
        """Over 1 if this is more than is allowed."""
        shares = zip(self, allowed, strict=True)
        return max(own / most if most else math.inf if own else 0.0 for own, most in shares)


UNLIKE = Gap(math.inf, math.inf)


def allowance(precision: Precision, moved: Gap) -> Gap:
    """`moved` is the most that nudges have moved the expected result."""
    fixed = Gap(2 * precision.unit, 8 * precision.unit)
    return fixed.widest(Gap(*(MARGIN * part for part in moved)))


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _chunks(*tensors: Tensor) -> Iterator[list[Tensor]]:
    flat = [(torch.view_as_real(t.resolve_conj()) if t.is_complex() else t).reshape(-1) for t in tensors]
    size = CUDA_CHUNK if flat[0].is_cuda else CHUNK
    for parts in zip(*(tensor.split(size) for tensor in flat), strict=True):
        yield [part.double() for part in parts]


def gap_between(got: Tensor, want: Tensor, precision: Precision, nonfinite: str = "same") -> Gap:
    """For plain tensors of one form.

    NaNs and infinities must be the "same", or only "alike" in not being finite, or are "ignored".
    """
    got, want = got.detach(), want.detach()
    if not want.numel() or got.equal(want):
        return Gap()
    if not is_inexact(want):
        return Gap(int((got != want).sum()) / want.numel())
    floor = max(precision.floor, torch.finfo(want.dtype).tiny)
    # A mask's "minus infinity" would make all else look small.
    huge = torch.finfo(want.dtype).max / 4
    peak, logs, count = floor, 0.0, 0
    for (wanted,) in _chunks(want):
        sizes = wanted.abs().where(wanted.abs() < huge, 0)
        peak = max(peak, float(sizes.max()))
        logs += float(sizes.where(sizes > 0, 1).log().sum())
        count += int((sizes > 0).sum())
    typical = max(math.exp(logs / count) if count else 0.0, floor)

    errors, squares, worst = 0.0, 0.0, 0.0
    for found, wanted in _chunks(got, want):
        finite = found.isfinite() & wanted.isfinite()
        fits = finite | (found == wanted) | (found.isnan() & wanted.isnan())
        if nonfinite == "alike":
            fits |= ~(found.isfinite() | wanted.isfinite())
        if nonfinite != "ignored" and not fits.all():
            return UNLIKE
        error, sizes = (found - wanted).abs().where(finite, 0), wanted.abs().where(finite, 0)
        worst = max(worst, float((error / (sizes + typical)).max()))
        errors += float((error.where(sizes < huge, 0) / peak).clamp_max(LARGEST).square().sum())
        squares += float((sizes.where(sizes < huge, 0) / peak).square().sum())
    scale = math.sqrt(squares + want.numel() * (floor / peak) ** 2)
    return Gap(min(math.sqrt(errors) / scale, LARGEST), min(worst, LARGEST))


def nudge(tensor: Tensor, precision: Precision, seed: int, sizes: Tensor | None = None) -> None:
    """Moves each element of a plain, dense tensor by a rounding error of its own size, or of `sizes`.

    Ranks that pass the same get the same. Tensors of whole numbers, such as masks, are exact and stay.
    """
    if not is_inexact(tensor) or tensor.itemsize == 1:
        return
    values = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    if values.equal(values.round()):
        return
    generator = torch.Generator(values.device).manual_seed(abs(seed))
    unit = max(precision, Precision.of(values.dtype)).unit
    noise = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    noise.uniform_(-unit, unit, generator=generator)
    noise.mul_(values if sizes is None or tensor.is_complex() else sizes).mul_(math.copysign(1, seed))
    values.copy_(noise.add_(values).where(noise.isfinite(), values))


def coarsest(tensors: Iterable[Tensor]) -> Precision:
    """Of a computation on these."""
    found = Precision()
    for tensor in tensors:
        found = max(found, Precision.of(tensor.dtype))
        if tensor.dtype == torch.float32:
            found = max(found, Precision.of_products(tensor.device))
    return found
