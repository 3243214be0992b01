"""Replacements for calls of modules, optimizers, autograd and torch.compile. Each is handed the original."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._checkpoint import replicas
from .._compile.dynamo import as_in_eager
from .._core.ops import ops
from .._core.tensors import is_ours
from .._model.moments import as_state, is_moment, place_moments
from .._optim.low_bit import PARTS
from .._optim.masters import MASTER
from .._optim.twin import parameters_of
from . import flex
from .tensor_methods import Method
from .torch_private import VMAP_ENTRY, convert_tensors, rnn_weights, versions


def to_empty(original: Method, module: nn.Module, *, device: Any, recurse: bool = True) -> Any:
    """On the class, since it may be called on any part of a parallelized model, or on a wrapper of one."""
    if device is None or not any(map(is_ours, module.parameters())) or torch.device(device).type == "meta":
        return original(module, device=device, recurse=recurse)
    return convert_tensors(
        module, lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device), recurse
    )


def flatten_parameters(original: Method, rnn: nn.RNNBase) -> None:
    if not any(map(is_ours, rnn_weights(rnn))):
        original(rnn)


def load_optimizer(original: Method, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """PyTorch's only hook for all optimizers runs at each step, which would then pay for this loop."""
    if not any(map(is_ours, parameters_of(optimizer))):
        original(optimizer, state_dict)
        return
    numbers = (k for group in state_dict["param_groups"] for k in group["params"])
    parameters = dict(zip(numbers, parameters_of(optimizer), strict=False))
    rest, exact = dict(state_dict["state"]), {}
    # PyTorch would cast masters, their moments and quantized codes to the parameter's dtype.
    for k, state in state_dict["state"].items():
        parameter: Any = parameters.get(k)
        if not is_ours(parameter):
            continue
        own = [name for name in state if str(name).endswith(PARTS) or (MASTER in state and name != "step")]
        exact[parameter] = {name: state[name] for name in own}
        # Only this rank's piece of a whole moment may go to the device.
        rest[k] = {
            n: as_state(v, parameter) if is_moment(v, parameter) else v
            for n, v in state.items()
            if n not in own
        }
    original(optimizer, {**state_dict, "state": rest})
    for parameter, state in exact.items():
        optimizer.state[parameter].update(state)
    place_moments(optimizer)


def note_optimizer(original: Method, optimizer: Optimizer) -> Any:
    """A state_dict only numbers the parameters, but a save must know which moments belong to replicas."""
    replicas.optimizers.add(optimizer)
    return original(optimizer)


def compare_gradients(original: Method, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    made = original(outputs, gradients, *args, **kwargs)
    for output, gradient in zip(outputs, gradients, strict=False):
        if gradient is not None and is_ours(output) and not is_ours(gradient):
            ops.compare_gradient(gradient, output)
    return made


def skip_inductor(original: Method, backend: Any, graph: Any, inputs: list[Any], **kwargs: Any) -> Any:
    if not any(map(is_ours, inputs)):
        return original(backend, graph, inputs, **kwargs)
    calls = {getattr(node.target, "__name__", "") for node in graph.graph.nodes}
    ours = [tensor for tensor in inputs if is_ours(tensor)]
    # A block mask is small, but only a fused kernel makes it without a mask of length squared.
    if VMAP_ENTRY in calls and all(t.dim() <= 2 and not t.is_floating_point() for t in ours):
        compiled = original(backend, graph, _whole(inputs), **kwargs)
        return functools.partial(_on_whole, compiled)
    if "flex_attention" not in calls:
        warn_of_inductor()
    return flex.with_fused_kernels()(as_in_eager(graph).forward)


def _on_whole(compiled: Method, *args: Any) -> Any:
    wholes = _whole(args)
    copies = [(tensor, whole) for tensor, whole in zip(args, wholes, strict=True) if is_ours(tensor)]
    before = versions([whole for _, whole in copies])
    results = compiled(*wholes)
    for (tensor, whole), version in zip(copies, before, strict=True):
        if (tensor.is_inference() and whole.is_inference()) or versions([whole]) != [version]:
            tensor.copy_(whole)
    return results


def _whole(values: Sequence[Any]) -> list[Any]:
    return [ops.full(value) if is_ours(value) else value for value in values]


@functools.cache
def warn_of_inductor() -> None:
    warnings.warn(
        "[shardwright] Inductor cannot read sharded tensors, so torch.compile runs their operators one by "
        "one. To generate kernels for them, use sw.compile(model, inductor=True).",
        stacklevel=1,
    )
