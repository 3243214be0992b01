"""Where one device's own answer is an accident. test_accidents.py shows each kind with plain tensors.

A program that differs is run again on one device, with each accident decided in other ways. An element of a
result is excused only if that changes it.
"""

import math
import re

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fuzz.comparing import mismatches
from fuzz.programs import mentions
from fuzz.running import attempt

NON_FINITE = [math.nan, math.inf, -math.inf]
SUMS = ("mm", "bmm", "addmm", "sum", "mean", "var", "std", "linalg_vector_norm")
NORMS = ("native_layer_norm", "native_group_norm", "native_batch_norm")
SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter")
ERRORS = np.random.default_rng(0)
# In these kernels the arrangement of the formula decides whether infinities cancel, or meet a zero.
REARRANGED = re.compile(r"native_(layer|group|batch)_norm.*|convolution.*|upsample_.*linear.*")


class OtherFormulas(TorchDispatchMode):
    """Under any such mode, PyTorch takes the backward formulas that it has for tensor subclasses."""

    def __init__(self, value=None):
        super().__init__()
        self.value = value

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.run(operator, operator.overloadpacket.__name__, args, kwargs or {})

    def run(self, operator, name, args, kwargs):
        return operator(*args, **kwargs)


class DenseGradient(OtherFormulas):
    """The CPU's batch norm misreads its gradient if a dim of size 1 leaves the input's order in doubt."""

    def run(self, operator, name, args, kwargs):
        if name == "native_batch_norm_backward":
            args = [x.clone(memory_format=torch.contiguous_format) for x in args[:2]] + list(args[2:])
        return operator(*args, **kwargs)


class OtherRounding(OtherFormulas):
    """Sums that are equal on paper may come out equal or not, and so tie or not. The value is their error."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        own = result[0] if name in NORMS else result
        if name in SUMS + NORMS and (own.is_floating_point() or own.is_complex()):
            errors = torch.from_numpy(ERRORS.standard_normal(own.shape or (1,))).view(own.shape)
            own.mul_(1 + self.value * errors)
        return result


class CancelledSums(OtherFormulas):
    """A sum that is zero on paper may come out as zero or not."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        if name in SUMS and result.is_floating_point():
            result.masked_fill_(result.abs() < 1e-14, 0)
        return result


class InexactMean(OtherFormulas):
    """The deviation of equal numbers is zero or not, by the kernel that their tensor's shape selects."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        return result.masked_fill_(result == 0, 1e-16) if name == "std" else result


class OtherBranch(OtherFormulas):
    """Where two terms are equally large, rounding decides which of their sum's logarithms comes out."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        is_complex = name == "logcumsumexp" and result.is_complex()
        return result.add_(self.value * 2j * math.pi) if is_complex else result


class UnwrittenMemory(OtherFormulas):
    """Circular padding reads its own unwritten result if cropping leaves less than it must repeat.

    It then copies between overlapping slices, so the kernel's order decides what is written by that time.
    """

    def run(self, operator, name, args, kwargs):
        if name == "copy_":
            args = [args[0], args[1].clone(), *args[2:]]
        result = operator(*args, **kwargs)
        if name == "new_empty":
            result.fill_(self.value if result.is_floating_point() or result.is_complex() else self.value > 0)
        return result


class OwnStorage(OtherFormulas):
    """slice_scatter and its kin copy their operand's whole storage, and an empty out= grows into its base."""

    def run(self, operator, name, args, kwargs):
        if (out := kwargs.get("out")) is not None and out.numel() == 0:
            out.set_()
        result = operator(*args, **kwargs)
        return result.clone() if name in SCATTERS else result


