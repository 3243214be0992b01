"""A trial's second run, which follows the rows from the arguments to the loss."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._compat.torch_private import is_in_autograd_function, saved_tensors_packer
from ..._core.walker import tensors_in
from ..._model.arguments import Arguments
from ..taps import Tap
from .counts import MORE, counted
from .facts import AFFINE, CURVED, EXACT, Fact, Fault, Findings, Handover, Size, Sum, joined
from .first_run import FACTORIES, SAMPLES, FirstRun, Note, forget
from .rows import Mixed, Operation, Outcome, Rows, check_indices, follow, is_mask
from .watch import Place, Watcher, bound, flat_tensors, name_of, written_by

READS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero"}
TERMWISE = {
    "add",
    "sub",
    "rsub",
    "neg",
    "clone",
    "copy",
    "_to_copy",
    "stack",
    "cat",
    "sum",
    "mean",
    "_unsafe_view",
}
PRODUCTS = {"mul", "mm", "mv", "dot", "bmm"}
#: Of the batch's size, in a Python number.
POWERS = (1, -1, 2, -2, 0.5, -0.5)


@dataclasses.dataclass
class _Memory:
    """What a tensor shares with its views."""

    is_temporary: bool
    written: Fact | None = None


class SecondRun(Watcher):
    def __init__(self, first: FirstRun, model: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.facts, self.memories = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for name, parameter in model.named_parameters():
            self.facts[parameter] = Fact(late=True, origins=frozenset([Handover(name, is_parameter=True)]))
        self.known: set[Place] = set()
        self.changes: dict[Place, Sum | Size] = {}
        #: Places that cannot be changed, with the reason.
        self.fixed: dict[Place, str] = {}
        #: What Python's branches depend on.
        self.branches: list[Fact] = []
        self.truths: dict[Place, bool] = {}
        #: What reaches Python or decides a shape, and so may matter without entering the loss.
        self.steering: set[Handover] = set()
        self.fault: Fault | None = None
        self.unrepeatable: Place | None = None
        self.conditions: list[Callable[[int], bool]] = []
        #: A length has depended on values; and it was the same in both runs, so its uses do not show.
        self.ragged = self.blind = False

    def arrive(self, arguments: Arguments) -> None:
        for tensor, name, cut in zip(tensors_in(arguments), self.first.names, self.first.cut, strict=True):
            owners = torch.arange(len(SAMPLES[1]), device="cpu")
            rows = Rows(0, owners.repeat_interleave(len(tensor) // len(owners))) if cut else None
            names = frozenset([name] if tensor.dim() and not cut else [])
            self.facts[tensor] = Fact(rows, late=tensor.requires_grad, arguments=names)

    def note_rows(self, tensor: Tensor) -> None:
        is_cut = any(self.first.cut) and len(tensor) == len(SAMPLES[1])
        self.facts[tensor] = Fact(
            Rows(0, torch.arange(len(tensor), device="cpu")) if is_cut else None, late=True
        )

    def fact(self, tensor: Tensor) -> Fact:
        own: Fact | None = self.facts.get(tensor)
        if own is None and self.first.sources.get(tensor, (False,))[0]:
            self.stop("the model keeps values of one call for the next")
        elif own is None and tensor not in self.first.sources:
            own = _faulty(Fact(), "a tensor is made by code that shows no operators, such as cuDNN's RNN")
        own = own or Fact(late=tensor.requires_grad)
        if (written := self.memory(tensor).written) is None or written is own:
            return own
        both = joined([own, written])
        if written.rows and not own.rows:
            both = _faulty(both, "rows are written into a tensor that has none")
        rows = own.rows and dataclasses.replace(
            own.rows, positions=own.rows.positions or bool(written.rows and written.rows.positions)
        )
        return dataclasses.replace(both, rows=rows)

    def memory(self, tensor: Tensor) -> _Memory:
        memory: _Memory = self.memories.setdefault(tensor, _Memory(is_temporary=False))
        return memory

    def sizes_of(self, tensor: Tensor, sizes: torch.Size) -> torch.Size:
        """Outside the blocks, the size that counts the rows is one of counts.py."""
        rows = None if self.block else self.facts.get(tensor, Fact()).rows
        if rows is None or rows.ragged or sizes[rows.dim] % MORE:
            return sizes
        each = sizes[rows.dim] // MORE
        living = weakref.ref(self)  # The conditions outlive the trial, and must not keep the model alive.

        def note(condition: Callable[[int], bool]) -> None:
            if (run := living()) and run.calling and not run.block and not run.pauses:
                run.conditions.append(condition)

        own = counted(sizes[rows.dim], lambda count: each * count, note)
        return torch.Size([*sizes[: rows.dim], own, *sizes[rows.dim + 1 :]])

    def stop(self, cause: str) -> None:
        self.fault = self.fault or Fault(cause)

    def leave_block(self, name: str, output: object) -> None:
        self.truths.clear()
        for position, tensor in enumerate(tensors_in(output)):
            self.hand_over(tensor, Handover(name, position))

    def note_tap(self, tap: Tap, value: object) -> None:
        """A tensor that the block also returns may be read in either way."""
        for tensor in tensors_in(value):
            if tensor.is_floating_point() and tensor in self.facts:
                for way in self.fact(tensor).origins:
                    if way.block == tap.block and way.tap is None:
                        self.hand_over(tensor, way._replace(tap=tap))

    def hand_over(self, tensor: Tensor, way: Handover) -> None:
        """A tensor that the block has only passed through may still be had where it came from."""
        fact = self.fact(tensor)
        handovers = fact.handovers | _read_by(way.block, fact)
        earlier = frozenset() if Handover(way.block) in fact.origins else fact.origins
        self.facts[tensor] = dataclasses.replace(fact, origins=earlier | {way}, handovers=handovers)
        if written := (memory := self.memory(tensor)).written:
            memory.written = dataclasses.replace(written, origins=frozenset())

    def note_read(self, place: object, facts: Sequence[Fact], is_truth: bool) -> None:
        """A branch on what is known ahead goes one device's way. A number could end up anywhere."""
        fact = joined(facts)
        if fact.fault:
            self.fault = self.fault or fact.fault
        elif any(f.rows for f in facts) or (fact.summary and (fact.degree or not is_truth)):
            self.stop(f"Python reads a value that depends on the batch, by {place}")
        self.branches.append(fact)
        self.note_steering(facts)

    def note_steering(self, facts: Sequence[Fact]) -> None:
        """Outside the blocks, all later stages run this code again, and must go the same way."""
        fact = joined(facts)
        ways = fact.handovers | (_read_by(self.block, fact) if self.block else fact.origins)
        self.steering |= {way for way in ways if way.is_parameter or way.output is not None}

    def operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        place, values, name = self.place(op), bound(op, args, kwargs), name_of(op)
        self.known.add(place)
        operands, written = flat_tensors(list(values.values())), written_by(op, args, kwargs)
        if name == "lift_fresh":
            self.facts[operands[0]] = Fact()
        facts = {id(tensor): self.fact(tensor) for tensor in operands}
        check_indices(op, values)
        result = op(*args, **kwargs)
        results = flat_tensors(result)
        if values.get("generator") is not None:
            self.unrepeatable = place
        if name in READS:
            self.note_read(place, list(facts.values()), isinstance(result, bool))
            if isinstance(result, bool) and self.branches[-1].summary:
                self.truths[place] = result
        elif torch.Tag.dynamic_output_shape in op.tags:
            selects = name in ("index", "masked_select")
            self.note_steering([facts[id(t)] for t in operands if is_mask(t) or not selects])
        if name == "_grouped_mm" and values["offs"] is not None:
            # The groups' ends only say which of this micro-batch's rows go to which expert.
            ends = facts[id(values["offs"])]
            self.fixed |= dict.fromkeys(ends.places, "both groups the rows and enters the loss")
            if ends.summary:
                facts[id(values["offs"])] = Fact(late=True, fault=ends.fault)
        aliases = op.is_view or torch.Tag.inplace_view in op.tags
        found = self.results_of(place, values, results, facts, written) if results else []
        for tensor, fact in zip(results, found, strict=True):
            self.facts[tensor] = fact
            if not any(tensor is own for own in operands):
                self.memories[tensor] = self.memory(operands[0]) if aliases else _Memory(is_temporary=True)
        if name == "lift_fresh":
            self.memory(results[0]).is_temporary = True
        for tensor in () if aliases else written:
            if not self.memory(tensor).is_temporary:
                self.stop(f"{place} changes a buffer or an argument, as running statistics do")
            if not any(tensor is own for own in results):
                self.facts[tensor] = _faulty(joined(facts.values()), f"{place} has no rule")
            self.memory(tensor).written = self.facts[tensor]
        return result

    def results_of(
        self,
        place: Place,
        values: dict[str, Any],
        results: list[Tensor],
        facts: dict[int, Fact],
        written: list[Tensor],
    ) -> list[Fact]:
        op, name = place.op, name_of(place.op)
        now, before = Note.of(op, values, results), self.first.notes.get(place)
        has_rows = any(fact.rows for fact in facts.values())
        fact = joined(facts.values())
        if name in FACTORIES and not (name == "normal" and facts):
            fact = Fact(late=fact.late and name.endswith("_like"))
            has_rows = False
        elif not op.is_view and any(
            own.content == "nothing" and key not in map(id, written) for key, own in facts.items()
        ):
            fact = _faulty(fact, f"{place} reads what a kernel wrote that is no operator")
        if self.block or torch.Tag.nondeterministic_seeded in op.tags:
            fact = dataclasses.replace(fact, late=True)
        if self.block:
            origins = frozenset([Handover(self.block)])
            fact = dataclasses.replace(
                fact, origins=origins, handovers=fact.handovers | _read_by(self.block, fact)
            )
        if fact.fault:
            return [fact] * len(results)
        try:
            if before is None or [*map(len, before.shapes)] != [*map(len, now.shapes)]:
                if now.numbers or not has_rows:
                    raise Mixed("runs only for some sizes of batch")
                before = now
            pairs = zip(now.shapes, before.shapes, strict=True)
            grown = [[d for d in range(len(a)) if a[d] != b[d]] for a, b in pairs]
            outcomes: Sequence[Outcome] = [None] * len(results)
            if has_rows:
                rows_of, is_zero = (lambda t: facts[id(t)].rows), (lambda t: facts[id(t)].content == "zeros")
                outcomes = follow(
                    Operation(place, values, results, rows_of, is_zero, grown, now.sizes != before.sizes)
                )
            elif any(grown):
                if len(grown[0]) > 1 or name not in (*FACTORIES, "expand", "repeat", "arange"):
                    raise Mixed("makes values that depend on the rows' places in the batch")
                outcomes = [Rows.alike(grown[0][0], results[0].size(grown[0][0]), name == "arange")]
            elif now.sizes != before.sizes and name not in FACTORIES:
                raise Mixed("depends on the size of the batch")
            if name != "arange" or not any(grown):
                fact = self.with_size(place, fact, now.numbers, before.numbers)
            fact = dataclasses.replace(fact, degree=_degree(op, values, facts, results[0]))
            return [
                self.result(place, values, facts, fact, has_rows, *triple)
                for triple in zip(results, outcomes, grown, strict=True)
            ]
        except Mixed as mixed:
            return [_faulty(fact, f"{place} {mixed}")] * len(results)

    def result(
        self,
        place: Place,
        values: dict[str, Any],
        facts: dict[int, Fact],
        fact: Fact,
        has_rows: bool,
        tensor: Tensor,
        outcome: Outcome,
        grown: list[int],
    ) -> Fact:
        name = name_of(place.op)
        if name in FACTORIES:
            fact = dataclasses.replace(
                fact, content="zeros" if "zeros" in name else "nothing" if "empty" in name else None
            )
            if name.endswith("_like") and (like := facts[id(values["self"])].rows):
                outcome = dataclasses.replace(Rows.alike(like.dim, len(like.owners)), ragged=like.ragged)
        elif place.op.is_view:
            fact = dataclasses.replace(fact, content=next(iter(facts.values())).content)
        if outcome is None:
            return _faulty(fact, f"{place} mixes rows") if has_rows else fact
        if any(own.degree for own in facts.values()) and name not in FACTORIES:
            raise Mixed("hands a sum over all rows back to each row")
        if set(grown) - ({outcome.dim} if isinstance(outcome, Rows) else set()):
            raise Mixed("mixes rows")
        if isinstance(outcome, Rows):
            if outcome.positions and (tensor.is_floating_point() or tensor.dtype == torch.bool):
                raise Mixed("uses the rows' places in the batch")
            if outcome.ragged and not any(own.rows and own.rows.ragged for own in facts.values()):
                self.ragged, self.blind = True, self.blind or not grown
            names = fact.arguments if outcome.positions else frozenset()
            return dataclasses.replace(
                fact, rows=outcome, summary=False, arguments=names, late=fact.late or outcome.ragged
            )
        if fact.late and outcome in ("max", "min"):
            raise Mixed("takes an extreme over all rows")
        ragged = any(own.rows and own.rows.ragged for own in facts.values())
        counted = flat_tensors([values["target"], values["weight"]]) if outcome == "likelihood" else []
        late_count = any(facts[id(t)].late for t in counted) or (bool(counted) and bool(self.block))
        self.change(place, Sum(outcome, fact.late, late_count))
        degree = CURVED if late_count or (ragged and outcome == "mean") else AFFINE if fact.late else EXACT
        return dataclasses.replace(
            fact, summary=True, degree=degree, places=fact.places | {place}, arguments=frozenset()
        )

    def with_size(self, place: Place, fact: Fact, now: dict[str, Any], before: dict[str, Any]) -> Fact:
        """Notes a Python number that grows with the batch, as in `x.sum() / len(x)`."""
        scales = name_of(place.op) in ("mul", "div")
        changed = [key for key, number in now.items() if repr(number) != repr(before.get(key))]
        if (changed and self.ragged) or (self.blind and scales and now and not self.block):
            raise Mixed("may use a length that depends on values")
        if not changed and name_of(place.op) == "mul" and now.get("other") == 0 and not self.block:
            self.changes[place] = Size("other", None)
            return dataclasses.replace(fact, places=fact.places | {place})
        if not changed:
            return fact
        key, growth = changed[0], len(SAMPLES[1]) / len(SAMPLES[0])
        powers = [p for p in POWERS if math.isclose(now[key], before.get(key, 0) * growth**p, rel_tol=1e-6)]
        if len(changed) > 1 or not powers or (fact.late and not scales):
            raise Mixed("takes a number that changes with the size of the batch, or from call to call")
        self.change(place, Size(key, powers[0]))
        return dataclasses.replace(fact, places=fact.places | {place})

    def change(self, place: Place, change: Sum | Size) -> None:
        self.changes[place] = change
        if is_in_autograd_function():
            self.fixed[place] = "spans the batch inside a torch.autograd.Function"
        elif saved_tensors_packer() is not forget:
            self.fixed[place] = "spans the batch inside a recomputed part"

    def findings(self, loss: Tensor) -> Findings:
        fact = self.fact(loss)
        surveys = fact.degree == CURVED
        # An affine loss takes the mean of the micro-batches' means anyway.
        changes = {
            place: change
            for place, change in self.changes.items()
            if any(place in root.places for root in (fact, *self.branches))
            and (surveys or change != Sum("mean", late=True))
        }
        for place in (place for place in changes if place in self.fixed):
            self.stop(f"{place} {self.fixed[place]}")
        if surveys and self.unrepeatable:
            self.stop(f"the loss needs two passes, but {self.unrepeatable} draws from a generator of its own")
        expected = frozenset(place for place in changes if place in fact.places and not place.block)
        fault = self.fault or fact.fault
        handovers = fact.handovers | fact.origins | self.steering
        found = Findings(fault, changes, expected, frozenset(self.known), surveys, handovers, self.truths)
        return found._replace(conditions=tuple(self.conditions))


def _faulty(fact: Fact, cause: str) -> Fact:
    return dataclasses.replace(fact, fault=fact.fault or Fault(cause, min(fact.arguments, default=None)))


def _read_by(block: str, fact: Fact) -> set[Handover]:
    return {
        origin._replace(reader=block)
        for origin in fact.origins
        if not f"{origin.block}.".startswith(f"{block}.")
    }


def _degree(op: Any, values: dict[str, Any], facts: dict[int, Fact], result: Tensor) -> int:
    name, operands = name_of(op), flat_tensors(list(values.values()))
    degrees = [facts[id(tensor)].degree for tensor in operands]
    if not any(degrees) or name in FACTORIES:
        return EXACT
    if not result.is_floating_point() and any(tensor.is_floating_point() for tensor in operands):
        return CURVED
    if op.is_view or name in TERMWISE:
        return max(degrees)
    if name in PRODUCTS:
        return min(sum(degrees), CURVED)
    if name == "div" and not values.get("rounding_mode") and not any(degrees[1:]):
        return degrees[0]
    return max(degrees) if name == "where" and not degrees[0] else CURVED
