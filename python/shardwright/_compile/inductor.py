"""Handing a rank's graph to Inductor."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.dynamo_private import fake_mode, inductor_compile, trace_on_fakes
from .._compat.torch_private import DisableAutocast
from .._core.errors import PREFIX
from .._core.ops import ops
from .flights import split_collectives
from .outcomes import are_alike, outcome_of

#: Inductor's own generator would not draw what one device draws, and its own order would undo the overlap.
OPTIONS = {"fallback_random": True, "reorder_for_locality": False, "reorder_for_peak_memory": False}

Part = Callable[[list[Tensor]], list[Tensor]]


class InductorStep:
    """Runs a step as the step itself would. Each of its two parts is compiled at its first use.

    A rank's graph writes through views and has empty pieces, some of which Inductor gets wrong. So its code
    is used only if it first gives what the step itself gives.
    """

    def __init__(self, step: Any, outputs: int, options: dict[str, Any], warns: bool) -> None:
        self.warns, self.has_failed = warns, False
        self.step, self.outputs, self.options = step, outputs, options | OPTIONS
        self.parts: dict[bool, Part] = {}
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

    def _part(self, pieces: list[Tensor], backward: bool) -> Part:
        def plain(tensors: list[Tensor]) -> list[Tensor]:
            return list(self.step.run(tensors, backward))

        compiled: Part = plain
        fault = ""
        try:
            compiled = _compiled(lambda *tensors: plain([*tensors]), pieces, self.options)
        except Exception as error:
            fault = fault_of(error)
        if not (fault := first_fault(fault, self.step.mesh())):
            written, count = ([], None) if backward else (self.step.facts()[0], self.outputs)
            want = outcome_of(plain, pieces, written, count)
            try:
                is_right = are_alike(want, outcome_of(compiled, pieces, written, count))
                fault = "" if is_right else "its code gives other values"
            except Exception as error:
                fault = fault_of(error)
            fault = first_fault(fault, self.step.mesh())
        self.has_failed |= bool(fault)
        if fault and self.warns:
            warnings.warn(f"{PREFIX}a graph runs without Inductor, since {fault}.", stacklevel=1)
        return plain if fault else compiled


def first_fault(own: str, mesh: str) -> str:
    """That of the first rank that has one, or nothing. Every rank must call this."""
    return next(filter(None, ops.texts_of_all_ranks(own, mesh)), "")


def fault_of(error: Exception) -> str:
    return "it has failed: " + (str(error).strip().partition("\n")[0] or repr(error))


def _compiled(run: Callable[..., Any], pieces: list[Tensor], options: dict[str, Any]) -> Part:
    # Tracing tells inputs apart by identity, and Inductor builds their sharing of memory into its code.
    with fake_mode():
        apart = [torch.empty_strided(p.shape, p.stride(), dtype=p.dtype, device=p.device) for p in pieces]
    module = trace_on_fakes(run, apart)
    count = split_collectives(module)
    _keep_draws(module)
    compiled = inductor_compile(module, apart, options)
    return lambda tensors: list(compiled(*tensors))[:count]


def _keep_draws(module: torch.fx.GraphModule) -> None:
    """A draw advances the generator even if nothing reads it, so an element of each leaves the graph."""
    graph, aten, kept = module.graph, torch.ops.aten, []
    for node in list(graph.nodes):
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            continue
        with graph.inserting_before(node.next):
            result, value = node, node.meta["val"]
            if not isinstance(value, Tensor):
                result, value = graph.call_function(operator.getitem, (node, 0)), value[0]
            for dim in range(value.dim()):
                result = graph.call_function(aten.slice.Tensor, (result, dim, 0, 1))
            kept.append(graph.call_function(aten.clone.default, (result,)) if value.numel() else result)
    output: Any = graph.output_node()
    output.args = ((*output.args[0], *kept),)
    module.recompile()
