"""One step of a model that leaves no trace, so that it can be taken again and again."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..._compat.torch_private import DisableAutocast
from ..._core.errors import InputError
from ..._core.ops import ops
from ..._core.tensors import is_sharded
from ..._core.walker import MAX_NESTING, map_leaves
from ..._model.arguments import Arguments, backward_roots
from ..._model.dry_run import dry_run


class Step:
    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        self.model, self.arguments = model, arguments

    @contextlib.contextmanager
    def rehearsed(self, copied: Collection[str] = ()) -> Iterator[dict[str, nn.Parameter]]:
        """Gives the parameters that stand in, by name. They share the real ones' memory, unless `copied`."""
        named = dict(self.model.named_parameters())
        with torch.inference_mode(False), torch.no_grad():
            stand_ins = {name: _stand_in(parameter, name in copied) for name, parameter in named.items()}
        try:
            with dry_run(self.model, {named[name]: own for name, own in stand_ins.items()}):
                yield stand_ins
        finally:
            torch.clear_autocast_cache()

    def fresh_arguments(self) -> Arguments:
        """A copy, which the model may write to, as it does to a cache of keys."""
        arguments: Arguments = _private(self.arguments, {}, 0)
        return arguments


def _stand_in(parameter: nn.Parameter, copied: bool) -> nn.Parameter:
    data = ops.stand_in(parameter.detach()) if is_sharded(parameter) else parameter.detach()
    result = nn.Parameter(data, parameter.requires_grad)
    result = copy.deepcopy(result) if copied else result
    vars(result).update(vars(parameter))
    return result


def _private(value: Any, done: dict[int, Any], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise InputError(f"an input is nested over {MAX_NESTING} deep. Pass a flatter one.")
    if id(value) in done:
        return done[id(value)]

    def inner(part: Any) -> Any:
        return _private(part, done, depth + 1)

    result = value
    if isinstance(value, Tensor):
        # A clone of a leaf, since the model may write to an input that is the result of earlier work.
        result = value.detach().requires_grad_(value.requires_grad).clone()
    elif isinstance(value, torch.Generator):
        result = value.clone_state()
    elif isinstance(value, tuple):
        parts = [inner(part) for part in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            result = getattr(type(value), "_make", type(value))(parts)
    elif isinstance(value, list | dict | set) or (hasattr(value, "__dict__") and not callable(value)):
        with contextlib.suppress(TypeError):  # What cannot be copied, such as a file, holds no tensors.
            result = done[id(value)] = copy.copy(value)
        if result is not value:
            if isinstance(value, list | dict):
                for key in range(len(value)) if isinstance(value, list) else value:
                    result[key] = inner(value[key])
            own = getattr(result, "__dict__", {})
            own.update({key: inner(part) for key, part in getattr(value, "__dict__", {}).items()})
    else:
        result = map_leaves(Tensor, lambda _, tensor: inner(tensor), value)
    done[id(value)] = result
    return result


def backward_from(output: object, unseen: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """Starts at the loss. Other results get random weights: with equal ones, a softmax has no gradient."""
    with unseen():
        roots = backward_roots(output) if torch.is_grad_enabled() else []
        seeds = [_seed(root, k) for k, root in enumerate(roots)]
        # Given tensors, autograd would hand the call to a function mode, which is then off until it returns.
        edges = [get_gradient_edge(root) for root in roots]
    if roots:
        with DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(edges, seeds)


def _seed(root: Tensor, number: int) -> Tensor:
    if root.numel() == 1:
        return torch.ones_like(root)
    generator = torch.Generator(root.device).manual_seed(number)
    weights = torch.randn(root.shape, dtype=root.dtype, device=root.device, generator=generator)
    return torch.zeros_like(root).add_(weights) if is_sharded(root) else weights
