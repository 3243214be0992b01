"""Where one device's own answer is an accident. test_accidents.py shows each kind with plain tensors.

A program that differs is run again on one device, with each accident decided in other ways. An element of a
result is excused only if that changes it.
"""

import math

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fuzz.comparing import mismatches
from fuzz.running import attempt

OTHER_VALUES = [math.nan, math.inf, -math.inf, 0.0, 0.75, -1e6]
# Kernels in which the arrangement of the formula decides whether infinities cancel, or meet a zero.
REARRANGED = ("native_layer_norm", "native_group_norm", "native_batch_norm")


class Decision(TorchDispatchMode):
    """Under any such mode, PyTorch takes the backward formulas that it has for tensor subclasses."""

    def __init__(self, value=None):
        super().__init__()
        self.value = value

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.run(operator, operator.overloadpacket.__name__, args, kwargs or {})

    def run(self, operator, name, args, kwargs):
        return operator(*args, **kwargs)


class DenseGradient(Decision):
    """The CPU's batch norm misreads its gradient if a dim of size 1 leaves the input's order in doubt."""

    def run(self, operator, name, args, kwargs):
        if name == "native_batch_norm_backward":
            args = [x.clone(memory_format=torch.contiguous_format) for x in args[:2]] + list(args[2:])
        return operator(*args, **kwargs)


class UnwrittenMemory(Decision):
    """Circular padding reads its own unwritten result if cropping leaves less than it must repeat."""

    def run(self, operator, name, args, kwargs):
        result = operator(*args, **kwargs)
        if name == "new_empty":
            result.fill_(self.value if result.is_floating_point() or result.is_complex() else 7)
        return result


class NonFinite(Decision):
    def run(self, operator, name, args, kwargs):
        results = operator(*args, **kwargs)
        if name.startswith(REARRANGED):
            for result in tree_leaves(results):
                if isinstance(result, torch.Tensor):
                    result.masked_fill_(~result.isfinite(), self.value)
        return results


def differing(expected, got, tolerance):
    """A mask for each array that differs. It is True as a whole for another dtype or shape."""
    return {name: True if where is None else where for name, where in mismatches(expected, got, tolerance)}


def outcome_under(decision, program):
    with decision:
        return attempt(program)


def accident_behind(program, expected, got, tolerance):
    """The name of the accident that explains all differences, or None."""
    left = differing(expected, got, tolerance)
    for decision, name in ((Decision(), "formula"), (DenseGradient(), "batch norm")):
        state, other = outcome_under(decision, program)
        if state == "ok":
            still = differing(other, got, tolerance)
            left = {key: where & still[key] for key, where in left.items() if key in still}
        if not any(map(np.any, left.values())):
            return name
    state, usual = outcome_under(Decision(), program)
    for kind, name in ((UnwrittenMemory, "unwritten"), (NonFinite, "non-finite")):
        for value in OTHER_VALUES if state == "ok" else ():
            changed, other = outcome_under(kind(value), program)
            for key, where in differing(usual, other, tolerance).items() if changed == "ok" else ():
                if key in left:
                    left[key] = left[key] & np.logical_not(where)
            if not any(map(np.any, left.values())):
                return name
    return None
