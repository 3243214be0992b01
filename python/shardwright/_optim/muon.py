"""torch.optim.Muon on sharded matrices. Each update goes to one rank, which alone orthogonalises it."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import muon_parts
from .._core.mesh import meshes
from .._core.ops import ops
from .._core.placements import Placements, Split
from .._core.tensors import is_ours
from .._model.moments import laid_out

#: Of the matrices that one rank gets in one exchange, unless a single one has more.
MOST_ELEMENTS = 1 << 27


def step(
    original: Callable[..., None],
    params: list[Tensor],
    grads: list[Tensor],
    bufs: list[Tensor],
    **options: Any,
) -> None:
    ours = [is_ours(p) and p.dim() == 2 and not options["has_complex"] for p in params]
    plain = ([t for t, own in zip(each, ours, strict=True) if not own] for each in (params, grads, bufs))
    original(*plain, **options)
    orthogonalise, adjusted = muon_parts()
    lr, momentum = float(options["lr"]), options["momentum"]
    loads: dict[str, list[int]] = {}
    for run in _runs(params, [k for k, own in enumerate(ours) if own]):
        first = params[run[0]]
        mesh, placements = ops.mesh_of(first), Placements.of(first)
        updates = []
        for k in run:
            bufs[k].lerp_(grads[k], 1 - momentum)
            update = grads[k].lerp(bufs[k], momentum) if options["nesterov"] else bufs[k]
            updates.append(laid_out(update, mesh, placements).bfloat16())
        stack = torch.stack(updates)
        del updates
        owners = _owners(loads.setdefault(mesh, [0] * meshes[mesh].size()), first, len(run))
        by_owner = str(_held_by(owners, meshes[mesh].shape))
        own = ops.local(ops.reshard(stack, by_owner))
        for matrix in own:
            matrix.copy_(
                orthogonalise(matrix, options["ns_coefficients"], options["ns_steps"], options["eps"])
            )
        stack = ops.reshard(ops.from_local(own, mesh, by_owner, stack.shape), ops.placements(stack))
        for k, update in zip(run, stack, strict=True):
            params[k].mul_(1 - lr * options["weight_decay"])
            params[k].add_(update, alpha=-adjusted(lr, options["adjust_lr_fn"], first.shape))


def _work(matrix: Tensor) -> int:
    short, long = sorted(matrix.shape)
    return short * short * (2 * long + short)


def _runs(params: Sequence[Tensor], positions: Sequence[int]) -> Iterator[list[int]]:
    """Matrices that can travel as one tensor, those with the most work first."""
    kinds = collections.defaultdict(list)
    for k in positions:
        kinds[ops.mesh_of(params[k]), params[k].shape, ops.placements(params[k])].append(k)
    for (mesh, shape, _), alike in sorted(kinds.items(), key=lambda kind: -_work(params[kind[1][0]])):
        count = meshes[mesh].size() * max(MOST_ELEMENTS // max(math.prod(shape), 1), 1)
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _owners(loads: list[int], matrix: Tensor, count: int) -> list[int]:
    """No rank gets two more of these than another. Those with the least work so far get the odd ones."""
    ranks = sorted(range(len(loads)), key=loads.__getitem__)
    owners = sorted(itertools.islice(itertools.cycle(ranks), count))
    for rank in owners:
        loads[rank] += _work(matrix)
    return owners


def _held_by(owners: Sequence[int], sizes: Sequence[int]) -> Placements:
    """Of a stack whose k-th matrix is whole on the k-th of these ranks."""
    return Placements(
        Split(0, runs=tuple((1, rank // math.prod(sizes[a + 1 :]) % sizes[a]) for rank in owners))
        for a in range(len(sizes))
    )
