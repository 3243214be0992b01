"""Comparing a compiled model with the same model on one device."""

import contextlib
import copy
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import shardwright as sw
from shardwright._compat import compiling
from shardwright._compile import inductor
from support import assert_same


class MLP(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(6, 16), nn.Linear(16, 6), activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


MLP_PLAN = {"up.*": "S0", "down.weight": "S1"}


def pair(model, mesh, plan=None, **options):
    """The model on one device, and a compiled copy on the mesh."""
    model = model.to(mesh.device_type)
    return model, sw.compile(sw.parallelize(copy.deepcopy(model), mesh, plan), **options)


def same_step(reference, compiled, *args, placements=None, mesh=None, tolerance=None):
    """Compares results, gradients, buffers and the generator after one forward and backward."""
    outcomes, seed = [], int(torch.randint(1000, ()))
    sharded = [sw.shard(x, mesh, placements) for x in args] if placements else args
    for model, inputs in ((reference, args), (compiled, sharded)):
        torch.manual_seed(seed)
        model.zero_grad()
        results = tree_leaves(model(*inputs))
        if results[0].requires_grad:
            sum(result.float().sin().sum() for result in results).backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        outcomes.append([*results, *gradients, *model.buffers(), torch.rand(2)])
    for k, (want, got) in enumerate(zip(*outcomes, strict=True)):
        assert_same(got, want, f"value {k}", tolerance)


@contextlib.contextmanager
def graphs_of_torch_compile():
    """Yields the code of Dynamo's graphs. They are partitioned, but Inductor's slow kernels are left out."""
    codes, partitioned = [], compiling.partitioned
    torch.compiler.reset()
    with (
        patch.object(
            compiling, "partitioned", lambda g, *rest: codes.append(g.code) or partitioned(g, *rest)
        ),
        patch.object(inductor.InductorStep, "_part", lambda own, _, back: lambda t: own.step.run(t, back)),
    ):
        yield codes


def forward_part(compiled):
    return sw.graphs(compiled)[-1].split("\nreturn")[0]
