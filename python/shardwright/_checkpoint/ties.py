"""Undoing a tie between parameters for which a file has different values, as transformers does."""

import contextlib
import copy
import gc
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._core.job import refusal
from .._model.construct import is_transformers
from .._model.state import ParallelState, parallelized_models


def declared(model: nn.Module) -> dict[str, str]:
    """The names that the transformers models within this one tie to other names when they are built."""
    ties: dict[str, str] = {}
    module: Any
    for prefix, module in model.named_modules():
        if is_transformers(module) and hasattr(module, "get_expanded_tied_weights_keys"):
            start = f"{prefix}." if prefix else ""
            with contextlib.suppress(ValueError):  # Its patterns no longer match, as under an adapter.
                ties |= {start + k: start + v for k, v in module.get_expanded_tied_weights_keys().items()}
    return ties


def standing(model: nn.Module) -> dict[str, bool]:
    """For each of those names, whether it is tied now."""
    ties = declared(model)
    tensors = dict(model.named_parameters(remove_duplicate=False)) if ties else {}
    return {k: tensors[k] is tensors[v] for k, v in ties.items() if k in tensors and v in tensors}


def _states_around(module: nn.Module) -> list[tuple[nn.Module, ParallelState]]:
    models = [model for model in parallelized_models if any(part is module for part in model.modules())]
    return [(model, state) for model in models if (state := ParallelState.of(model))]


@contextlib.contextmanager
def untied(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Gives each name a copy of its parameter, in the optimizers too. An exception ties them again."""
    with contextlib.ExitStack() as undo:
        for name in names:
            path, _, attribute = name.rpartition(".")
            owner = model.get_submodule(path)
            states = _states_around(owner)
            if any(state.pipeline for _, state in states):
                raise refusal(
                    f"{name} is tied in this pipeline's plan, but has values of its own in the file. Give it "
                    "a new nn.Parameter of its shape before sw.plan."
                )
            old = getattr(owner, attribute)
            undo.callback(_set, owner, attribute, old, states)
            _set(owner, attribute, new := copy.deepcopy(old), states)
            for group in _groups_with(old):
                group.append(new)
                undo.callback(group.pop)
            for prefix, module in model.named_modules():
                ties, own = getattr(module, "all_tied_weights_keys", {}), name.removeprefix(f"{prefix}.")
                if own in ties:
                    undo.callback(ties.update, {own: ties.pop(own)})
        yield
        undo.pop_all()


def _set(owner: nn.Module, name: str, value: Tensor, states: list[tuple[nn.Module, ParallelState]]) -> None:
    setattr(owner, name, value)
    for model, state in states:
        state.take_stock(model)


def _groups_with(parameter: Tensor) -> list[list[Tensor]]:
    """Nothing lists a program's optimizers, and one without the copy would silently leave it untrained."""
    optimizers = [vars(o) for o in gc.get_objects() if issubclass(type(o), Optimizer)]
    groups = {id(g["params"]): g["params"] for own in optimizers for g in own.get("param_groups", ())}
    return [group for group in groups.values() if any(p is parameter for p in group)]
