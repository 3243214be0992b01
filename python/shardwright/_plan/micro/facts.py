"""What a trial knows about each tensor, and what it finds out about the model."""

import dataclasses
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from ..taps import Tap
from .buffer_writes import BufferWrite
from .rows import Reduction, Rows
from .watch import Place

#: A Fact's degree.
EXACT, AFFINE, CURVED = range(3)


class Fault(NamedTuple):
    """Why a batch cannot be cut."""

    cause: str
    #: An argument that stayed whole, and is to blame.
    argument: str | None = None


class Handover(NamedTuple):
    """A value from one block is read in another, or after them all if `reader` is empty."""

    block: str
    #: Its position among the tensors that the block returns, if it is one of them.
    output: int | None = None
    reader: str = ""
    tap: Tap | None = None
    #: Then `block` is a parameter's name.
    is_parameter: bool = False


@dataclasses.dataclass(frozen=True)
class Fact:
    rows: Rows | None = None
    #: It has no rows, but was computed from sums over them.
    summary: bool = False
    #: How it depends on sums that are known only once every micro-batch has run.
    degree: int = EXACT
    #: It cannot be computed ahead of its micro-batch: it took weights, random numbers or a block.
    late: bool = False
    fault: Fault | None = None
    #: The sums, and the uses of the batch's size, that went into it.
    places: frozenset[Place] = frozenset()
    #: The uncut arguments that went into it, until it meets the rows.
    arguments: frozenset[str] = frozenset()
    #: The blocks that it comes from directly, and the handovers before those.
    origins: frozenset[Handover] = frozenset()
    handovers: frozenset[Handover] = frozenset()
    content: Literal["zeros", "nothing"] | None = None


def joined(facts: Iterable[Fact]) -> Fact:
    """Of a tensor that is computed from these, but for where its rows lie."""
    facts = list(facts)
    return Fact(
        summary=any(fact.summary for fact in facts),
        degree=max((fact.degree for fact in facts), default=EXACT),
        late=any(fact.late for fact in facts),
        fault=next((fact.fault for fact in facts if fact.fault), None),
        places=frozenset().union(*(fact.places for fact in facts)),
        arguments=frozenset().union(*(fact.arguments for fact in facts)),
        origins=frozenset().union(*(fact.origins for fact in facts)),
        handovers=frozenset().union(*(fact.handovers for fact in facts)),
    )


class Sum(NamedTuple):
    """An operator that reduces the rows."""

    kind: Reduction
    late: bool
    #: For a likelihood: its targets or class weights are late too.
    late_count: bool = False


class Size(NamedTuple):
    """An operator with a Python number that is proportional to a power of the batch's size."""

    argument: str
    #: None for a factor that was zero, as in a warm-up, and so hid its power.
    power: float | None


class Findings(NamedTuple):
    fault: Fault | None = None
    #: What a micro-batch must do otherwise than a batch of its own would.
    changes: Mapping[Place, Sum | Size] = types.MappingProxyType({})
    #: Those of them that every call passes outside the blocks.
    expected: frozenset[Place] = frozenset()
    #: Every place that the trial has passed.
    known: frozenset[Place] = frozenset()
    #: The loss is not affine in the late sums, so a forward pass must find their totals first.
    surveys: bool = False
    #: None if the trial did not get to the loss.
    handovers: frozenset[Handover] | None = None
    #: What Python's branches on the batch read after the last block. The trial knows only those ways.
    truths: Mapping[Place, bool] = types.MappingProxyType({})
    #: The buffers that a call changes. Only a pipeline's trial looks for them.
    buffers: Mapping[str, BufferWrite] = types.MappingProxyType({})
    #: Each tells whether the model's Python treats a batch of so many rows as it did the trial's.
    conditions: tuple[Callable[[int], bool], ...] = ()
    #: The arguments of packed.py. The trial has followed the rows without them, and `cut` leaves them out.
    packed: Mapping[str, int] = types.MappingProxyType({})
