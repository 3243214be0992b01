"""Joining the ranks' pieces of a model's inputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.errors import InputError
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike
from .._core.tensors import is_sharded
from .._core.walker import map_tensors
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

    def joined(
        self,
        mesh: str,
        given: list[tuple[str, Tensor]],
        name: str,
        value: object,
        first_call: bool,
        pads: bool = True,
    ) -> Any:
        """The argument on the mesh's device, and with whole tensors where the rank passed its pieces. Its
        tensors that are not joined are added to `given`, as they were passed."""
        if value is None or isinstance(value, int | float | str):
            return value
        placements = self.placements.get(name, self.placements.get(ANY_NAME))
        if placements is not None and isinstance(value, PackedSequence):
            raise InputError(
                f"{name} is a PackedSequence, whose pieces form no tensor. "
                "Pass the padded batch and its lengths, and pack them inside the model."
            )
        pad = self.pad.get(name, self.pad.get(ANY_NAME)) if pads else None

        def join(piece: Tensor) -> Tensor:
            if is_sharded(piece) or placements is None or (piece.dim() == 0 and name not in self.placements):
                given.append((name, piece))
                return ops.move_input(piece, mesh) if self.on_accelerator else piece
            return ops.join_input(piece, mesh, str(placements), pad, name, first_call)

        return map_tensors(join, value)
