"""How a model's parameters, and an optimizer's state for them, are kept beyond their placements."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._core.errors import InputError
from .._core.ops import ops
from .._core.placements import Placements, Replicate, Split
from .._core.tensors import is_sharded
from .host_memory import least_share, require_room

PARAMETERS, OPTIMIZER, ACTIVATIONS = OFFLOADS = "parameters", "optimizer", "activations"

#: For each parameter whose optimizer has more to do than call operators: its model's Storage.
storages = WeakIdKeyDictionary()


@dataclasses.dataclass
class Storage:
    """The options of sw.parallelize that concern all parameters, those that come later too."""

    reduce_dtype: torch.dtype | None = None
    gather_dtype: torch.dtype | None = None
    equal_replicas: bool = False
    master_dtype: torch.dtype | None = None
    #: Empty on the CPU, where everything is in host memory anyway.
    offload: tuple[str, ...] = ()
    #: By position, the sizes of the axes that split the optimizer's state.
    split_optimizer: dict[int, int] = dataclasses.field(default_factory=dict)
    has_trained: bool = dataclasses.field(default=False, compare=False, repr=False)

    @property
    def changes_steps(self) -> bool:
        return bool(self.master_dtype or self.split_optimizer or {PARAMETERS, OPTIMIZER} & set(self.offload))

    def parameter(self, values: Tensor, mesh: str, placements: Placements) -> Tensor:
        """This rank's piece of the first rank's values."""
        return self.kept(
            ops.make_parameter(values, mesh, str(placements), self.reduce_dtype, self.gather_dtype)
        )

    def kept(self, data: Tensor) -> Tensor:
        """Each parameter leaves as soon as it is made, since all of them may not fit at once."""
        if PARAMETERS in self.offload:
            ops.offload([data], PARAMETERS)
        return data

    def require_room(self, chosen: Mapping[Tensor, Placements], mesh: str) -> None:
        if PARAMETERS in self.offload:
            sizes = (piece_elements(p, mesh, where) * p.element_size() for p, where in chosen.items())
            require_room(mesh, sizes, PARAMETERS, "the parameters")

    def declare(self, model: nn.Module) -> None:
        if not self.changes_steps:
            return
        parameters = [parameter for parameter in model.parameters() if is_sharded(parameter)]
        storages.update(dict.fromkeys(parameters, self))
        if PARAMETERS in self.offload:
            ops.offload(list(parameters), PARAMETERS)

    def begin_call(self, model: nn.Module, mesh: str) -> None:
        """Casts and copies make new tensors, and only now is it known which of them are trained."""
        self.declare(model)
        if not self.offload:
            return
        trains, gradients = torch.is_grad_enabled(), []
        if PARAMETERS in self.offload and trains and not self.has_trained:
            trained = (p for p in model.parameters() if p.requires_grad and is_sharded(p))
            gradients = [
                piece_elements(p, ops.mesh_of(p), Placements.of(p)) * p.element_size() for p in trained
            ]
            require_room(mesh, gradients, PARAMETERS, "the gradients")
        self.has_trained |= trains
        # Their size shows only as the model runs, and changes with the batch.
        if leaves := trains and ACTIVATIONS in self.offload:
            ops.allow_activations(least_share(mesh, gradients))
        ops.offload_results(ACTIVATIONS if leaves else "")

    def state_placements(self, parameter: Tensor) -> Placements:
        """Each axis takes a dim that no other splits, if there is one that is long enough."""
        words = list(Placements.of(parameter))
        for axis, size in self.split_optimizer.items() if parameter.dim() else ():
            if words[axis] == Replicate():
                taken = {word.dim for word in words if isinstance(word, Split)}
                free = (d for d, length in enumerate(parameter.shape) if d not in taken and length >= size)
                words[axis] = Split(next(free, 0))
        return Placements(words)

    def state_dtype(self, parameter: Tensor) -> torch.dtype:
        wider = self.master_dtype and self.master_dtype.itemsize > parameter.element_size()
        return self.master_dtype if self.master_dtype and wider else parameter.dtype


def piece_elements(tensor: Tensor, mesh: str, placements: Placements) -> int:
    ranges = ops.local_ranges(tensor.shape, mesh, str(placements))
    return math.prod(sum(edges[1::2]) - sum(edges[::2]) for edges in ranges)


def names_among(option: str, given: object, known: Sequence[str]) -> list[str]:
    """Reads an option that takes one name or several."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in [] if given is None else names:
        if name not in known:
            raise InputError(f"{option}= has {name!r}. Pass any of {', '.join(map(repr, known))}.")
    return [name for name in known if name in names]
