"""Replacements for calls of modules, optimizers and autograd. Each is handed the original."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._checkpoint import replicas
from .._core.ops import ops
from .._core.tensors import is_ours
from .._model.moments import as_state, is_moment, place_moments
from .._optim.low_bit import PARTS
from .._optim.masters import MASTER
from .._optim.twin import parameters_of
from .tensor_methods import Method
from .torch_private import convert_tensors, rnn_weights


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
