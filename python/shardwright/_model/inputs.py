"""Joining the ranks' pieces of a model's inputs, and checking that plain ones are replicas."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.errors import InputError
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike
from .._core.tensors import is_sharded
from .._core.walker import map_tensors, tensors_in
from .arguments import parameters_of

ANY_NAME = "*"
ANY_SHAPE = [0] * 16


class InputRules:
    """The `inputs` and `pad` of sw.parallelize, by argument name."""

    def __init__(
        self,
        model: nn.Module,
        mesh: str,
        on_accelerator: bool,
        inputs: PlacementsLike | Mapping[str, PlacementsLike] | None,
        pad: float | Mapping[str, float] | None,
    ) -> None:
        self.on_accelerator = on_accelerator
        named = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {ANY_NAME: inputs}
        self.placements = {name: Placements.parse(placements) for name, placements in named.items()}
        self.pad = dict(pad) if isinstance(pad, Mapping) else {} if pad is None else {ANY_NAME: pad}
        if self.pad and not self.placements:
            raise InputError("pad= evens out the pieces that inputs= describes. Pass inputs= too.")
        for placements in self.placements.values():
            placements.check("inputs", ANY_SHAPE, mesh)
        parameters = parameters_of(model)
        known = [p.name for p in parameters]
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            for name in sorted({*self.placements, *self.pad} - {ANY_NAME, *known}):
                raise InputError(f"forward has no argument {name!r}. Use one of {', '.join(known)}.")

    def joined(self, mesh: str, name: str, value: object, first_call: bool, pads: bool = True) -> Any:
        """The argument on the mesh's device, and with whole tensors where the rank passed its pieces."""
        placements = self.placements.get(name, self.placements.get(ANY_NAME))
        if placements is None and not self.on_accelerator:
            return value
        if placements is not None and isinstance(value, PackedSequence):
            raise InputError(
                f"{name} is a PackedSequence, whose pieces form no tensor. "
                "Pass the padded batch and its lengths, and pack them inside the model."
            )
        pad = self.pad.get(name, self.pad.get(ANY_NAME)) if pads else None

        def join(piece: Tensor) -> Tensor:
            if placements is None or is_sharded(piece) or (piece.dim() == 0 and name not in self.placements):
                return ops.move_input(piece, mesh) if self.on_accelerator else piece
            return ops.join_input(piece, mesh, str(placements), pad, name, first_call)

        return map_tensors(join, value)


def check_replicas(arguments: Iterable[tuple[str, object]], mesh: str) -> None:
    if name := _first_unlike(arguments, mesh):
        raise InputError(
            f"{name} differs between ranks, but a plain tensor counts as replicated. If each rank has its "
            'own batch, pass inputs= to sw.parallelize, such as inputs="S0"; otherwise give all ranks the '
            "same data."
        )


def check_late_parameters(model: nn.Module, mesh: str) -> None:
    """Parameters added after parallelize, such as LoRA's, are plain and so count as replicated."""
    if not all(map(is_sharded, model.parameters())) and (
        name := _first_unlike(model.named_parameters(), mesh)
    ):
        raise InputError(
            f"{name} was added after sw.parallelize and differs between ranks. Seed all ranks alike before "
            "adding it, or call sw.parallelize again."
        )


def _first_unlike(values: Iterable[tuple[str, object]], mesh: str) -> str | None:
    """The name of the first value with a plain tensor that is not the same on all ranks."""
    plain = [
        (name, tensor) for name, value in values for tensor in tensors_in(value) if not is_sharded(tensor)
    ]
    k = ops.first_difference([ops.fingerprint(tensor) for _, tensor in plain], mesh)
    return None if k < 0 else plain[k][0] if k < len(plain) else "a tensor"
