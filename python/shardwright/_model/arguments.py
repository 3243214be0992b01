"""Looking into a model and its arguments, for planning and for running plans."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .inputs import _parameters_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def uncompiled(model: Any) -> Any:
    return getattr(type(model), "_shardwright_original", model)


def compiled_parts(model: nn.Module, names: Iterable[str]) -> dict[nn.Module, Callable[..., Any]]:
    """If the model is compiled: for each of these submodules a forward, compiled alone with its options."""
    compile_part = getattr(type(model), "_shardwright_part", None)
    return {part: compile_part(part) for part in map(model.get_submodule, names)} if compile_part else {}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_arguments(
    model: nn.Module, arguments: Arguments, change: Callable[[str, Tensor], Tensor]
) -> Arguments:
    """Passes each tensor through `change`, with its argument's name. Those in a container are numbered."""
    args, kwargs = arguments
    parameters = _parameters_of(model.forward)
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(name, value)
        # Containers without tensors, such as caches, must reach the model as the same objects.
        if not tensors_in(value):
            return value
        leaves, form = tree_flatten(value)
        return tree_unflatten(
            [change(f"{name}[{k}]", v) if isinstance(v, Tensor) else v for k, v in enumerate(leaves)], form
        )

    names = itertools.chain(positional, (f"argument {k}" for k in itertools.count(len(positional))))
    return tuple(map(changed, names, args)), {name: changed(name, value) for name, value in kwargs.items()}


def batch_size(arguments: Arguments) -> int:
    return next((len(tensor) for tensor in tensors_in(arguments) if tensor.dim()), 1)


def micro_batch(model: nn.Module, arguments: Arguments, index: int, count: int) -> Arguments:
    """Cuts dim 0 of the first tensor, and of all others that are as long in it."""
    if count == 1:
        return arguments
    batch = batch_size(arguments)
    if batch % count:
        raise ValueError(
            f"[shardwright] a batch of {batch} cannot be cut into {count} equal micro-batches. "
            f"Pass a multiple of {count} samples, or plan with other micro_batches."
        )
    size = batch // count
    return map_arguments(
        model, arguments, lambda _, t: t.narrow(0, index * size, size) if t.dim() and len(t) == batch else t
    )


def find_loss(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) and output.numel() == 1 else None


def require_loss(output: Any) -> Tensor:
    if (loss := find_loss(output)) is None:
        raise ValueError(
            "[shardwright] sw.step needs the model to return a loss: alone, first in a tuple, or as `loss`. "
            "Pass the labels, or wrap the model in a module that computes the loss."
        )
    return loss


@contextlib.contextmanager
def replaced(model: nn.Module, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Swaps parameters and buffers. Unlike torch.func.functional_call, this can last through backward."""
    tables: list[dict[str, Any]] = [
        t for module in model.modules() for t in (module._parameters, module._buffers)
    ]
    originals = [(table, name, own) for table in tables for name, own in table.items() if own in stand_ins]
    try:
        for table, name, own in originals:
            table[name] = stand_ins[own]
        yield
    finally:
        for table, name, own in originals:
            table[name] = own
