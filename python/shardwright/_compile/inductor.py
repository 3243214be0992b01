"""Handing a rank's graph to Inductor."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import DisableAutocast, inductor_compile, trace_on_fakes
from .._core.errors import PREFIX
from .._core.ops import ops
from .flights import split_collectives

#: Inductor's own generator would not draw what one device draws, and its own order would undo the overlap.
OPTIONS = {"fallback_random": True, "reorder_for_locality": False, "reorder_for_peak_memory": False}


class InductorStep:
    """Runs a step as the step itself would. Each of its two parts is compiled at its first use."""

    def __init__(self, step: Any, options: dict[str, Any]) -> None:
        self.step, self.options = step, options | OPTIONS
        self.parts: dict[bool, Callable[[list[Tensor]], list[Tensor]]] = {}
        self.saved: list[Tensor] = []

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        self.step.compare_inputs(inputs)
        mesh = self.step.mesh_to_share_random(inputs)
        if mesh:
            ops.enter_shared_random(mesh, True)
        try:
            return self.step.wrap_outputs(inputs, self.run(self.step.input_pieces(inputs), False))
        finally:
            if mesh:
                ops.leave_shared_random()

    def hand_over(self, saved: Sequence[Tensor]) -> None:
        self.saved = list(saved)

    def backward(self, gradients: Sequence[Tensor | None]) -> Any:
        pieces, self.saved = self.saved + self.step.cotangent_pieces(gradients), []
        return self.step.wrap_gradients(self.run(pieces, True))

    def run(self, pieces: list[Tensor], backward: bool) -> list[Tensor]:
        pieces = [piece.detach() for piece in pieces]
        with torch.no_grad(), DisableAutocast():
            if backward not in self.parts:
                self.parts[backward] = self._part(pieces, backward)
            return self.parts[backward](pieces)

    def _part(self, pieces: list[Tensor], backward: bool) -> Callable[[list[Tensor]], list[Tensor]]:
        """With or without Inductor, a part runs the same collectives, so the ranks need not agree on that."""
        try:
            return _compiled(lambda *tensors: self.step.run(tensors, backward), pieces, self.options)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or repr(error)
            warnings.warn(
                f"{PREFIX}a graph runs without Inductor, which has failed on it: {cause}", stacklevel=1
            )
            return lambda tensors: list(self.step.run(tensors, backward))


def _compiled(
    run: Callable[..., Any], pieces: list[Tensor], options: dict[str, Any]
) -> Callable[[list[Tensor]], list[Tensor]]:
    # Tracing tells inputs apart by identity, and Inductor builds their sharing of memory into its code.
    apart = [torch.empty_strided(p.shape, p.stride(), dtype=p.dtype, device=p.device) for p in pieces]
    module = trace_on_fakes(run, apart)
    count = split_collectives(module)
    compiled = inductor_compile(module, apart, options)
    return lambda tensors: list(compiled(*tensors))[:count]
