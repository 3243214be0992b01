"""One stage of a pipeline, cut from a model that knows nothing of it.

A stage calls the whole model. Modules of earlier stages are skipped, and answer with NaNs of the right
form, except that the last of them answers with what the previous stage sent. The call is abandoned after
the stage's own last block. Whatever else the blocks need, such as masks, is thus made by the model itself.
The values of taps travel with the last block's output, and come out of the skipped blocks again.
"""

import contextlib
import dataclasses
import functools
import itertools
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
from ..taps import Tap, watching_taps

#: Per module or tap, what each of its calls returned, with a TensorSpec in place of each tensor.
OutputSpecs = dict[str | Tap, list[Any]]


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
    taps: frozenset[Tap]

    def __post_init__(self) -> None:
        #: All that skipped modules return derives from this leaf.
        self.missing = torch.full((), math.nan, device=self.device, requires_grad=True)

    def run(
        self, model: nn.Module, call: Callable[[], object], specs: OutputSpecs, received: Sequence[Tensor]
    ) -> tuple[Any, dict[Tap, Any]]:
        """The output of the stage's last block, or the loss; and the values of the taps so far."""
        outputs = []
        fillers: dict[TensorSpec, Tensor] = {}
        pieces = iter(received)
        arrived = {
            key: map_leaves(
                TensorSpec, lambda _, spec: spec.unpack(next(pieces).clone(), self.mesh), specs[key][0]
            )
            for key in _message(specs, self.skipped)
        }
        tapped = {key: value for key, value in arrived.items() if isinstance(key, Tap)}

        def filler(spec: TensorSpec) -> Tensor:
            if spec not in fillers:
                value = self.missing if spec.wire_dtype == spec.dtype else torch.zeros_like(self.missing)
                fillers[spec] = spec.unpack(value.expand(spec.piece).clone(), self.mesh)
            return fillers[spec]

        def skip(name: str) -> Callable[..., Any]:
            calls = iter(specs.get(name, []))

            def forward(*_: object, **__: object) -> Any:
                for tap, value in tapped.items():
                    if tap.block == name:
                        _reenact(model.get_submodule(name).get_submodule(tap.module), tap, value)
                if name in arrived:
                    fillers.clear()
                output = (
                    arrived.pop(name)
                    if name in arrived
                    else map_leaves(TensorSpec, lambda _, s: filler(s), next(calls))
                )
                positions = itertools.count()
                return map_tensors(lambda t: tapped.get(Tap(name, "", next(positions)), t), output)

            return forward

        def end(_: nn.Module, __: object, output: object) -> None:
            outputs.append(output)
            raise _StageEnd

        with contextlib.ExitStack() as scopes:
            for name in self.skipped:
                scopes.enter_context(forward_replaced(model.get_submodule(name), skip(name)))
            blocks = {tap.block: model.get_submodule(tap.block) for tap in self.taps if tap.block in self.own}
            scopes.enter_context(watching_taps(blocks, tapped.__setitem__, self.taps))
            if not self.is_last:
                scopes.enter_context(model.get_submodule(self.own[-1]).register_forward_hook(end))
            with contextlib.suppress(_StageEnd):
                return require_loss(call()), tapped
        return outputs.pop(), tapped

    def forward(
        self, model: nn.Module, call: Callable[[], object], specs: OutputSpecs, received: Sequence[Tensor]
    ) -> list[Tensor]:
        """Plain pieces in, plain pieces out."""
        output, tapped = self.run(model, call, specs, received)
        if self.is_last:
            pieces = [full(output).reshape(1)]
            pieces[0] = pieces[0] if pieces[0].requires_grad else pieces[0].detach().requires_grad_()
        else:
            keys = _message(specs, self.skipped + self.own)
            values = [tapped[key] if isinstance(key, Tap) else output for key in keys]
            pairs = zip(
                leaves_in(TensorSpec, [specs[key][0] for key in keys]), tensors_in(values), strict=True
            )
            pieces = [spec.pack(tensor, self.mesh) for spec, tensor in pairs]
        if len(received) > 1:
            pieces[0] = _Anchor.apply(pieces[0], *received)
        return pieces

    def examples(self, specs: OutputSpecs, blocks: Sequence[str]) -> tuple[Tensor, ...]:
        """Tensors like those in transit after these blocks. Zeros would leave statistics as they are."""
        ramp = functools.partial(torch.linspace, -0.5, 0.75, device=self.device)
        return tuple(
            ramp(math.prod(spec.piece), dtype=spec.wire_dtype).view(spec.piece).requires_grad_()
            for spec in leaves_in(TensorSpec, [specs[key][0] for key in _message(specs, blocks)])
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
            received = self.examples(specs, self.skipped)
            output, tapped = self.run(model, lambda: model(*batch[0], **batch[1]), specs, received)
        if _reaches(tensors_in((output, tapped)), [self.missing, *foreign]):
            raise InputError(
                f"the stage that ends with {self.own[-1]} needs a value or a parameter of another stage, "
                "and not only the outputs of the block before it. Let sw.plan choose the stages, or mark "
                'the parameter with "stage": "all".'
            )
        found |= {
            tap: [map_tensors(TensorSpec.of, value)] for tap, value in tapped.items() if tap not in specs
        }
        if self.is_last:
            found[""] = [TensorSpec.of(output)]
            pieces = iter(received)
            for key in _message(specs, self.skipped):
                own = [next(pieces) for _ in leaves_in(TensorSpec, specs[key][0])]
                if isinstance(key, Tap) and not _reaches([output], own):
                    raise InputError(
                        f"the loss reads a value from inside {key.block} in a way that a pipeline cannot "
                        "follow. Read it from an attribute of one of the block's modules."
                    )
        return found


def _message(specs: OutputSpecs, blocks: Sequence[str]) -> list[str | Tap]:
    """What the stage that ends with these blocks sends: the last one's output, and the taps of all."""
    return [*blocks[-1:], *(key for key in specs if isinstance(key, Tap) and key.block in blocks)]


def _reenact(module: nn.Module, tap: Tap, value: object) -> None:
    """Lets a value out of a skipped block as the block would have."""
    if isinstance(tap.key, str):
        vars(module)[tap.key] = value
    elif tap.key is None:
        with forward_replaced(module, lambda: value):
            module()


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
