"""Editing a plan's stages, and comparing sw.step with one device."""

import copy
import warnings

import torch
from plans import mesh_of
from torch import nn

import shardwright as sw
from support import assert_same


class Chain(nn.Module):
    """`program` is its forward."""

    def __init__(self, program, block=lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())):
        super().__init__()
        self.program, self.stem, self.head = program, nn.Linear(4, 4), nn.Linear(4, 4)
        self.blocks = nn.ModuleList(block() for _ in range(4))

    def forward(self, x, extra=None):
        return self.program(self, x, extra)

    def through(self, x, blocks=range(4)):
        for k in blocks:
            x = self.blocks[k](x)
        return x

    def loss(self, x):
        return self.head(x).square().mean()


def stages_of(plan):
    return [block["stage"] for block in plan.to_dict()["blocks"]]


def restaged(plan, stages, **changes):
    document = plan.to_dict() | changes
    for block, stage in zip(document["blocks"], stages, strict=True):
        block["stage"] = stage
    return sw.Plan(document)


def staged(mesh, model, args=(), kwargs=None, stages=None, schedule="1f1b", **options):
    """The model on a pipeline of two ranks, or on `mesh` if it has one, and a copy for one device."""
    mesh = mesh if "pp" in mesh.mesh_dim_names else mesh_of(mesh.device_type, pp=2)
    plan = sw.plan(model, mesh, args, kwargs, **{"micro_batches": 2} | options)
    reference = copy.deepcopy(model.to(mesh.device_type))
    plan = restaged(plan, stages or stages_of(plan), schedule=schedule)
    return sw.parallelize(model, mesh, plan), reference


def assert_steps_alike(model, reference, args=(), kwargs=None, uncut=None, own=lambda t: t):
    """`uncut` is part of the warning that the step must give. It must give no other."""
    device = next(reference.parameters()).device
    args = [t.to(device) for t in args]
    kwargs = {name: t.to(device) for name, t in (kwargs or {}).items()}
    want = reference(*args, **kwargs)
    (want := getattr(want, "loss", want)).backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = sw.step(model, *map(own, args), **kwargs)
    said = [text for warning in caught if "sw.step" in (text := str(warning.message)) or "stages" in text]
    assert bool(said) == bool(uncut) and all(uncut in text for text in said), said
    assert_same(got, want, "loss")
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_same(ours.grad, theirs.grad, name, 1e-4 if want.dtype == torch.float32 else None)
