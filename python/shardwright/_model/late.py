"""Parameters that a model gets after sw.parallelize, such as adapters and longer tables of tokens."""

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from .._core.mesh import meshes
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_sharded
from .moments import optimizers_of, place_moments
from .storage import Storage

Move = Callable[[Tensor, Placements], Tensor]

#: The storages of replicated parameters that began as plain ones. One rank alone may save these.
adopted: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def place(chosen: Mapping[Tensor, Placements], mesh: str, storage: Storage, move: Move | None = None) -> None:
    """Gives each parameter these placements, and the first rank's values. The objects stay.

    `move` brings a tensor onto the mesh, if it may lie on another.
    """
    move = move or (lambda tensor, _: ops.move_input(tensor, mesh))
    with torch.inference_mode(False):
        for parameter, placements in chosen.items():
            gradient, parameter.grad = parameter.grad, None
            parameter.data = storage.parameter(move(parameter.detach(), placements), mesh, placements)
            if gradient is not None:
                parameter.grad = ops.shard(move(gradient.detach(), placements), mesh, str(placements))


def adopt(parameters: Mapping[str, Tensor], mesh: str, storage: Storage) -> bool:
    """Makes the trained ones among plain parameters replicas, whose gradients are summed in buckets."""
    plain = [p for p in parameters.values() if p.requires_grad and not p.is_meta and not is_sharded(p)]
    if not plain or mesh not in meshes:
        return False
    place(dict.fromkeys(plain, Placements.whole(meshes[mesh].ndim)), mesh, storage)
    adopted.update(parameter.untyped_storage() for parameter in plain)
    for optimizer in optimizers_of(plain):
        place_moments(optimizer)
    return True


def plain_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if type(p) is nn.Parameter and not is_sharded(p)}
