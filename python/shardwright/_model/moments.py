"""An optimizer's state for a sharded parameter lies where the parameter does, or is split further."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_ours, is_sharded
from .storage import OPTIMIZER, storages


def is_moment(value: Any, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and value.shape == parameter.shape


def laid_out(value: Tensor, mesh: str, placements: Placements) -> Tensor:
    """`value` itself, if it lies so already."""
    if is_sharded(value) and Placements.of(value) == placements:
        return value
    return ops.shard(value, mesh, str(placements))


def as_state(value: Tensor, parameter: Tensor) -> Tensor:
    """A tensor of the parameter's shape, where the optimizer's state for that parameter belongs."""
    storage = storages.get(parameter)
    placements = storage.state_placements(parameter) if storage else Placements.of(parameter)
    value = laid_out(value, ops.mesh_of(parameter), placements).to(parameter.device)
    if storage and OPTIMIZER in storage.offload:
        ops.offload([value], OPTIMIZER)
    return value


def empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """For a parameter, it lies as that parameter's state does."""
    empty = torch.empty_like(like, dtype=dtype, requires_grad=False)
    return as_state(empty, like) if like in storages else empty


def place_moments(optimizer: Optimizer) -> None:
    for parameter, moments in optimizer.state.items():
        for name, value in moments.items() if is_ours(parameter) else ():
            if is_moment(value, parameter):
                moments[name] = as_state(value, parameter)


def optimizers_of(parameters: Sequence[Tensor]) -> list[Optimizer]:
    """Those with a state for one of them. A parameter does not know its optimizers, so this is a search."""
    gc.collect()  # A discarded optimizer may linger on some ranks only.
    optimizers = [found for found in gc.get_objects() if issubclass(type(found), Optimizer)]
    return [own for own in optimizers if any(p in vars(own).get("state", ()) for p in parameters)]
