"""How the rows of a batch are spread over a model's ranks."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._core.errors import InputError
from .._core.job import from_all_ranks
from .._core.mesh import axes_of, meshes
from .._core.ops import ops
from .._core.placements import Placements, Replicate, Split
from .._core.tensors import is_sharded
from .._model import late
from .._model.state import ParallelState

#: Those of the loops that exist now.
feedings: "weakref.WeakSet[Feeding]" = weakref.WeakSet()


class Feeding:
    """The data-parallel axes are those along which `inputs=`, or else the plan, splits dim 0 of an input."""

    def __init__(self, state: ParallelState) -> None:
        if state.mesh not in meshes:
            raise InputError("this model is on a virtual mesh, which cannot train. Use one from sw.mesh.")
        self.mesh, self.pad, grid = state.mesh, state.rules.pad, meshes[state.mesh]
        planned = [entry.placements for entry in state.spec.inputs.values()]
        if state.pipeline:
            stage = list(axes_of(grid)).index(str(state.spec.pipeline_axis))
            planned = [Placements([*words[:stage], Replicate(), *words[stage:]]) for words in planned]
        given = [*state.rules.placements.values(), *planned]
        #: For each axis, whether it is data-parallel.
        self.apart = [
            any(isinstance(word := words[a], Split) and word.dim == 0 for words in given)
            for a in range(grid.ndim)
        ]
        self.size = math.prod(size for size, apart in zip(grid.shape, self.apart, strict=True) if apart)
        self.coordinate = self.own_rows(self.size).start
        feedings.add(self)

    def along(self, dim: int) -> str:
        return ",".join(f"S{dim}" if apart else "R" for apart in self.apart)

    def own_rows(self, count: int) -> slice:
        return slice(*ops.local_ranges([count], self.mesh, self.along(0))[0] or (0, 0))

    def exchange(self, value: Any) -> list[Any]:
        """What each data-parallel coordinate passes, in the order of their rows."""
        values, grid = [value], meshes[self.mesh]
        for a, name in reversed(list(enumerate(axes_of(grid)))):
            if self.apart[a] and grid.size(a) > 1:
                lists = from_all_ranks(values, grid.get_group(a), "the data loader", name)
                values = [each for own in lists for each in own]
        return values

    def joined(self, piece: Tensor, name: str, dim: int = 0) -> Tensor:
        """The whole tensor of which each rank has passed its part."""
        if self.size == 1:
            return ops.move_input(piece, self.mesh)
        pad = self.pad.get(name, self.pad.get("*"))
        return ops.join_input(piece, self.mesh, self.along(dim), pad, name, False)

    def cut(self, whole: Tensor, name: str, samples: int) -> Tensor:
        """Only this rank's part goes to its device. Samples that are packed into one row split that row."""
        if whole.dim() == 0 or whole.layout != torch.strided or is_sharded(whole):
            return whole
        dim = int(len(whole) == 1 < samples and whole.dim() > 1)
        own = self.own_rows(whole.size(dim))
        return self.joined(whole.narrow(dim, own.start, own.stop - own.start), name, dim)

    def require_ranks(self, count: int, device: torch.device, owner: str, remedy: str) -> None:
        """The loop must run on all of the mesh's ranks, and on its device."""
        grid = meshes[self.mesh]
        if (count, device.type) != (grid.size(), grid.device_type):
            raise InputError(
                f"the model is on {grid.size()} ranks ({grid.device_type}), but {owner} runs on {count} "
                f"({device.type}). {remedy}"
            )


def take_in(model: nn.Module, state: ParallelState) -> None:
    """Makes replicas of the plain parameters around and in a parallelized model, before a loop sees them."""
    plain = late.plain_parameters(model)
    if (k := ops.first_difference([f"{n}: {ops.describe(p)}" for n, p in plain.items()], state.mesh)) >= 0:
        own = list(plain)[k] if k < len(plain) else "fewer parameters"
        raise InputError(
            f"the ranks' models differ; this one has {own}. Change the model on all ranks alike."
        )
    state.adopt(model, plain)
    state.rules.fed_by_loop = True
