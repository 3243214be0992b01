"""One stage of a pipeline, cut from a model that knows nothing of it.

A stage calls the whole model. Modules of earlier stages are skipped. They answer with what they returned on
their own stage, with NaNs for the tensors that nothing needs any more. The call is abandoned after the
stage's own last block. Whatever else the blocks need, such as masks, is thus made by the model itself. The
values of taps travel to the last stage, and come out of the skipped blocks again.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.range_masks import with_dense_masks
from ..._compat.torch_private import is_in_autograd_function, versions
from ..._core.tensors import full
from ..._model.arguments import require_loss
from ..._model.blocks import forward_replaced
from ..._model.entries import Abandoned
from ..block_calls import around_calls
from ..taps import Tap, watching_taps
from .cargo import Cargo, Record, Uncarried
from .link import Message


class Routes(NamedTuple):
    """What travels between the stages, beside the outputs of the block before each."""

    taps: frozenset[Tap] = frozenset()
    #: By a block and a position among its outputs: the last stage that needs that tensor. Position -1 is
    #: for the tensors that a trial cannot see, which go as far as any of the block's others.
    outputs: Mapping[tuple[str, int], int] = {}


class _StageEnd(Abandoned):
    """Leaves the model's forward."""


def _end(*_: object, **__: object) -> None:
    raise _StageEnd


class Stage:
    """For one step."""

    def __init__(
        self,
        index: int,
        modules: Mapping[str, tuple[nn.Module, int]],
        routes: Routes,
        mesh: str,
        device: torch.device,
    ) -> None:
        """`modules` are those that run on one stage only, each with that stage, in the order of the plan."""
        self.index, self.routes, self.mesh = index, routes, mesh
        self.skipped = {name: module for name, (module, stage) in modules.items() if stage < index}
        self.own = {name: module for name, (module, stage) in modules.items() if stage == index}
        self.later = [module for module, stage in modules.values() if stage > index]
        #: All that skipped modules make up derives from this leaf, so no gradient must reach it.
        self.missing = torch.full((), math.nan, device=device, requires_grad=True)

    def forward(self, call: Callable[[], object], arrived: Message | None) -> Message:
        """For the next stage. The last stage's has the loss as its only piece."""
        run = _StageCall(self, Cargo(arrived, self.mesh, self.missing))
        with contextlib.ExitStack() as scopes:
            for name, module in self.skipped.items():
                scopes.enter_context(forward_replaced(module, functools.partial(run.skip, name)))
            if not self.later:
                return Message(None, [full(require_loss(call()))])
            for name, module in self.own.items():
                note = functools.partial(run.note_output, name)
                scopes.enter_context(around_calls(module, contextlib.nullcontext, note))
            scopes.enter_context(watching_taps(self.own, run.note_tap, self.routes.taps))
            scopes.enter_context(nn.Module.register_forward_hook([*self.own.values()][-1], _end))
            # The model may leave the last block out, as it does an encoder of images in a batch without any.
            for module in self.later:
                scopes.enter_context(forward_replaced(module, _end))
            with contextlib.suppress(_StageEnd):
                call()
        return run.message()


class _StageCall:
    def __init__(self, stage: Stage, cargo: Cargo) -> None:
        self.stage, self.cargo = stage, cargo
        #: Per skipped module, the records of the calls that are yet to be replayed, each with its taps.
        self.waiting: dict[str, list[list[Record]]] = {}
        #: The last call so far. If it was on this stage, its tensors, and their versions then.
        self.latest: Record | None = None
        self.tensors: dict[int, Tensor] = {}
        self.versions: list[int] = []
        for record in cargo.records:
            if isinstance(record.source, Tap):
                self.waiting[record.source.block][-1].append(record)
            else:
                self.waiting.setdefault(record.source, []).append([record])
                self.latest = record

    def skip(self, name: str, /, *_: object, **__: object) -> Any:
        if not self.waiting.get(name):
            raise Uncarried(
                f"{name} is called again after its stage has ended. Plan with a batch like this one"
            )
        own, *taps = self.waiting[name].pop(0)
        for record in taps:
            tap = record.source
            assert isinstance(tap, Tap)
            _reenact(self.stage.skipped[name].get_submodule(tap.module), tap, self.cargo.replay(record))
        output = self.cargo.replay(own)
        if own is self.latest:
            self.cargo.fillers.clear()
        return output

    def note_output(self, name: str, output: object) -> None:
        if is_in_autograd_function():
            raise Uncarried(
                f"{name} is called inside a torch.autograd.Function. Checkpoint with use_reentrant=False"
            )
        self.tensors = self.cargo.add(name, with_dense_masks(output))
        self.latest, self.versions = self.cargo.records[-1], versions([*self.tensors.values()])
        is_last = name == next(reversed(self.stage.own))
        for position, tensor in self.tensors.items():
            if is_last or self.is_needed(name, position):
                self.cargo.load(self.latest, position, tensor)

    def note_tap(self, tap: Tap, value: object) -> None:
        for position, tensor in self.cargo.add(tap, value).items():
            self.cargo.load(self.cargo.records[-1], position, tensor)

    def is_needed(self, source: str | Tap, position: int) -> bool:
        return (
            isinstance(source, Tap)
            or self.stage.routes.outputs.get((source, max(position, -1)), 0) > self.stage.index
        )

    def message(self) -> Message:
        for (position, tensor), version in zip(self.tensors.items(), self.versions, strict=True):
            if self.latest and position not in self.latest.pieces and versions([tensor]) == [version]:
                self.cargo.load(self.latest, position, tensor)
        return self.cargo.message(lambda own, k: own is self.latest or self.is_needed(own.source, k))


def tapped_pieces(message: Message) -> dict[Tap, list[Tensor]]:
    """Those that could take a gradient."""
    records, _ = message.note
    return {
        record.source: [t for n in record.pieces.values() if (t := message.pieces[n]).is_floating_point()]
        for record in records
        if isinstance(record.source, Tap)
    }


def _reenact(module: nn.Module, tap: Tap, value: object) -> None:
    """Lets a value out of a skipped block as the block would have."""
    if tap.attribute is not None:
        vars(module)[tap.attribute] = value
    else:
        with forward_replaced(module, lambda: value):
            module()
