"""The few entry points of PyTorch that read a tensor's memory without asking the dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._checkpoint import replicas as _replicas
from .._compile.dynamo import as_in_eager
from .._core.ops import ops
from .._core.tensors import full, is_ours, is_sharded
from . import dcp as _dcp
from . import dcp_replicas as _dcp_replicas

Method = Callable[..., Any]


def _on_whole(original: Method, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(full(tensor), *args, **kwargs)


def _read_only(original: Method, tensor: Tensor, **kwargs: Any) -> Any:
    """The array is a copy, so a write to it would be lost."""
    array = original(full(tensor), **kwargs)
    array.flags.writeable = False
    return array


def _on_empty(original: Method, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)


def _pickle(original: Method, tensor: Tensor, protocol: int) -> Any:
    blank = ops.is_blank(tensor)
    if not set(ops.placements(tensor)) <= set("R,"):  # A rank with an empty piece cannot tell.
        blank |= ops.first_difference([str(blank)], ops.mesh_of(tensor)) >= 0
    if blank:
        raise _dcp.unfilled(ops.describe(tensor))
    return original(full(tensor.detach()).requires_grad_(tensor.requires_grad), protocol)


def _describe(_: Method, tensor: Tensor, **__: Any) -> str:
    text = str(ops.describe(tensor))
    if tensor.numel() == 1 and set(ops.placements(tensor)) <= set("R,") and ops.is_readable(tensor):
        return f"{text} = {tensor.item()}"
    return text


def _deep_copy(original: Method, tensor: Tensor, memo: dict[int, Any]) -> Any:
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


def _patch(owner: type, name: str, replacement: Method) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_ours(self):
            return replacement(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    setattr(owner, name, method)


def _patch_assignment() -> None:
    """Given a value without dims, x[i, j] = value compares data pointers; so it is given a dim."""
    original = Tensor.__setitem__

    @functools.wraps(original)
    def assign(self: Tensor, index: Any, value: Any) -> None:
        scalar = isinstance(value, Tensor) and value.dim() == 0 and value.device == self.device
        original(self, index, value[None] if scalar and (is_ours(self) or is_ours(value)) else value)

    Tensor.__setitem__ = assign  # type: ignore[method-assign, assignment]


def _patch_inductor() -> None:
    """Inductor's kernels take raw pointers, so a graph over sharded tensors runs as it was captured."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    original = wrapper.__call__

    @functools.wraps(original)
    def call(self: Any, graph: Any, inputs: list[Any], **kwargs: Any) -> Any:
        if any(map(is_ours, inputs)):
            return as_in_eager(graph).forward
        return original(self, graph, inputs, **kwargs)

    wrapper.__call__ = call


class _OnlyIfOurs:
    """A method that plain tensors do not have, since torch.distributed.checkpoint asks with hasattr."""

    def __init__(self, function: Method) -> None:
        self.function = function

    def __get__(self, tensor: Any, owner: type) -> Method:
        if tensor is None:
            return self.function
        if not is_ours(tensor):
            raise AttributeError("only a sharded tensor has this method")
        return functools.partial(self.function, tensor)


def _patch_optimizer_loading() -> None:
    """Loaded moments take their parameter's layout, whichever they came in."""
    original = torch.optim.Optimizer.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        original(self, state_dict)
        for parameter, moments in self.state.items():
            for name, value in moments.items() if is_ours(parameter) else ():
                if not isinstance(value, Tensor) or value.dim() == 0 or value.shape != parameter.shape:
                    continue
                if not is_sharded(value) or ops.placements(value) != ops.placements(parameter):
                    moments[name] = ops.shard(value, ops.mesh_of(parameter), ops.placements(parameter))

    torch.optim.Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _patch_optimizer_saving() -> None:
    """A state_dict only numbers the parameters, but a save must know which moments belong to replicas."""
    original = torch.optim.Optimizer.state_dict

    @functools.wraps(original)
    def state_dict(self: torch.optim.Optimizer) -> dict[str, Any]:
        _replicas.optimizers.add(self)
        return original(self)

    torch.optim.Optimizer.state_dict = state_dict  # type: ignore[method-assign]


def _patch_flattening() -> None:
    """On CUDA, an RNN moves its weights into one buffer for cuDNN. Sharded ones have no memory to move."""
    original = torch.nn.RNNBase.flatten_parameters

    @functools.wraps(original)
    def flatten_parameters(self: torch.nn.RNNBase) -> None:
        if not any(map(is_ours, self._flat_weights)):
            original(self)

    torch.nn.RNNBase.flatten_parameters = flatten_parameters  # type: ignore[method-assign]


def _patch_to_empty() -> None:
    """A parallelized model has its memory. New memory would lose the rebuilt buffers, and pass as filled."""
    original = torch.nn.Module.to_empty

    @functools.wraps(original)
    def to_empty(self: Any, *, device: Any, recurse: bool = True) -> Any:
        if device is None or torch.device(device).type == "meta" or not any(map(is_ours, self.parameters())):
            return original(self, device=device, recurse=recurse)
        return self._apply(
            lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device), recurse=recurse
        )

    torch.nn.Module.to_empty = to_empty  # type: ignore[method-assign]


def install() -> None:
    _patch_to_empty()
    for name, function in _dcp.METHODS.items():
        setattr(Tensor, name, _OnlyIfOurs(function))
    _patch_optimizer_loading()
    _patch_optimizer_saving()
    _dcp_replicas.install()
    _patch_flattening()
    _patch(Tensor, "tolist", _on_whole)
    _patch(Tensor, "numpy", _read_only)
    for name in ("new", "new_tensor"):
        _patch(Tensor, name, _on_empty)
    _patch(Tensor, "__reduce_ex__", _pickle)
    _patch(Tensor, "__repr__", _describe)
    for owner in (Tensor, torch.nn.Parameter):
        _patch(owner, "__deepcopy__", _deep_copy)
    _patch_assignment()
    _patch_inductor()
