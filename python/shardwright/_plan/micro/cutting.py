"""Decides how a step's batch is cut, and remembers the trials that the decision rests on."""

import functools
import warnings
import weakref
from typing import NamedTuple

import torch
from torch import nn

from ..._core.errors import PREFIX, InputError
from ..._core.ops import ops
from ..._core.walker import tensors_in
from ..._model.arguments import Arguments
from ..._model.blocks import find_blocks
from ..._model.state import ParallelState
from .facts import Fault, Findings
from .packed import (
    Bounds,
    Tokens,
    bounds_of,
    keeps_rows_apart,
    packed_piece,
    packed_rows,
    readings_of,
    sample_rows,
    without,
)
from .pieces import batch_size, choices_to_cut, has_packed, is_flattened, piece_count, piece_of
from .trial import trial

#: Per model, how many kinds of call are remembered. Sizes make no new kind.
KEPT_TRIALS = 16
UNMATCHED = "its images or sounds cannot be matched with their rows by the placeholder tokens"


class Cutting(NamedTuple):
    #: For each tensor among the arguments, whether it is cut.
    cut: list[bool]
    findings: Findings
    blocks: list[str]
    #: Why a pipeline's stages must take turns, once a step has shown that they must.
    obstacles: list[str]

    def pieces(self, state: ParallelState, arguments: Arguments) -> list[Arguments]:
        """One, if the batch cannot be cut."""
        planned = next((entry.shape[0] for entry in state.spec.inputs.values() if entry.shape), 0)
        count = piece_count(batch_size(arguments), state.spec.micro_batches, planned)
        if count > 1 and (fault := self.findings.fault):
            if fault.argument and not has_packed(arguments, self.cut):
                raise InputError(
                    f"{fault.argument} cannot be cut into micro-batches, yet it describes the whole batch: "
                    f"{fault.cause}. Give it an entry per row along dim 0, or plan with micro_batches=1."
                )
            warn_uncut(fault.cause)
            count = 1
        if count > 1 and not all(holds(batch_size(arguments)) for holds in self.findings.conditions):
            warn_uncut("the model compares or rounds the size of the batch, as in max(len(x), 4)")
            count = 1
        if count == 1 or not self.findings.packed:
            return [piece_of(arguments, self.cut, index, count) for index in range(count)]
        if (bounds := bounds_of(arguments, self.findings.packed)) is None:
            warn_uncut(UNMATCHED)
            return [arguments]
        return [packed_piece(arguments, self.cut, bounds, index, count) for index in range(count)]


_tried: "weakref.WeakKeyDictionary[ParallelState, dict[object, Cutting]]" = weakref.WeakKeyDictionary()


def warn_uncut(cause: str) -> None:
    warnings.warn(
        f"{PREFIX}sw.step runs the batch uncut, which takes more memory than planned, because {cause}. "
        "Change that, or plan with micro_batches=1.",
        stacklevel=1,
    )


def cutting_for(model: nn.Module, state: ParallelState, arguments: Arguments, afresh: bool) -> Cutting:
    tried, kind = _tried.setdefault(state, {}), _kind_of_call(model, arguments)
    if afresh or kind not in tried:
        tried[kind] = _try_choices(model, state, arguments)
    tried[kind] = tried.pop(kind)
    if len(tried) > KEPT_TRIALS:
        del tried[next(iter(tried))]
    return tried[kind]


def forget_trials(state: ParallelState) -> None:
    _tried.pop(state, None)


def _try_choices(model: nn.Module, state: ParallelState, arguments: Arguments) -> Cutting:
    names = {module: name for name, module in model.named_modules()}
    found = list(state.spec.blocks) or [names[block] for block in find_blocks(model) if block is not model]
    found = [] if isinstance(model, torch.jit.ScriptModule) else found  # Its modules run no hooks.
    blocks = {name: model.get_submodule(name) for name in found}
    run = functools.partial(trial, model, blocks, arguments, state.pipeline is not None)
    for tokens, bounds in readings_of(model, arguments) if state.spec.micro_batches > 1 else ():
        if packed := _try_packed(model, state, arguments, blocks, tokens, bounds):
            return packed
    failures = []
    for cut in choices_to_cut(arguments):
        failures.append(cutting := Cutting(cut, _agreed(run(cut), state.mesh), found, []))
        if cutting.findings.fault is None:
            return cutting
        if state.spec.micro_batches == 1 and cutting.findings.handovers is not None:
            break
    # A choice that the model can run on tells more than one that makes it raise.
    best = next((failure for failure in failures if failure.findings.handovers is not None), failures[0])
    if state.pipeline and best.findings.handovers is None:
        whole = _agreed(run([False] * len(best.cut)), state.mesh)
        return best._replace(
            findings=best.findings._replace(handovers=whole.handovers, buffers=whole.buffers)
        )
    return best


def _try_packed(
    model: nn.Module,
    state: ParallelState,
    arguments: Arguments,
    blocks: dict[str, nn.Module],
    tokens: Tokens,
    bounds: Bounds,
) -> Cutting | None:
    others, staged = without(arguments, tokens), state.pipeline is not None
    cut = next(choices_to_cut(others))
    text = _agreed(trial(model, blocks, others, staged, cut), state.mesh)
    if text.fault:
        return None
    sample = packed_rows(arguments, cut, bounds, sample_rows(bounds))
    whole = _agreed(trial(model, blocks, sample, staged, [False] * len(tensors_in(sample))), state.mesh)
    if whole.handovers is None:
        return None
    try:
        is_apart = keeps_rows_apart(model, list(blocks.values()), arguments, cut, bounds)
    except (ValueError, RuntimeError, IndexError):  # A row has not got its own entries.
        is_apart = False
    if ops.first_difference([str(is_apart)], state.mesh) >= 0 or not is_apart:
        return None
    findings = text._replace(
        known=text.known | whole.known,
        handovers=whole.handovers.union(text.handovers or ()),
        buffers={**text.buffers, **whole.buffers},
        packed=tokens,
    )
    return Cutting(cut, findings, list(blocks), [])


def _agreed(findings: Findings, mesh: str) -> Findings:
    """Code that works on a rank's own piece may show each rank other operators."""
    blamed = findings.fault and [findings.fault.argument]
    outline = blamed, findings.handovers is None, findings.surveys, [*findings.changes.values()]
    if ops.first_difference([repr(outline)], mesh) >= 0:
        return Findings(Fault("the model runs other operators on each rank"))
    return findings


def _kind_of_call(model: nn.Module, arguments: Arguments) -> object:
    rows, (args, kwargs) = batch_size(arguments), arguments
    tensors = [
        (t.dim(), t.dtype, t.requires_grad, t.dim() and len(t) == rows, is_flattened(t, rows))
        for t in tensors_in(arguments)
    ]
    options = [v if isinstance(v, bool | str) else type(v) for v in (*args, *kwargs.values())]
    modes = [module.training for module in model.modules()]
    return tuple(tensors), tuple(options), tuple(kwargs), tuple(modes), torch.is_grad_enabled()
