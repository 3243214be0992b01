"""Makes each micro-batch's call stand for the whole batch, so that the step is the mean of those calls.

Where the model sums over rows, it gets the batch's total if that is known, and else `count` times its own
sum, which serves a loss that is affine in it. Either way the gradient there is `count` times its own.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.walker import tensors_in
from ..._model.arguments import Arguments
from .facts import Findings, Size, Sum
from .packed import without
from .rows import EXTREMES, LIKELIHOODS
from .tape import Tape
from .watch import Place, Watcher, bound, flat_tensors, name_of, written_by

#: A new term of a loss cannot do without one of these, or an operator named `..._loss`.
REDUCTIONS = {"sum", "nansum", "mean", "dot", "var", "std", "linalg_vector_norm", "logsumexp", *EXTREMES}

#: A numerator, and for a mean its denominator.
Fraction = tuple[Tensor, Any]


@functools.cache
def _reduces(op: Any) -> bool:
    return name_of(op) in REDUCTIONS or "loss" in name_of(op) or "cross_entropy" in name_of(op)


class Sums(Watcher):
    """For one step. Blocks with no sum over rows run unwatched, at full speed."""

    def __init__(self, findings: Findings, pieces: Sequence[Arguments]) -> None:
        super().__init__()
        self.findings, self.pieces, self.count = findings, pieces, len(pieces)
        self.ops = {place.op for place in (*findings.changes, *findings.truths)}
        self.blocks = {place.block for place in findings.changes}
        self.ahead = {
            place
            for place, change in findings.changes.items()
            if isinstance(change, Sum) and (not change.late or change == Sum("likelihood", late=True))
        }
        self.surveying = False
        self.early_totals: dict[Place, Tensor] = {}
        #: By stage too, since each stage of a rank runs the code before its blocks.
        self.late_totals: dict[tuple[int, Place], Fraction] = {}
        #: Set if a call has left the path that the trial took. Its result is then worth nothing.
        self.strayed = False
        self.index = self.stage = 0
        self.tape: Tape | None = None
        self.past_first_block = False
        self.passed: set[Place] = set()
        #: Results whose gradients are to be scaled, once autograd has given them a node.
        self.unscaled: list[tuple[Tensor, float]] = []

    def run(self, model: nn.Module, index: int, stage: int = 0) -> object:
        self.index, self.stage, self.past_first_block, self.passed = index, stage, False, set()
        try:
            output = self.call(model, self.pieces[index])
        finally:
            self.tape = None
            self.scale_gradients()
        self.strayed |= not self.findings.expected <= self.passed
        return output

    @contextlib.contextmanager
    def survey(self) -> Iterator[None]:
        """Calls within this only add up the late sums."""
        self.surveying = True
        yield
        self.surveying = False
        torch.clear_autocast_cache()  # It may hold casts that lead to no gradient.

    def arrive(self, arguments: Arguments) -> None:
        if self.index == 0 and self.ahead - self.early_totals.keys():
            self.tape = Tape(self.rows_in(arguments))

    def rows_in(self, arguments: Arguments) -> list[Tensor]:
        return tensors_in(without(arguments, self.findings.packed))

    def enter_block(self, name: str) -> bool:
        self.past_first_block = True
        self.scale_gradients()
        return name in self.blocks

    def scale_gradients(self) -> None:
        while self.unscaled:
            tensor, factor = self.unscaled.pop()
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(_scaled, factor))

    def operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.scale_gradients()
        change = truth = None
        if op in self.ops or _reduces(op):
            self.passed.add(place := self.place(op))
            change, truth = self.findings.changes.get(place), self.findings.truths.get(place)
            # Masks are built in several ways, depending on whether any row is padded.
            # Code that unpacks images runs once for each.
            usual = place._replace(turn=1) if self.findings.packed else place
            if usual not in self.findings.known and _reduces(op):
                self.strayed |= self.past_first_block or any(t.requires_grad for t in flat_tensors(args))
        if isinstance(change, Sum):
            result = self.summed(place, change, op, args, kwargs)
            if self.tape and not change.late:
                self.tape.record_constant(flat_tensors(result)[0])
            return result
        factor: float = 1
        if isinstance(change, Size) and change.power is None:
            self.strayed |= bound(op, args, kwargs)[change.argument] != 0
        elif isinstance(change, Size) and change.power:
            factor, values = self.count**change.power, bound(op, args, kwargs)
            values[change.argument] *= factor
            names = list(values)
            args, kwargs = (
                [values[name] for name in names[: len(args)]],
                {name: values[name] for name in kwargs},
            )
        result = op(*args, **kwargs)
        self.strayed |= truth is not None and result != truth
        if factor != 1:  # Autograd has saved the micro-batch's number.
            self.unscaled.append((result, 1 / factor if name_of(op) == "div" else factor))
        if self.tape and not self.block:
            self.tape.record(op, args, kwargs, result)
        return result

    def summed(self, place: Place, change: Sum, op: Any, args: Any, kwargs: Any) -> Any:
        values = bound(op, args, kwargs)
        if place in self.ahead and place not in self.early_totals:
            if self.tape is None:
                self.strayed = True
                return op(*args, **kwargs)
            self.early_totals[place] = self.total_ahead(self.tape, change, op, values)
        result = op(*args, **kwargs)
        own, *others = flat_tensors(result)
        factor: float = 1 if change.kind != "sum" else self.count
        if not change.late and change.kind != "likelihood":
            value = self.early_totals[place].clone()
        elif not self.findings.surveys and change.kind == "sum":
            value = own * self.count
        elif not self.findings.surveys or not change.late:
            others = [self.early_totals[place] / self.count]
            value = _fraction(change, values, result)[0] / others[0]
        elif self.surveying:
            share = _fraction(change, values, result)
            total = self.late_totals.get((self.stage, place), (0, 0))
            self.late_totals[self.stage, place] = total[0] + share[0], total[1] + share[1]
            return result
        elif (self.stage, place) not in self.late_totals:
            self.strayed = True
            return result
        else:
            value, count = self.late_totals[self.stage, place]
            value = value.clone() if change.kind == "sum" else value / count
            if change.kind == "likelihood":
                others = [count / self.count]
            elif change.kind == "mean":
                factor = values["self"].numel() * self.count / max(count, 1)
        value = own.copy_(value) if written_by(op, args, kwargs) else value.to(own.dtype)
        if factor != 1:
            self.unscaled.append((value, factor))
        # A likelihood's backward divides by its second result.
        return (
            (value, others[0].to(own.dtype))
            if name_of(op) in LIKELIHOODS
            else (value, *others)
            if others
            else value
        )

    def total_ahead(self, tape: Tape, change: Sum, op: Any, values: dict[str, Any]) -> Tensor:
        """Over all micro-batches, of what depends only on the arguments. For a likelihood, of its weights."""
        function, wanted = functools.partial(_apart, op, list(values)), list(values.values())
        if change.kind == "likelihood":
            dtype = torch.promote_types(values["self"].dtype, torch.float32)
            function = functools.partial(_weight_of_targets, dtype)
            wanted = [values["target"], values["weight"], values["ignore_index"]]
        replay = tape.replayer(wanted)
        shares = [function(*wanted), *(function(*replay(self.rows_in(piece))) for piece in self.pieces[1:])]
        if change.kind in ("max", "min"):
            return functools.reduce(torch.maximum if change.kind == "max" else torch.minimum, shares)
        total = functools.reduce(torch.add, map(_widened, shares))
        return total / self.count if change.kind == "mean" else total


def _apart(op: Any, names: list[str], *values: Any) -> Tensor:
    """The operator's first result, with no write to its first operand."""
    first = values[0].clone() if written_by(op, values, {}) else values[0]
    return flat_tensors(op(first, **dict(zip(names[1:], values[1:], strict=True))))[0]


def _weight_of_targets(dtype: torch.dtype, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    counts = target != ignored
    return (counts if weight is None else weight.take((target * counts).long()) * counts).sum(dtype=dtype)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _fraction(change: Sum, values: dict[str, Any], result: Any) -> Fraction:
    """A micro-batch's share of the total. The mean of nothing is NaN, but adds nothing."""
    own, *others = map(_widened, flat_tensors(result))
    if change.kind == "likelihood":
        return own.masked_fill(others[0] == 0, 0) * others[0], others[0]
    if change.kind == "mean":
        count = values["self"].numel()
        return own * count if count else torch.zeros_like(own), count
    return own, 0


def _scaled(factor: float, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else gradient * factor for gradient in gradients)
