"""One stage of a pipeline, cut from a model that knows nothing of it.

A stage calls the whole model. Modules of earlier stages are skipped, and answer with NaNs of the right
form, except that the last of them answers with what the previous stage sent. The call is abandoned after
the stage's own last block. Whatever else the blocks need, such as masks, is thus made by the model itself.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.errors import InputError
from ..._core.ops import ops
from ..._core.placements import Placements
from ..._core.tensors import full, is_sharded, local
from ..._core.walker import leaves_in, map_leaves, map_tensors, tensors_in
from ..._model.arguments import Arguments, require_loss
from ..._model.blocks import forward_replaced

#: Per module, what each of its calls returned, with a TensorSpec in place of each tensor.
OutputSpecs = dict[str, list[Any]]


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    piece: tuple[int, ...]
    dtype: torch.dtype
    #: None for a plain tensor.
    placements: Placements | None

    @staticmethod
    def of(tensor: Tensor) -> "TensorSpec":
        words = Placements.of(tensor).settled() if is_sharded(tensor) else None
        return TensorSpec(tuple(tensor.shape), tuple(local(tensor.detach()).shape), tensor.dtype, words)

    @property
    def wire_dtype(self) -> torch.dtype:
        """Schedules expect a gradient for all that they send."""
        return self.dtype if self.dtype.is_floating_point or self.dtype.is_complex else torch.float64

    def pack(self, tensor: Tensor, mesh: str) -> Tensor:
        if self.placements is None:
            tensor = full(tensor)
        elif not is_sharded(tensor) or Placements.of(tensor) != self.placements:
            tensor = ops.shard(tensor, mesh, str(self.placements))
        piece = local(tensor).to(self.wire_dtype).contiguous()
        return piece if piece.requires_grad else piece.detach().requires_grad_()

    def unpack(self, piece: Tensor, mesh: str) -> Tensor:
        piece = piece.to(self.dtype)
        return (
            piece
            if self.placements is None
            else ops.from_local(piece, mesh, str(self.placements), self.shape)
        )


class _StageEnd(Exception):
    """Leaves the model's forward."""


class _Anchor(torch.autograd.Function):
    """Gives every received tensor a gradient, even one that the stage does not use."""

    @staticmethod
    def forward(context: Any, result: Tensor, *received: Tensor) -> Tensor:
        context.received = received
        return result.view_as(result)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient, *map(torch.zeros_like, context.received)


@dataclasses.dataclass
class Stage:
    mesh: str
    device: torch.device
    #: Names of modules. The last of `skipped` is the block before this stage.
    skipped: list[str]
    own: list[str]
    is_last: bool

    def __post_init__(self) -> None:
        #: All that skipped modules return derives from this leaf.
        self.missing = torch.full((), math.nan, device=self.device, requires_grad=True)

    def run(self, model: nn.Module, batch: Arguments, specs: OutputSpecs, received: Sequence[Tensor]) -> Any:
        """The output of the stage's last block, or the loss."""
        outputs = []
        fillers: dict[TensorSpec, Tensor] = {}

        def filler(spec: TensorSpec) -> Tensor:
            if spec not in fillers:
                value = self.missing if spec.wire_dtype == spec.dtype else torch.zeros_like(self.missing)
                fillers[spec] = spec.unpack(value.expand(spec.piece).clone(), self.mesh)
            return fillers[spec]

        def skip(name: str) -> Callable[..., Any]:
            calls, pieces = iter(specs.get(name, [])), iter(received)

            def arrived(spec: TensorSpec) -> Tensor:
                fillers.clear()
                return spec.unpack(next(pieces).clone(), self.mesh)

            answer = arrived if name == self.skipped[-1] else filler
            return lambda *_, **__: map_leaves(TensorSpec, lambda _, spec: answer(spec), next(calls))

        def end(_: nn.Module, __: object, output: object) -> None:
            outputs.append(output)
            raise _StageEnd

        with contextlib.ExitStack() as scopes:
            for name in self.skipped:
                scopes.enter_context(forward_replaced(model.get_submodule(name), skip(name)))
            if not self.is_last:
                scopes.enter_context(model.get_submodule(self.own[-1]).register_forward_hook(end))
            with contextlib.suppress(_StageEnd):
                return require_loss(model(*batch[0], **batch[1]))
        return outputs.pop()

    def forward(
        self, model: nn.Module, batch: Arguments, specs: OutputSpecs, received: Sequence[Tensor]
    ) -> list[Tensor]:
        """Plain pieces in, plain pieces out."""
        output = self.run(model, batch, specs, received)
        if self.is_last:
            pieces = [full(output).reshape(1)]
            pieces[0] = pieces[0] if pieces[0].requires_grad else pieces[0].detach().requires_grad_()
        else:
            pairs = zip(leaves_in(TensorSpec, specs[self.own[-1]]), tensors_in(output), strict=True)
            pieces = [spec.pack(tensor, self.mesh) for spec, tensor in pairs]
        if len(received) > 1:
            pieces[0] = _Anchor.apply(pieces[0], *received)
        return pieces

    def examples(self, specs: OutputSpecs, block: str) -> tuple[Tensor, ...]:
        """Tensors like that block's outputs in transit. Zeros would leave statistics as they are."""
        ramp = functools.partial(torch.linspace, -0.5, 0.75, device=self.device)
        return tuple(
            ramp(math.prod(spec.piece), dtype=spec.wire_dtype).view(spec.piece).requires_grad_()
            for spec in leaves_in(TensorSpec, specs[block])
        )

    def rehearse(
        self, model: nn.Module, batch: Arguments, specs: OutputSpecs, foreign: Sequence[Tensor]
    ) -> OutputSpecs:
        """Runs the stage once, on made-up values, to learn what its modules return."""
        found: OutputSpecs = {}
        names = {model.get_submodule(name): name for name in self.own}

        def note(module: nn.Module, _: object, output: object) -> None:
            found.setdefault(names[module], []).append(map_tensors(TensorSpec.of, output))

        with contextlib.ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_hook(note))
            output = self.run(
                model, batch, specs, self.examples(specs, self.skipped[-1]) if self.skipped else ()
            )
        if _reaches(tensors_in(output), [self.missing, *foreign]):
            raise InputError(
                f"the stage that ends with {self.own[-1]} needs a value or a parameter of another stage, "
                "and not only the outputs of the block before it. Let sw.plan choose the stages, or mark "
                'the parameter with "stage": "all".'
            )
        if self.is_last:
            found[""] = [TensorSpec.of(output)]
        return found


def _reaches(tensors: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
    wanted = set(map(id, leaves))
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if id(getattr(node, "variable", None)) in wanted:
            return True
        waiting += [earlier for earlier, _ in node.next_functions]
    return False
