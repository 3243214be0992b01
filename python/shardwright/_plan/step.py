"""One training step under any plan."""

import contextlib
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._core.errors import PREFIX
from .._core.tensors import full
from .._core.walker import map_tensors
from .._model.arguments import Arguments, require_loss
from .._model.blocks import forward_replaced
from .._model.state import ParallelState, compiled_parts, uncompiled
from .micro.cutting import UNMATCHED, Cutting, cutting_for, forget_trials, warn_uncut
from .micro.sums import Sums
from .pipeline.cargo import Uncarried
from .wrappers import called_through, has_parts, planned_within

Loss = TypeVar("Loss", Tensor, Tensor | None)


def step(model: nn.Module, /, *args: object, **kwargs: object) -> Tensor:
    """Runs forward and backward, in the plan's micro-batches and pipeline stages. Every rank must call this.

    It adds to the parameters' gradients what one device would for the whole batch, however the loss weighs
    the rows. Under `torch.no_grad()` it only computes the loss. A model whose rows interact, as under batch
    norm in training, runs uncut, with a warning that names the operator. A step that raises leaves the
    parameters' gradients as they were.

    Args:
        model: It must return its loss: alone, first in a tuple, or as `loss`.
        *args: The model's arguments, with any number of rows. Dim 0 of the first tensor counts the rows, and
            micro-batches cut each tensor that has them in its dim 0.
        **kwargs: Its keyword arguments, cut alike.

    Returns:
        The whole batch's loss, as a plain tensor on every rank.

    Raises:
        InputError: If an argument describes the whole batch but cannot be cut, as offsets of documents do.
    """
    if inner := planned_within(model, (args, kwargs)):
        with called_through(inner, model):
            return _planned(inner, args, kwargs)
    return _planned(model, args, kwargs)


def _planned(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor:
    state = ParallelState.of(model)
    if state is None or not has_parts(state):
        return _at_once(model, (args, kwargs))
    arguments = state.prepare(uncompiled(model), args, kwargs)
    cause = "the model computes its loss in another way than it does for a few of the rows"
    try:
        # A model that has left the path of its trial gets another, and then runs uncut.
        for attempt in range(3):
            cutting = cutting_for(uncompiled(model), state, arguments, afresh=attempt == 1)
            if attempt == 2:
                warn_uncut(cause)
            try:
                if (loss := _attempt(model, state, arguments, cutting, attempt)) is not None:
                    return loss
            except (ValueError, RuntimeError) as error:
                # The model finds that a micro-batch has too few or too many images for its tokens.
                if attempt == 2 or not cutting.findings.packed or isinstance(error, torch.OutOfMemoryError):
                    raise
                cause = UNMATCHED
    except BaseException:
        forget_trials(state)  # Bad data may have spoilt the trial.
        raise
    raise AssertionError("an uncut batch has no trial to stray from")


def _attempt(
    model: nn.Module, state: ParallelState, arguments: Arguments, cutting: Cutting, attempt: int
) -> Tensor | None:
    """None, and no gradient, if the model does not run as it did in the trial."""
    # What made an input may take only one backward pass, and only of a whole step.
    leaves: dict[Tensor, Tensor] = {}
    detached = map_tensors(
        lambda t: leaves.setdefault(t, t.detach().requires_grad_()) if t.requires_grad else t, arguments
    )
    pieces = cutting.pieces(state, detached) if attempt < 2 else [detached]
    staged = state.pipeline if torch.is_grad_enabled() else None
    loss = None
    if staged and not cutting.obstacles:
        try:
            loss = staged.step(model, state, pieces, cutting.findings)
        except Uncarried as obstacle:
            if attempt:  # At first the trial may only be out of date.
                cutting.obstacles.append(str(obstacle))
    if staged and cutting.obstacles:
        cause = cutting.obstacles[0]
        warnings.warn(
            f"{PREFIX}the pipeline's stages take turns, without overlap, because {cause}.", stacklevel=1
        )
    if not staged or cutting.obstacles:
        loss = (
            _at_once(model, pieces[0])
            if len(pieces) == 1
            else _all_or_nothing(model, lambda: _in_turn(model, cutting, pieces))
        )
    if loss is None:
        return None
    if reached := {tensor: leaf.grad for tensor, leaf in leaves.items() if leaf.grad is not None}:
        torch.autograd.backward(list(reached), list(reached.values()))
    return loss


def _at_once(model: nn.Module, arguments: Arguments) -> Tensor:
    loss = require_loss(model(*arguments[0], **arguments[1]))
    return _all_or_nothing(model, lambda: _backward(loss, 1))


def _all_or_nothing(model: nn.Module, run: Callable[[], Loss]) -> Loss:
    """If `run` raises or returns None, the gradients stay as they were.

    Backward adds to the earlier ones themselves, so their sums over the ranks still wait for the last step.
    """
    earlier = (
        {parameter: parameter.grad for parameter in model.parameters()} if torch.is_grad_enabled() else {}
    )
    copies = {own: gradient.detach().clone() for own, gradient in earlier.items() if gradient is not None}
    loss = None
    try:
        loss = run()
    finally:
        if loss is None:
            with torch.no_grad():
                for parameter, gradient in earlier.items():
                    parameter.grad = None if gradient is None else gradient.copy_(copies[parameter])
    return loss


def _in_turn(model: nn.Module, cutting: Cutting, pieces: list[Arguments]) -> Tensor | None:
    sums = Sums(cutting.findings, pieces)
    is_compiled, losses = model is not uncompiled(model), []
    with contextlib.ExitStack() as scopes:
        # What lies outside the blocks is watched, so only they can be graphs.
        if watches := bool(cutting.findings.changes) or not is_compiled:
            for block, forward in compiled_parts(model, set(cutting.blocks) - sums.blocks).items():
                scopes.enter_context(forward_replaced(block, forward))
            model = uncompiled(model)
            scopes.enter_context(
                sums.attached(model, {name: model.get_submodule(name) for name in cutting.blocks})
            )
        if cutting.findings.surveys:
            gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
            with sums.survey(), torch.no_grad(), torch.random.fork_rng(gpus):
                for index in range(len(pieces)):
                    sums.run(model, index)
        for index, (args, kwargs) in enumerate(pieces):
            output = sums.run(model, index) if watches else model(*args, **kwargs)
            if sums.strayed:
                return None
            losses.append(_backward(output, len(pieces)))
            del output
    return torch.stack(losses).mean(0)


def _backward(output: object, count: int) -> Tensor:
    loss = require_loss(output)
    if torch.is_grad_enabled():
        (loss / count if count > 1 else loss).backward()
    return full(loss.detach())
