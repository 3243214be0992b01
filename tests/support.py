"""Comparing a program on sharded tensors with the same program on one device."""

import json
import math
import os
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import shardwright as sw


class Outcome(NamedTuple):
    results: list
    forward: sw.Traffic
    backward: sw.Traffic


def cases(name):
    loaded = json.loads((Path(__file__).parent / "cases" / f"{name}.json").read_text())
    return pytest.mark.parametrize("case", loaded, ids=[case["id"] for case in loaded])


def program_of(case):
    """The case's text as a function of its inputs x0, x1 and so on."""
    scope = {"torch": torch, "F": torch.nn.functional}
    names = ", ".join(f"x{k}" for k in range(len(case["inputs"])))
    exec(f"def program({names}):\n" + textwrap.indent(case["program"], "    "), scope)
    return scope["program"]


def strict():
    """Makes the fallback an error until the test ends."""
    os.environ["SHARDWRIGHT_STRICT"] = "1"


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same(got, want, what="value", tolerance=None):
    got = sw.full(got.detach())
    if tolerance is None:
        tolerance = {2: 3e-2, 4: 1e-4}.get(want.dtype.itemsize // (1 + want.is_complex()), 1e-9)
    if not (want.is_floating_point() or want.is_complex()):
        tolerance = 0
    scale = want.detach().abs().nan_to_num(0, 0).max().item() if tolerance and want.numel() else 0
    limits = {"rtol": tolerance, "atol": tolerance * max(1, scale / 10)}
    torch.testing.assert_close(got, want.detach(), **limits, equal_nan=True, msg=f"{what}: ".__add__)


def private_shard(tensor, mesh, placements):
    """Spoils what this rank does not own, so that a result cannot be right by reading it."""
    if "P" in placements:
        return sw.shard(tensor, mesh, placements)
    spoilt = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0)
    own = sw.local_slices(tensor.shape, mesh, placements)
    spoilt[own] = tensor[own]
    return sw.shard(spoilt, mesh, placements)


def check(program, mesh, *operands, grad=True, tolerance=None):
    """Each operand is a tensor and its placements, or None for a plain one."""
    plain = [tensor.detach().to(mesh.device_type, copy=True) for tensor, _ in operands]
    sharded = [
        tensor.clone() if placements is None else private_shard(tensor, mesh, placements)
        for tensor, (_, placements) in zip(plain, operands, strict=True)
    ]
    for tensor in plain + sharded:
        tensor.requires_grad_(grad and (tensor.is_floating_point() or tensor.is_complex()))

    def run(inputs):
        torch.manual_seed(1)
        return tree_leaves(program(*inputs))

    expected = run(plain)
    with sw.traffic() as forward:
        results = run(sharded)
    # Reading a pending result settles it, so read copies.
    for k, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert_same(got.detach().clone(), want, f"result {k}", tolerance)

    roots = [k for k, want in enumerate(expected) if want.requires_grad] if grad else []
    seeds = [torch.randn_like(expected[k]) for k in roots]
    laid_out = [torch.zeros_like(results[k]).add_(seed) for k, seed in zip(roots, seeds, strict=True)]
    with sw.traffic() as backward:
        if roots:
            torch.autograd.backward([expected[k] for k in roots], seeds)
            torch.autograd.backward([results[k] for k in roots], laid_out)
    for k, (got, want) in enumerate(zip(sharded, plain, strict=True)):
        if want.grad is not None:
            assert_same(got.grad, want.grad, f"gradient {k}", tolerance)
            assert sw.local(got.grad).shape == sw.local(got).shape, f"gradient {k} has another layout"
    return Outcome(results, forward, backward)
