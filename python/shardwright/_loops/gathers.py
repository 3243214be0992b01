"""What a loop's own gathers and sums mean once every rank has the whole batch's results.

A sharded tensor is whole already, and so is a value that all ranks have alike, such as a count of rows. Each
counts once. Only values that differ between the ranks are gathered from each.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.errors import InputError
from .._core.job import Job
from .._core.tensors import full, is_ours
from .._core.walker import map_tensors, tensors_in
from .feeding import feedings

Method = Callable[..., Any]
#: Values this close, as a share of their size, count as one that all ranks have.
ROUNDING = 1e-6


#: For each Trainer that is running: whether its model is parallelized. If so, nothing is any rank's own.
_trainers: list[bool] = []


@contextlib.contextmanager
def in_trainer(is_parallelized: bool) -> Iterator[None]:
    _trainers.append(is_parallelized)
    try:
        yield
    finally:
        _trainers.pop()


def _has_whole_results() -> bool:
    return _trainers[-1] if _trainers else bool(feedings)


def of_ranks(tensor: Tensor, tracks: bool = False) -> Tensor:
    """Stacks what each rank has along a new dim, which has one entry if that is the same on all."""
    tensor = tensor if tracks else tensor.detach()
    if is_ours(tensor) or any(_trainers[-1:]) or not dist.is_initialized():
        return full(tensor)[None]
    parts = [torch.empty_like(own := tensor.detach().contiguous()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    stack = torch.stack(parts)
    alike = _are_alike(stack)
    if tracks and not alike:
        raise InputError(
            "the ranks gather different plain tensors with gradients, but all must compute one loss. "
            "Join them with sw.from_local."
        )
    return tensor[None] if alike else stack


def _are_alike(stack: Tensor) -> bool:
    """On a GPU, kernels that add with atomics leave replicas a rounding apart."""
    if not stack.is_floating_point():
        return bool((stack == stack[:1]).all())
    rtol = 0 if stack.is_cpu else max(torch.finfo(stack.dtype).eps, ROUNDING)
    return torch.allclose(stack, stack[:1], rtol=rtol, atol=0, equal_nan=True)


def reduced(tensor: Tensor, how: object) -> Tensor:
    """`how` is a name such as "mean", or a ReduceOp."""
    stack, name = of_ranks(tensor), str(how).rpartition(".")[2].lower()
    if len(stack) == 1:
        return stack[0].clone()
    if name in ("mean", "avg"):
        return stack.sum(0) / len(stack)
    return {"max": stack.amax, "min": stack.amin, "product": stack.prod}.get(name, stack.sum)(0)  # type: ignore[no-any-return, operator]


def gather(original: Method, value: Any) -> Any:
    if not (_has_whole_results() or any(map(is_ours, tensors_in(value)))):
        return original(value)
    if not _has_whole_results():  # The plain tensors are the ranks' own.
        return map_tensors(lambda t: torch.atleast_1d(full(t)) if is_ours(t) else original(t), value)
    return map_tensors(lambda tensor: of_ranks(torch.atleast_1d(tensor)).flatten(0, 1), value)


def gather_objects(original: Method, value: Any) -> Any:
    if not _has_whole_results():
        return original(value)
    whole = map_tensors(full, value)
    if any(_trainers[-1:]):
        return whole
    comparable = map_tensors(Tensor.tolist, whole)
    return whole if len(set(Job("gather_object").gather(repr(comparable)))) == 1 else original(whole)


def reduce(original: Method, value: Any, reduction: str = "mean", *args: Any, **kwargs: Any) -> Any:
    if not _has_whole_results():
        return original(value, reduction, *args, **kwargs)
    return map_tensors(lambda tensor: reduced(tensor, reduction), value)


def sync_metric(original: Method, metric: Any, /, *args: Any, **kwargs: Any) -> None:
    """For torchmetrics. A metric that has seen the whole batch is the same on all ranks."""
    syncs = [*args[2:], kwargs.get("should_sync", True)][0]
    if not (_has_whole_results() and syncs and _is_whole(tensors_in(metric.metric_state))):
        original(metric, *args, **kwargs)


def _is_whole(states: list[Tensor]) -> bool:
    if any(_trainers[-1:]) or any(map(is_ours, states)):
        return True
    first, *others = Job("a metric").gather([state.double().nan_to_num().sum().item() for state in states])
    return all(
        len(own) == len(first)
        and all(math.isclose(a, b, rel_tol=ROUNDING) for a, b in zip(own, first, strict=True))
        for own in others
    )