class OwnGradients(OtherFormulas):
    """A real scalar's .grad may be a view of a complex one's, so that a second backward adds to it twice."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        in_backward = torch._C._current_graph_task_id() >= 0
        return result.clone() if in_backward and name == "view_as_real" else result


class OwnElements(OtherFormulas):
    """slice_scatter and its kin keep their operand's strides, even where its elements overlap. And the CPU's
    median reads an expanded dim as if it were dense."""

    def run(self, operator, name, args, kwargs):
        if name in (*SCATTERS, "median", "nanmedian"):
            args = [args[0].clone(), *args[1:]]
        return operator(*args, **kwargs)


class ExhaustedClasses(OtherFormulas):
    """Asked for more classes than can be drawn, multinomial fills up with any of probability zero."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        if name == "multinomial":
            result.masked_fill_(args[0].gather(-1, result) == 0, self.value % args[0].size(-1))
        return result


class ReplayedViews(OtherFormulas):
    """After a write to its base, as_strided of a view may or may not pass gradients outside that view."""

    def __enter__(self):
        self.replaying = torch.autograd._force_original_view_tracking(True)
        self.replaying.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        self.replaying.__exit__(*error)
        return super().__exit__(*error)


class UnfusedAttention(OtherFormulas):
    """Only fused attention reads its result in backward, and so sees a write to it through .data."""

    def __enter__(self):
        self.unfused = sdpa_kernel(SDPBackend.MATH)
        self.unfused.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        self.unfused.__exit__(*error)
        return super().__exit__(*error)


class SignOfZero(OtherFormulas):
    """Whether a zero that has gone through a sum is negative depends on the kernel that adds."""

    def run(self, operator, name, args, kwargs):
        if name in ("atan2", "div", "reciprocal", "rsqrt", "copysign", "signbit"):
            floats = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in args]
            args = [x.masked_fill(x == 0, self.value) if f else x for x, f in zip(args, floats, strict=True)]
        return operator(*args, **kwargs)


class ZeroTimesInfinity(OtherFormulas):
    """A NaN may come only from padding, or from an interpolation's weight of zero, which others leave out."""

    def run(self, operator, name, args, kwargs):
        results = operator(*args, **kwargs)
        pads = name.startswith("convolution") and any(args[4 if name == "convolution" else 5])
        if pads or re.match("upsample_.*linear", name):
            for result in filter(torch.is_tensor, tree_leaves(results)):
                result.masked_fill_(result.isnan(), self.value)
        return results


class KindOfNonFinite(OtherFormulas):
    """Such a kernel's result is not finite either way, but may be NaN or an infinity.

    A whole number as the value is a seed, which picks a kind for each element.
    """

    def run(self, operator, name, args, kwargs):
        results = operator(*args, **kwargs)
        statistics = args[3:5] if name == "native_batch_norm" and args[5] else ()
        for result in tree_leaves((results, statistics)) if REARRANGED.fullmatch(name) else ():
            if result is not None:
                result.copy_(result.where(result.isfinite(), self.kinds_for(result)))
        return results

    def kinds_for(self, result):
        if isinstance(self.value, float):
            return self.value
        picks = torch.randint(2, result.shape, generator=torch.Generator().manual_seed(self.value))
        return (picks - 0.5) * math.inf


