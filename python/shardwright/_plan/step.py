"""One training step under any plan."""

import torch
from torch import Tensor, nn

from .._core.tensors import full
from .._model.arguments import micro_batch, require_loss
from .._model.state import ParallelState


def step(model: nn.Module, /, *args: object, **kwargs: object) -> Tensor:
    """Runs forward and backward, in the plan's micro-batches and pipeline stages. Every rank must call this.

    It adds the loss's gradient to the parameters'. Under `torch.no_grad()` it only computes the loss.

    Args:
        model: It must return its loss: alone, first in a tuple, or as `loss`.
        *args: The model's arguments. Micro-batches cut dim 0 of the first tensor, and of each that is as
            long.
        **kwargs: Its keyword arguments, cut alike.

    Returns:
        The mean of the micro-batches' losses, as a plain tensor on every rank.
    """
    state = ParallelState.of(model)
    count = state.spec.micro_batches if state else 1
    batches = [micro_batch((args, kwargs), k, count) for k in range(count)]
    if state and state.pipeline and torch.is_grad_enabled():
        return state.pipeline.step(model, state, batches)
    losses = []
    for own_args, own_kwargs in batches:
        loss = require_loss(model(*own_args, **own_kwargs)) / count
        if torch.is_grad_enabled():
            loss.backward()
        losses.append(full(loss.detach()))
    return sum(losses[1:], losses[0])
