"""Activation checkpoints in a captured graph."""

import contextlib
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import TorchDispatchMode, plugins_recorder
from .._core.ops import ops

Context = AbstractContextManager[Any]


def checkpointed(
    body: torch.fx.GraphModule, *args: Any, preserve_rng_state: bool | None = None, **_: Any
) -> Any:
    """Dynamo's own stand-in draws new random numbers in backward, and hides its work from the recorder."""
    from torch.utils.checkpoint import checkpoint

    # The buffers are arguments too by now, and checkpoint forbids writes to those that it is shown.
    tracked = [isinstance(value, Tensor) and value.requires_grad for value in args]
    rest = [None if shown else value for value, shown in zip(args, tracked, strict=True)]
    gpus = [value.device for value in args if isinstance(value, Tensor) and value.is_cuda]
    devices = [] if preserve_rng_state is False else [torch.device("cpu"), *dict.fromkeys(gpus)]
    selective = body.meta.get("_checkpoint_context_fn")

    def run(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return body.forward(
            *(next(remaining) if shown else value for value, shown in zip(rest, tracked, strict=True))
        )

    def contexts() -> tuple[Context, Context]:
        first, again = selective() if selective else (None, None)
        states = {device: ops.generator_state(device) for device in devices}
        return _Scope({}, first), _Scope(states, again)

    shown = itertools.compress(args, tracked)
    return checkpoint(run, *shown, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


class _Recorded(TorchDispatchMode):
    """Shows the recorder what the modes above it have decided to run."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with plugins_recorder(True):
            return operator(*args, **(kwargs or {}))


class _Scope(AbstractContextManager[None]):
    """Draws from those states, by operators that a graph can hold, and runs under a selective checkpoint's
    mode. A second backward enters it anew."""

    def __init__(self, states: dict[torch.device, Tensor], mode: Context | None) -> None:
        self.states, self.mode = states, mode
        self.open: list[Context] = []

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, state in self.states.items():
                stack.callback(ops.leave_draws, ops.enter_draws(state, device), device)
            if self.mode:
                stack.enter_context(plugins_recorder(False))
                stack.enter_context(_Recorded())  # type: ignore[no-untyped-call]
                stack.enter_context(self.mode)
            yield

    def __enter__(self) -> None:
        self.open.append(self.scope())
        self.open[-1].__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self.open.pop().__exit__(*error)
