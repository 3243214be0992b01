"""What a plan changes about a block's call: where its input lies, and whether it is recomputed."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._model.dry_run import replaced

#: How deep a block's arguments are searched for objects that the call may change, such as a cache of keys.
STATE_DEPTH = 4


class PlannedForward:
    """Takes the place of a block's `forward`."""

    def __init__(self, block: nn.Module, recompute: bool, move: Callable[[Tensor], Tensor] | None) -> None:
        self.block, self.recompute, self.move = block, recompute, move
        self.own = vars(block).get("forward")
        self.__wrapped__ = block.forward
        vars(block)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.move is not None:
            if args and isinstance(args[0], Tensor):
                args = (self.move(args[0]), *args[1:])
            elif name := next((name for name, value in kwargs.items() if isinstance(value, Tensor)), None):
                kwargs[name] = self.move(kwargs[name])
        if not (self.recompute and torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)

        first = [(args, kwargs)]
        before = snapshot((args, kwargs), STATE_DEPTH + 2)

        # The tensors are passed only so that checkpoint saves the generators of their devices.
        def run(*_: Tensor) -> Any:
            own_args, own_kwargs = first.pop() if first else snapshot(before, STATE_DEPTH + 2)
            return self.__wrapped__(*own_args, **own_kwargs)

        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        contexts = functools.partial(_contexts, self.block)
        return checkpoint(run, *tensors, use_reentrant=False, context_fn=contexts)


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    return contextlib.nullcontext(), _SpareBuffers(block)


class _SpareBuffers(contextlib.ExitStack):
    """A second run must not update running statistics again, and must read buffers as the first one did."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.before = {buffer: buffer.clone() for buffer in block.buffers()} if block.training else {}

    def __enter__(self) -> "_SpareBuffers":
        self.enter_context(replaced(self.block, {own: old.clone() for own, old in self.before.items()}))
        return self


def snapshot(value: Any, depth: int) -> Any:
    """Copies containers and plain objects, but no tensor."""
    if depth == 0 or isinstance(value, Tensor) or callable(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(snapshot(item, depth - 1) for item in value)
    if type(value) is dict:
        return {key: snapshot(item, depth - 1) for key, item in value.items()}
    if not hasattr(value, "__dict__") or type(value).__module__ in ("builtins", "enum"):
        return value
    try:
        twin = copy.copy(value)
    except TypeError:
        return value
    if twin is not value:
        vars(twin).update(snapshot(dict(vars(value)), depth))
    return twin


def remove_planned_forwards(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), PlannedForward):
            del vars(module)["forward"]
            if forward.own is not None:
                vars(module)["forward"] = forward.own