class UndefinedScores(OtherFormulas):
    """Fused attention turns scores of NaN or plus infinity into NaN or not, by their place among the keys.

    It also multiplies an infinite value by a weight of zero only in the blocks that it visits.
    """

    def run(self, operator, name, args, kwargs):
        results = operator(*args, **kwargs)
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            query, key = args[:2]
            scores = query @ key.repeat_interleave(query.size(1) // key.size(1), 1).mT
            scores = scores if kwargs.get("attn_mask") is None else scores + kwargs["attn_mask"]
            undefined = (scores.isnan() | scores.isposinf()).any(-1, keepdim=True)
            results[0].masked_fill_(undefined | ~results[0].isfinite(), self.value)
        elif name == "_scaled_dot_product_flash_attention_for_cpu_backward":
            groups = args[2].shape[:2]
            finite = torch.stack([x.reshape(*groups, -1).isfinite().all(-1) for x in args[:5]]).all(0)
            finite &= not self.spoils(kwargs.get("attn_mask"))
            for result in results:
                heads = finite.repeat_interleave(result.size(1) // groups[1], 1)
                result.masked_fill_(~heads[..., None, None], self.value)
        return results

    @staticmethod
    def spoils(mask):
        return mask is not None and bool((mask.isnan() | mask.isposinf()).any())


def differing(expected, got, tolerance):
    """A mask for each array that differs. It is True as a whole for another dtype or shape."""
    return {name: True if where is None else where for name, where in mismatches(expected, got, tolerance)}


def arrays_under(decision, program):
    with decision:
        state, arrays = attempt(program)
    return arrays if state == "ok" else None


def accident_behind(program, expected, got, tolerance):
    """The name of the last accident that it takes to explain all differences, or None."""
    left = differing(expected, got, tolerance)
    if any(where is True for where in left.values()):
        return None
    # These have one other answer, which the ranks must give.
    definite = [OtherFormulas(), DenseGradient(), OwnStorage(), OwnElements(), ReplayedViews()]
    definite += [OwnGradients()] * (program["backward"] == "twice")
    definite += [OtherBranch(1), OtherBranch(-1)] * mentions(program, "logcumsumexp")
    for decision in definite + [UnfusedAttention()] * mentions(program, ".data"):
        if other := arrays_under(decision, program):
            still = differing(other, got, tolerance)
            left = {name: where & still[name] for name, where in left.items() if name in still}
        if not any(map(np.any, left.values())):
            return type(decision).__name__
    usual = arrays_under(OtherFormulas(), program)
    decisions = [
        *map(UnwrittenMemory, [0.75, -1e6, math.nan]),
        *map(SignOfZero, [0.0, -0.0]),
        *map(KindOfNonFinite, [*NON_FINITE, *range(12)]),
        ZeroTimesInfinity(0.75),
        InexactMean(),
        *map(ExhaustedClasses, [0, -1]),
        *map(UndefinedScores, [*NON_FINITE, 0.0, 0.75, -1e6]),
    ]
    for decision in decisions if usual else ():
        other = arrays_under(decision, program) or usual
        for name, where in differing(usual, other, tolerance).items():
            if name in left and where is not True:
                left[name] = left[name] & ~(where & (np.isfinite(got[name]) == np.isfinite(other[name])))
        if not any(map(np.any, left.values())):
            return type(decision).__name__
    # The gradient of an element that repeats unwritten memory goes nowhere.
    lost = all("grad" in name for name, where in left.items() if np.any(where))
    return (
        "UnwrittenMemory" if lost and mentions(program, "circular") and pads_with_unwritten(program) else None
    )


def accident_refused(program, error):
    """The name of the accident without which one device would raise too, or None."""
    if "out of bounds for storage" in error and arrays_under(OwnStorage(), program) is None:
        return "OwnStorage"
    if any(0 in spec["shape"] for spec in program["inputs"]) and not arrays_under(OtherFormulas(), program):
        return "OtherFormulas"
    # A write through .data hides from autograd that backward will read other values than forward made.
    honest = program | {"lines": [text.replace(".data", ".detach()") for text in program["lines"]]}
    if "modified by an inplace" in error and "modified by an inplace" in str(attempt(honest)[1]):
        return "HiddenWrite"
    return "UnwrittenMemory" if "nothing to repeat" in error and pads_with_unwritten(program) else None


def pads_with_unwritten(program):
    statements = max(k for k, text in enumerate(program["lines"], 1) if "circular" in text)
    made = [text.split(" =")[0] for text in program["lines"] if "circular" in text]
    padding = program | {"lines": program["lines"][:statements], "outs": made, "backward": None}
    first, second = (arrays_under(UnwrittenMemory(value), padding) for value in (0.0, 5.0))
    return bool(differing(first, second, 1e-8))
