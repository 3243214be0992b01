"""A compiled call in autograd's graph.

One node runs the graph's backward. If several outputs have gradients, each gets a node of its own in front of
that one, with edges to the outputs that it is computed from. Nothing flows along those edges unless a hook,
retain_grad or autograd.grad watches such an output's gradient; then an eager run supplies it.
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat.torch_private import backward_pass_id
from .._core.ops import ops
from .lineage import members
from .portions import Gradients, Portions
from .rerun import Function, Rerun

if TYPE_CHECKING:
    from .function import Variant

#: How often one signature is recorded again because backward came with other gradients.
MAX_RETRIES = 2


def replay(variant: "Variant", runner: Any, function: Function, inputs: list[Tensor]) -> list[Tensor]:
    """The outputs of the variant's graph. `function` computes the same eagerly."""
    call = _Call(variant, runner, Rerun(function, inputs, variant.touched, variant.random))
    results = Replay.apply(call, call.portions.chain(inputs), *inputs)
    if not call.has_nodes:
        return list(results)
    outputs, call.outputs = call.outputs, []
    for k in variant.lineage.order:
        sources = [outputs[source] for source in variant.lineage.nearest[k]]
        outputs[k] = Output.apply(call, k, [outputs[k]], *sources, results)
    call.inner = {k: weakref.ref(outputs[k]) for k in variant.lineage.inner}
    return outputs


class _Pass:
    """What the nodes of a call have learnt in one backward pass."""

    def __init__(self, count: int) -> None:
        self.id = backward_pass_id()
        #: The gradient that has come to each output.
        self.arrived: list[Tensor | None] = [None] * count
        #: Sets of outputs, as masks.
        self.examined = self.watched = 0
        #: For a watched output, the part of its gradient that is known but not yet sent.
        self.owed: dict[int, Tensor] = {}


class _Call:
    """What the nodes of a call share. It holds no output for long, since those hold the nodes."""

    def __init__(self, variant: "Variant", runner: Any, rerun: Rerun) -> None:
        self.variant, self.runner, self.rerun = variant, runner, rerun
        self.portions = Portions(variant.portions if runner is variant.step else [])
        self.has_nodes = len(variant.lineage.order) > 1
        self.outputs: list[Tensor] = []
        self.inner: dict[int, weakref.ref[Tensor]] = {}
        self.latest: _Pass | None = None

    def this_pass(self) -> _Pass:
        if self.latest is None or self.latest.id != backward_pass_id():
            self.latest, self.rerun.ends = _Pass(len(self.variant.places)), None
        return self.latest

    def guarded(self, gradients: Gradients, watched: int) -> Gradients:
        """Under create_graph they lead to the eager run's outputs, past the watchers of the caller's."""
        tracked = [dx for dx in gradients if dx is not None and dx.requires_grad]
        if not self.inner or not tracked or not torch.is_grad_enabled():
            return gradients
        alive = {k: output for k, ref in self.inner.items() if (output := ref()) is not None}
        # Only a hook can watch a tensor that is gone, and it will be there next time too.
        hooked = any(k not in alive for k in members(watched))
        found = iter(SecondOrder.apply(self.variant, list(alive), hooked, *alive.values(), *tracked))
        return [next(found) if dx is not None and dx.requires_grad else dx for dx in gradients]


class Replay(torch.autograd.Function):
    """Returns the outputs, or an empty tensor for their own nodes to take as an input."""

    @staticmethod
    def forward(ctx: Any, call: _Call, link: Tensor | None, *inputs: Tensor) -> Any:
        variant = call.variant
        ctx.call, ctx.link = call, None if link is None else link.detach()
        ctx.set_materialize_grads(False)
        outputs, saved = call.runner.forward(inputs)
        # Autograd then reports a write to any tensor whose memory backward reads.
        visible = [*inputs, *outputs]
        saved = [*(visible[k] for k in variant.reread), *saved]
        if call.has_nodes:
            # An output will hold this node, which therefore must not hold the output.
            held = set(map(id, outputs))
            ctx.save_for_backward(*(x.detach() if id(x) in held else x for x in saved))
            call.outputs = outputs
            return torch.empty(0, dtype=torch.float32, device=outputs[variant.lineage.order[0]].device)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*(outputs[k] for k in variant.constant_outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        call: _Call = ctx.call
        variant, count = call.variant, len(call.rerun.inputs)
        gradients, watched = list(given), 0
        if call.has_nodes:
            gradients, watched, call.latest = call.this_pass().arrived, call.this_pass().watched, None
        if all(gradient is None for gradient in gradients):
            return None, ctx.link, *call.portions.start_with([None] * count)
        saved = ctx.saved_tensors[len(variant.reread) :]
        mismatch = 0 if watched else variant.step.mismatch(gradients)
        variant.stale |= mismatch > 0 and variant.retries < MAX_RETRIES
        if watched or mismatch == 2 or torch.is_grad_enabled():
            found = call.guarded(call.rerun.to_inputs(gradients, list(members(watched))), watched)
            return None, ctx.link, *call.portions.start_with(found)
        call.runner.hand_over(saved)
        del saved
        ctx.maybe_clear_saved_tensors()
        if not call.portions.groups:
            return None, ctx.link, *call.runner.backward(gradients)
        run = variant.step.begin_backward(gradients)
        return None, ctx.link, *call.portions.start(iter(run.next, None), count)


class Output(torch.autograd.Function):
    """Its inputs are the output's nearest sources, and last the result of Replay."""

    @staticmethod
    def forward(ctx: Any, call: _Call, position: int, output: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.call, ctx.position = call, position
        ctx.set_materialize_grads(False)
        return output[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        call: _Call = ctx.call
        now, lineage = call.this_pass(), call.variant.lineage
        sources, nearest = lineage.sources[ctx.position], lineage.nearest[ctx.position]
        now.arrived[ctx.position] = gradient
        if gradient is not None and sources & ~now.examined:
            now.examined |= sources
            for k in ops.watched_below(nearest, lineage.nearest):
                now.watched |= 1 << k
        if gradient is not None and (wanted := list(members(sources & now.watched))):
            parts = call.guarded(call.rerun.to_outputs(ctx.position, gradient, wanted), now.watched)
            for k, part in zip(wanted, parts, strict=True):
                if part is not None:
                    now.owed[k] = now.owed[k] + part if k in now.owed else part
        return None, None, None, *(now.owed.pop(k, None) for k in nearest), None


class SecondOrder(torch.autograd.Function):
    """Passes on gradients. Its inputs are the outputs at `positions`, and then those gradients."""

    @staticmethod
    def forward(ctx: Any, variant: "Variant", positions: list[int], hooked: bool, *inputs: Tensor) -> Any:
        ctx.nearest, ctx.positions, ctx.hooked = variant.lineage.nearest, positions, hooked
        ctx.set_materialize_grads(False)
        return tuple(gradient.detach() for gradient in inputs[len(positions) :])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if ctx.hooked or ops.watched_below(ctx.positions, ctx.nearest):
            raise RuntimeError(
                "[shardwright] a second backward cannot reach a value from inside a compiled model, for a "
                "hook, retain_grad or autograd.grad. Call the model without sw.compile for that."
            )
        return None, None, None, *[None] * len(ctx.positions), *gradients
