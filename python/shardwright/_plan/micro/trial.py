"""Finds out how a model's loss depends on the rows of its batch, by running it on two rows and on three."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat.range_masks import RangeMask
from ..._compat.torch_private import plugin_above_autograd
from ..._core.errors import PREFIX
from ..._core.walker import map_leaves, tensors_in
from ..._model.arguments import Arguments, require_loss
from ..._model.dry_run import dry_run
from ..block_calls import STATE_DEPTH, snapshot, without_dynamo
from ..taps import watching_taps
from .buffer_writes import BufferWrites
from .counts import lengths_by
from .facts import Fault, Findings, joined
from .first_run import SAMPLES, FirstRun, forget
from .pieces import batch_size, map_cut, rows_picked, tensor_names
from .second_run import SecondRun
from .watch import flat_tensors

#: These hand values to Python with no operator.
EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
#: Above autograd, the plugin would trade these calls' splits, with other operators on each rank.
ATTENTIONS = (nn.functional.scaled_dot_product_attention, nn.functional.multi_head_attention_forward)
#: The plugin's operators that change only where a tensor lies.
MOVES = ("shard", "reshard", "split_mask_indices", "with_whole_heads", "full")


class _AboveOperators(TorchFunctionMode):
    """Sees the calls whose operators would tell too little, or the wrong thing."""

    def __init__(self, run: FirstRun | SecondRun) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        run, kwargs = self.run, kwargs or {}
        if run.pauses or not run.pushed:
            return function(*args, **kwargs)
        if function in ATTENTIONS:
            # The rows go the same way without a mask of ranges, which would become dense here.
            args, kwargs = map_leaves(RangeMask, lambda *_: None, (args, kwargs))
            with plugin_above_autograd(False):
                return function(*args, **kwargs)
        if str(getattr(function, "__module__", "")).endswith(".shardwright"):
            return self.of_plugin(function, args, kwargs)
        if not isinstance(run, SecondRun):
            return function(*args, **kwargs)
        if function is Tensor.size or function == Tensor.shape.__get__:  # type: ignore[attr-defined]
            sizes, dims = run.sizes_of(args[0], args[0].shape), [*args[1:], *kwargs.values()]
            if dims in ([], [None]):
                return sizes
            if isinstance(dims[0], int) and -len(sizes) <= dims[0] < len(sizes):
                return sizes[dims[0]]
        if function in EXPORTS:
            run.note_read(function.__name__, [run.fact(args[0])], is_truth=False)
        if function is nn.functional.one_hot and (*args[1:], kwargs.get("num_classes", -1))[0] > 0:
            fault = run.fault  # On the CPU it reads its indices, but only to check them.
            result = function(*args, **kwargs)
            run.fault = fault
            return result
        return function(*args, **kwargs)

    def of_plugin(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        run, name = self.run, function.__name__.partition(".")[0]
        if name == "fused_linear":
            return function(*args, **kwargs)
        with run.paused():
            result = function(*args, **kwargs)
        if isinstance(run, FirstRun):
            for tensor in flat_tensors(args):
                run.sources.setdefault(tensor, (False, None))
            return result
        facts = [run.fact(tensor) for tensor in flat_tensors([*args, *kwargs.values()])]
        if name in MOVES:
            run.facts[result], run.memories[result] = facts[0], run.memory(args[0])
        elif flat_tensors(result) and (joined(facts).summary or any(fact.rows for fact in facts)):
            run.stop(f"the model works on the ranks' own pieces, by {name}")
        return result


def trial(
    model: nn.Module, blocks: Mapping[str, nn.Module], arguments: Arguments, staged: bool, cut: Sequence[bool]
) -> Findings:
    """`cut` says for each tensor among the arguments whether its dim 0 holds the rows. It leaves no trace."""
    arguments = snapshot(arguments, STATE_DEPTH + 2)
    buffers = BufferWrites(model, blocks) if staged else None
    first = FirstRun(tensor_names(model, arguments), cut, buffers)
    second = SecondRun(first, model)
    # Flattened labels, or positions with the rows in dim 1, may fail a check before any operator sees them.
    tensors = zip(first.names, tensors_in(arguments), cut, strict=True)
    count = max(batch_size(arguments), 1)
    suspect = next(
        (n for n, t, own in tensors if not own and any(size % count == 0 for size in t.shape)), None
    )
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(dry_run(model))
        scopes.enter_context(without_dynamo())
        # Kept casts would leave operators out of the second run.
        scopes.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        scopes.enter_context(torch.autograd.graph.saved_tensors_hooks(forget, _no_backward))
        runs: tuple[FirstRun | SecondRun, ...] = first, second
        for run, rows in zip(runs, SAMPLES, strict=True):
            sample = map_cut(arguments, cut, functools.partial(rows_picked, count, rows), Tensor.clone)
            try:
                taps = watching_taps(blocks if run is second else {}, second.note_tap)
                lengths = lengths_by(lambda t: t.size(0)) if run is second else contextlib.nullcontext()
                with run.attached(model, blocks), taps, lengths, _AboveOperators(run):
                    output = run.call(model, sample)
            except Exception as error:
                if str(error).startswith(PREFIX) or isinstance(error, torch.OutOfMemoryError):
                    raise
                cause = f"on {len(rows)} rows the model raises {type(error).__name__}: {error}".rstrip(".")
                return Findings(Fault(cause, first.blamed or suspect))
            loss, output = require_loss(output), None
            if buffers and run is first:
                buffers.look("")
        return second.findings(loss)._replace(buffers=buffers.found() if buffers else {})


def _no_backward(_: object) -> Tensor:
    raise RuntimeError("it runs a backward pass of its own")
