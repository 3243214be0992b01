"""Handing a rank's graph to Inductor."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._ops import ops

COLLECTIVES = ("all_reduce", "all_reduce_many", "reduce_scatter", "all_gather", "exchange")


class InductorStep:
    """Runs a step as the step itself would. Each of its two parts is compiled at its first use."""

    def __init__(self, step: Any) -> None:
        self.step = step
        self.parts: dict[bool, Callable[[list[Tensor]], list[Tensor]]] = {}
        self.saved: list[Tensor] = []

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        mesh = self.step.mesh_to_share_random()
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
        with torch.no_grad(), torch._C._DisableAutocast():
            if backward not in self.parts:
                self.parts[backward] = _compiled(lambda *tensors: self.step.run(tensors, backward), pieces)
            return self.parts[backward](pieces)


def _compiled(run: Callable[..., Any], pieces: list[Tensor]) -> Callable[[list[Tensor]], list[Tensor]]:
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    # Tracing tells inputs apart by identity, and Inductor builds their sharing of memory into its code.
    apart = [torch.empty_strided(p.shape, p.stride(), dtype=p.dtype, device=p.device) for p in pieces]
    module = make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*apart)
    count = _chain_collectives(module)
    # Inductor's own generator would not draw what one device draws.
    compiled: Any = _inductor.compile(module, [*apart], {"fallback_random": True})
    return lambda tensors: list(compiled(*tensors))[:count]


@functools.cache
def _after() -> Any:
    """An operator that copies a tensor once another exists."""

    @torch.library.custom_op("shardwright::after", mutates_args=())
    def after(tensor: Tensor, earlier: Tensor) -> Tensor:
        return tensor.clone()

    after.register_fake(lambda tensor, earlier: torch.empty_like(tensor))
    return torch.ops.shardwright.after.default


def _chain_collectives(module: torch.fx.GraphModule) -> int:
    """Makes each collective depend on the one before, so that no rank's compiler drops or reorders any.

    Returns how many results the graph had before.
    """
    graph, latest = module.graph, None
    targets = [getattr(torch.ops.shardwright, name).default for name in COLLECTIVES]
    for node in [node for node in graph.nodes if node.target in targets]:
        many = isinstance(node.args[0], list | tuple)
        if latest is not None:
            with graph.inserting_before(node):
                first = graph.call_function(_after(), (node.args[0][0] if many else node.args[0], latest))
            node.update_arg(0, [first, *node.args[0][1:]] if many else first)
        with graph.inserting_after(node):
            latest = graph.call_function(operator.getitem, (node, 0)) if many else node
    output: Any = graph.output_node()
    results = list(output.args[0])
    output.args = ((*results, *([] if latest is None else [latest])),)
    module.recompile()
    return len(results)
