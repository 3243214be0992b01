"""sw.verify: the sharded step, then one device's, and then any shortcuts that the job takes."""

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import nn

from ..._core.errors import InputError, cause_of, require_type
from ..._core.ops import ops
from ..._model.blank import mesh_of_model, require_filled
from ..._model.state import ParallelState, uncompiled
from .findings import Finding, Findings
from .ranks import Ranks
from .recording import Recording, Trace
from .reference import Reference
from .report import ROOT, Verification, report_of
from .shelf import Shelf
from .shortcuts import Shortcut
from .step import Step


def verify(model: nn.Module, /, *args: object, **kwargs: object) -> Verification:
    """Runs one step beside one device's, forward and backward, and names the first module that differs.

    One device's step runs a module at a time, so the model need not fit on one. Activations wait in a
    temporary file. The model, its gradients, the arguments and the generators stay as they were. Every rank
    must call this.

    Args:
        model: A parallelized model, or what `sw.compile` made of one. It runs in its present mode, and under
            the caller's autocast or `no_grad`.
        *args: Its arguments, as for a call. Backward starts at the loss, or else at every result that takes a
            gradient.
        **kwargs: Its keyword arguments.

    Returns:
        A `Verification`, with `ok` and `first`, which prints as a table.

    Raises:
        InputError: The model is on no real mesh, or its code cannot run on one device.
    """
    require_type(nn.Module, "a parallelized module", model=model)
    states = [state for state in map(ParallelState.of, model.modules()) if state]
    mesh = mesh_of_model(model) or (states[0].mesh if states else None)
    if mesh is None or ops.is_virtual(mesh):
        raise InputError(
            "this model is on no real mesh, so it has no sharded step to verify. "
            "Call sw.parallelize on it first, with a mesh from sw.mesh."
        )
    require_filled(model, mesh)
    step, ranks = Step(uncompiled(model), (args, kwargs)), Ranks(mesh)
    with Shelf() as shelf:
        with _eagerly():
            trace = Recording(step, ranks, shelf).run()
            findings, unchecked = _beside_one_device(step, trace, Findings(ranks, shelf))
        # A fault of the eager call would only show again, with less to say where it lies.
        if all(finding.share <= 1 for finding in findings):
            shortcut = Shortcut(step, trace, ranks, shelf, _eagerly)
            if any(uncompiled(module) is not module for module in model.modules()):
                findings += shortcut.compiled(model)
            state = ParallelState.of(model)
            if state and (state.pipeline or state.spec.micro_batches > 1) and trace.has_loss:
                if trace.draws:
                    unchecked.append("sw.step, whose micro-batches draw their own random numbers")
                else:
                    try:
                        findings += shortcut.planned(model)
                    except InputError as error:
                        unchecked.append(f"sw.step, which refuses this call: {cause_of(error).rstrip('.')}")
    return report_of((name for name, _ in model.named_modules()), findings, unchecked)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    # Importing Dynamo takes seconds, and without it nothing is compiled.
    compiles = "torch._dynamo" in sys.modules
    with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext():
        yield


def _beside_one_device(step: Step, trace: Trace, findings: Findings) -> tuple[list[Finding], list[str]]:
    def nudged(seed: int) -> None:
        # The model may insist on what a nudge spoils, and the comparisons up to there still count.
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
            Reference(step, trace, findings, seed).run()

    reference, failure = Reference(step, trace, findings), None
    try:
        reference.run()
    except (torch.OutOfMemoryError, InputError):
        raise
    except Exception as error:
        failure = error
    talkers = sorted(talker for talker in trace.talkers if isinstance(talker, str))
    for key in [key for key, finding in findings.all.items() if finding.module in talkers]:
        del findings.all[key]
    found = findings.calibrate(nudged)

    unchecked = [f"{module or ROOT}, which runs collectives of its own" for module in talkers]
    unchecked += [f"a local_map in {name or ROOT}, which {why}" for name, why in reference.skipped.values()]
    if trace.undropped:
        unchecked.append(
            "attention's dropout, which is turned off since its masks on CUDA depend on the layout"
        )
    if failure is not None:
        place = "backward" if reference.failed_in is None else reference.failed_in or ROOT
        cause = f"{place} fails on whole tensors with {type(failure).__name__}: {cause_of(failure)}"
        if all(finding.share <= 1 for finding in found):
            raise InputError(
                f"one device's step cannot run: {cause}\nMove code that needs shards into sw.local_map."
            ) from failure
        unchecked.append(f"the rest of the step, since {cause}")
    return found, findings.ranks.merged(list(dict.fromkeys(unchecked)), lambda first, _: first)
