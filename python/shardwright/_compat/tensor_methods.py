"""Replacements for the few methods of a tensor that do not go through the dispatcher."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import full, is_ours
from .._model.blank import lacks_values
from .dcp import unfilled

Method = Callable[..., Any]


class ShardedMethod:
    """Takes a method's place. A plain tensor gets the original, so its errors and warnings are the same too.

    It equals the original, which the tables of a __torch_function__ may have as a key.
    """

    def __init__(self, replacement: Method, original: Any) -> None:
        functools.update_wrapper(self, original, (*functools.WRAPPER_ASSIGNMENTS, "__objclass__"))
        self.replacement, self.original = replacement, original

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        return types.MethodType(self, tensor) if is_ours(tensor) else self.original.__get__(tensor, owner)

    def __call__(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if is_ours(tensor):
            return self.replacement(self.original, tensor, *args, **kwargs)
        return self.original(tensor, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Dynamo knows a tensor's built-in methods by their type, and records their calls by name."""
        return type(self) if isinstance(self.original, types.FunctionType) else type(self.original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> Any:
        return getattr, (Tensor, self.original.__name__)


class Assignment(ShardedMethod):
    """Given a value without dims, x[i, j] = value compares data pointers; so it is given a dim."""

    def __init__(self, original: Method) -> None:
        super().__init__(original, original)

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        return self if tensor is None else types.MethodType(self, tensor)

    def __call__(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        value = args[-1]
        sharded = isinstance(value, Tensor) and (is_ours(tensor) or is_ours(value))
        if sharded and value.dim() == 0 and value.device == tensor.device:
            args = (*args[:-1], value[None])
        return self.original(tensor, *args, **kwargs)


class AddedMethod:
    """A method that plain tensors do not have, since torch.distributed.checkpoint asks with hasattr."""

    def __init__(self, function: Method, _: None) -> None:
        self.function = function

    def __get__(self, tensor: Any, owner: type) -> Method:
        if tensor is None:
            return self.function
        if not is_ours(tensor):
            raise AttributeError("only a sharded tensor has this method")
        return functools.partial(self.function, tensor)


def _if_sharded(replacement: Method) -> Callable[[Method], ShardedMethod]:
    return functools.partial(ShardedMethod, replacement)


@_if_sharded
def tolist(original: Method, tensor: Tensor) -> Any:
    return original(full(tensor))


@_if_sharded
def numpy(original: Method, tensor: Tensor, **kwargs: Any) -> Any:
    """The array is a copy, so a write to it would be lost."""
    array = original(full(tensor), **kwargs)
    array.flags.writeable = False
    return array


@_if_sharded
def new(original: Method, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return original(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)


@_if_sharded
def pickle(original: Method, tensor: Tensor, protocol: int) -> Any:
    blank = lacks_values(tensor)
    if not Placements.of(tensor).is_whole:  # A rank with an empty piece cannot tell.
        blank |= ops.first_difference([str(blank)], ops.mesh_of(tensor)) >= 0
    if blank:
        raise unfilled(ops.describe(tensor))
    return original(full(tensor.detach()).requires_grad_(tensor.requires_grad), protocol)


@_if_sharded
def describe(_: Method, tensor: Tensor, **__: Any) -> str:
    text = ops.describe(tensor)
    if tensor.numel() == 1 and Placements.of(tensor).is_whole and ops.is_readable(tensor):
        return f"{text} = {tensor.item()}"
    return text


@_if_sharded
def deep_copy(original: Method, tensor: Tensor, memo: dict[int, Any]) -> Any:
    if not tensor.is_leaf:
        return original(tensor, memo)
    # Unlike clone, a cast of a parameter keeps its standing and its dtypes for travel.
    result = tensor.detach().to(copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        result = type(tensor)(result, tensor.requires_grad)
    elif tensor.grad is not None:
        result.grad = tensor.grad.clone()
    memo[id(tensor)] = result.requires_grad_(tensor.requires_grad)
    return result
