"""Sharing the first rank's `random` and `numpy.random` during a model's call, as SpecAugment needs."""

import json
import random
import sys
from collections.abc import Sequence
from typing import Any

from .._core.ops import ops


def _numpy() -> Any:
    """Its module of random numbers, if that is loaded and has the generator whose state can be set."""
    numpy = sys.modules.get("numpy")
    return (
        numpy.random if numpy and isinstance(numpy.random.get_bit_generator(), numpy.random.MT19937) else None
    )


def states() -> list[Any]:
    """As JSON can hold them."""
    version, words, gauss = random.getstate()
    found: list[Any] = [[version, list(words), gauss]]
    if numpy := _numpy():
        name, key, *rest = numpy.get_state()
        found.append([name, key.tolist(), *rest])
    return found


def restore(saved: list[Any]) -> None:
    version, words, gauss = saved[0]
    random.setstate((version, tuple(words), gauss))
    for state in saved[1:]:
        _numpy().set_state(tuple(state))


def seed(number: int) -> None:
    random.seed(number)
    if numpy := _numpy():
        numpy.seed(number & 0xFFFFFFFF)


def next_numbers() -> tuple[float, float]:
    """It draws them."""
    return random.random(), numpy.random() if (numpy := _numpy()) else 0


class HostDraws:
    """In a call, all ranks have one state of the generators. It is the first rank's: of this moment in a
    thorough call or once the model has been seen to draw, and otherwise of the last such call."""

    def __init__(self) -> None:
        self.draws = False
        #: For each of the signals, whether the ranks differ in it at this call.
        self.unlike: Sequence[int] = ()
        #: This rank's states, the first rank's, and those that the call has begun with.
        self.own: list[Any] = []
        self.first: list[Any] = []
        self.start: list[Any] = []

    def signals(self) -> list[int]:
        """A few words tell two states apart: a seed changes them all, and a draw the position."""
        self.own = states()
        numpy = [number for _, key, position, *_ in self.own[1:] for number in (*key[:4], position)]
        return [hash((*self.own[0][1][-4:], *numpy)), self.draws]

    def enter(self, mesh: str, thorough: bool) -> None:
        apart, disputed = self.unlike
        if apart and (thorough or self.draws or disputed or not self.first):
            self.first = json.loads(ops.texts_of_all_ranks(json.dumps(self.own), mesh)[0])
        self.start = self.first if apart and self.first != self.own else self.own
        if self.start is not self.own:
            restore(self.start)

    def leave(self) -> None:
        self.draws = self.draws or states()[: len(self.start)] != self.start
        if self.start is not self.own:
            restore(self.own)
