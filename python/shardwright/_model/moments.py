"""An optimizer's state for a sharded parameter lies where the parameter does."""

import gc
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from .._core.ops import ops
from .._core.tensors import is_ours, is_sharded


def place_moments(optimizer: Optimizer) -> None:
    for parameter, moments in optimizer.state.items():
        for name, value in moments.items() if is_ours(parameter) else ():
            if not isinstance(value, Tensor) or value.dim() == 0 or value.shape != parameter.shape:
                continue
            if not is_sharded(value) or ops.placements(value) != ops.placements(parameter):
                moments[name] = ops.shard(value, ops.mesh_of(parameter), ops.placements(parameter))


def optimizers_of(parameters: Sequence[Tensor]) -> list[Optimizer]:
    """Those with a state for one of them. A parameter does not know its optimizers, so this is a search."""
    optimizers = [found for found in gc.get_objects() if issubclass(type(found), Optimizer)]
    return [own for own in optimizers if any(p in vars(own).get("state", ()) for p in parameters)]
