"""A model's arguments by name, and the loss among its results."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .._core.errors import InputError
from .._core.walker import map_leaves, tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def parameters_of(model: nn.Module) -> list[inspect.Parameter]:
    """Those of its `forward`, which may be TorchScript's."""
    if (schema := getattr(model.forward, "schema", None)) is None:
        return list(inspect.signature(model.forward).parameters.values())
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [inspect.Parameter(argument.name.replace(".", "_"), kind) for argument in schema.arguments[1:]]


def positional_names(model: nn.Module) -> list[str]:
    return [p.name for p in parameters_of(model) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def named_arguments(positional: Sequence[str], arguments: Arguments) -> list[tuple[str, Any]]:
    args, kwargs = arguments
    names = [*positional, *(f"argument {k}" for k in range(len(positional), len(args)))]
    return [*zip(names, args, strict=False), *kwargs.items()]


def map_named(
    positional: Sequence[str], arguments: Arguments, change: Callable[[str, Any], object]
) -> Arguments:
    """Passes each whole argument through `change`, with its name."""
    values = [change(name, value) for name, value in named_arguments(positional, arguments)]
    count = len(arguments[0])
    return tuple(values[:count]), dict(zip(arguments[1], values[count:], strict=True))


def map_arguments(
    model: nn.Module, arguments: Arguments, change: Callable[[str, Tensor], Tensor]
) -> Arguments:
    """Passes each tensor through `change`, with a path that starts with its argument's name."""
    return map_named(
        positional_names(model), arguments, lambda name, value: map_leaves(Tensor, change, value, name)
    )


def find_loss(output: object) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) and output.numel() == 1 else None


def require_loss(output: object) -> Tensor:
    if (loss := find_loss(output)) is None:
        raise InputError(
            "sw.step needs the model to return a loss: alone, first in a tuple, or as `loss`. "
            "Pass the labels, or wrap the model in a module that computes the loss."
        )
    return loss


def backward_roots(output: object) -> list[Tensor]:
    """Where backward starts in a dry run: at the loss, or else at every result that takes a gradient."""
    loss = find_loss(output)
    return [tensor for tensor in tensors_in(output if loss is None else loss) if tensor.requires_grad]
