"""Where one device's own answer is an accident. test_accidents.py shows each kind with plain tensors.

A program that differs is run again on one device, with each accident decided in other ways. An element of a
result is excused only if that changes it.
"""

import math
import re

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fuzz.comparing import mismatches
from fuzz.running import attempt

NON_FINITE = [math.nan, math.inf, -math.inf]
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


class UnwrittenMemory(OtherFormulas):
    """Circular padding reads its own unwritten result if cropping leaves less than it must repeat."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        if name == "new_empty":
            result.fill_(self.value if result.is_floating_point() or result.is_complex() else self.value > 0)
        return result


class KindOfNonFinite(OtherFormulas):
    """Such a kernel's result is not finite either way, but may be NaN or an infinity."""

    def run(self, operator, name, args, kwargs):
        results = operator(*args, **kwargs)
        for result in tree_leaves(results) if REARRANGED.fullmatch(name) else ():
            if result is not None:
                result.masked_fill_(~result.isfinite(), self.value)
        return results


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
    for decision in (OtherFormulas(), DenseGradient()):
        if other := arrays_under(decision, program):
            still = differing(other, got, tolerance)
            left = {name: where & still[name] for name, where in left.items() if name in still}
        if not any(map(np.any, left.values())):
            return type(decision).__name__
    usual = arrays_under(OtherFormulas(), program)
    decisions = [
        *map(UnwrittenMemory, [0.75, -1e6, math.nan]),
        *map(KindOfNonFinite, NON_FINITE),
        *map(UndefinedScores, [*NON_FINITE, 0.0, 0.75, -1e6]),
    ]
    for decision in decisions if usual else ():
        other = arrays_under(decision, program) or usual
        for name, where in differing(usual, other, tolerance).items():
            if name in left and where is not True:
                left[name] = left[name] & ~(where & (np.isfinite(got[name]) == np.isfinite(other[name])))
        if not any(map(np.any, left.values())):
            return type(decision).__name__
    return None


def refuses_an_accident(program, error):
    """Whether the ranks refuse a padding that has only unwritten memory to repeat, on one device too."""
    if "nothing to repeat" not in error:
        return False
    statements = max(k for k, text in enumerate(program["lines"], 1) if "circular" in text)
    made = [text.split(" =")[0] for text in program["lines"] if "circular" in text]
    padding = program | {"lines": program["lines"][:statements], "outs": made, "backward": None}
    first, second = (arrays_under(UnwrittenMemory(value), padding) for value in (0.0, 5.0))
    return bool(differing(first, second, 1e-8))
