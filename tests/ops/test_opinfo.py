"""PyTorch's own samples of its operators (OpInfo), with every operand split, beside one device.

A seeded sample of the operators runs by default, and all of them with --all-operators.
"""

import copy
import functools
import itertools
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwright as sw
from support import assert_same, private_shard

# Importing the database takes seconds and changes torch's global settings. So only ranks of a pool of their
# own do it, and a test takes a part of the list, not an operator by its name.
POOL = "opinfo"
PARTS = 32
SAMPLED = 120
SAMPLES_PER_OPERATOR = 3
LEAST_OPERATORS = 600
# An operator whose samples are all too small to split, or invalid on one device, proves nothing.
LEAST_SHARE_RUN = 0.8
# Their results hold uninitialised memory or are sparse, or they run only on CUDA.
LEFT_OUT = ("empty", "resize", "sparse", "jiterator")

pytestmark = [
    pytest.mark.cpu_only,
    # The samples include deprecated forms, and operators that have no rule.
    pytest.mark.filterwarnings("ignore"),
]


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    found = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    found = [op for op in found if not any(word in op.name for word in LEFT_OUT)]
    assert len(found) >= LEAST_OPERATORS
    return sorted(found, key=lambda op: op.full_name)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def samples_of(op):
    dtype = torch.float64 if torch.float64 in op.supported_dtypes("cpu") else torch.float32
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd)
    sized = [s for s in itertools.islice(samples, 100) if any(t.numel() > 1 for t in tensors_in(s.input))]
    return random.Random(op.full_name).sample(sized, min(len(sized), SAMPLES_PER_OPERATOR))


def evaluate(op, sample, convert):
    """The results, and the gradients of their sum under fixed random weights."""

    def fresh(tensor):
        return convert(tensor.detach().clone()).requires_grad_(tensor.requires_grad)

    first, args, kwargs = operands = tree_map_only(
        torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs)
    )
    leaves = [tensor for tensor in tensors_in(operands) if tensor.requires_grad]
    torch.manual_seed(0)
    outcome = tree_leaves(op(first, *args, **kwargs))
    results = [
        value if torch.is_tensor(value) else torch.tensor(value) for value in outcome if is_data(value)
    ]
    roots = [result for result in results if result.requires_grad]
    if not (roots and leaves):
        return results, []
    generator = torch.Generator().manual_seed(7)
    weights = [torch.randn(root.shape, generator=generator).to(root.dtype) for root in roots]
    return results, torch.autograd.grad(roots, leaves, weights, materialize_grads=True)


def is_data(value):
    return torch.is_tensor(value) or isinstance(value, bool | int | float | complex)


def compare(op, mesh):
    """Returns how many cases ran. Raises for the first that differs from one device."""

    def split(dim, tensor):
        return private_shard(tensor, mesh, f"S{dim % tensor.dim()}" if tensor.dim() else "R")

    cases = 0
    for sample in samples_of(op):
        try:
            expected = evaluate(op, sample, lambda tensor: tensor)
        except (RuntimeError, ValueError, TypeError):
            continue
        for dim in (0, -1):
            found = evaluate(op, sample, functools.partial(split, dim))
            # All are gathered first, so that a rank that raises leaves no other waiting.
            found = [[sw.full(tensor.detach()) for tensor in tensors] for tensors in found]
            for kind, values, wanted in zip(("result", "gradient"), found, expected, strict=True):
                for k, (got, want) in enumerate(zip(values, wanted, strict=True)):
                    what = f"{kind} {k}, split along dim {dim}, of {sample.summary()}"
                    assert_same(got, want, what, 1e-7 if want.dtype.to_real().itemsize == 8 else None)
            cases += 1
    return cases


def sweep(chosen, mesh):
    wrong, ran = [], 0
    for op in chosen:
        try:
            ran += compare(op, mesh) > 0
        except AssertionError as error:
            wrong.append(f"{op.full_name}: {error}")
        except Exception as error:
            raise AssertionError("\n".join([*wrong, f"{op.full_name} raised"])) from error
    assert not wrong, "\n".join(wrong)
    assert chosen and ran >= LEAST_SHARE_RUN * len(chosen), f"only {ran} of {len(chosen)} operators ran"


# The samples' commonest sizes are 5, 10 and 20, so pieces are even and uneven. On three ranks more are empty.
@pytest.mark.mesh((2,), pool=POOL)
def test_a_sample_of_the_operators(mesh):
    sweep(random.Random(0).sample(operators(), SAMPLED), mesh)


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.mesh((2,), (3,), pool=POOL)
def test_all_operators(mesh, part):
    sweep(operators()[part::PARTS], mesh)


@pytest.mark.mesh((2,), pool=POOL)
def test_the_sweep_can_fail(mesh):
    (sine,) = (op for op in operators() if op.full_name == "sin")

    def wrong(function):
        def choose(x):
            return function(x) if sw.is_sharded(x) else x.sin()

        return copy_with(sine, op=choose)

    def invalid(_):
        raise RuntimeError("not even on one device")

    with pytest.raises(AssertionError, match="sin: result 0"):
        sweep([wrong(lambda x: x.sin() * (1 + 1e-5))], mesh)
    with pytest.raises(AssertionError, match="sin: gradient 0"):
        sweep([wrong(lambda x: x.sin().detach() + x - x.detach())], mesh)
    with pytest.raises(AssertionError, match="sin raised"):
        sweep([wrong(invalid)], mesh)
    with pytest.raises(AssertionError, match="only 1 of 2"):
        sweep([sine, copy_with(sine, op=invalid)], mesh)


def copy_with(original, **changes):
    result = copy.copy(original)
    vars(result).update(changes)
    return result
