"""Sharing the first rank's `random` and `numpy.random` during a model's call, as SpecAugment needs."""

import ctypes
import functools
import json
import random
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.ops import ops


class State(NamedTuple):
    """A generator's own copy of its state is slow, and each call of a model needs two. This has the bytes."""

    #: The Mersenne Twister's 624 words, and the position among them.
    words: bytes
    #: The second of a pair of normal numbers, if that is still to be drawn.
    spare: float | None


_Words = ctypes.c_char * (4 * 625)
#: The generator behind the functions of `random`. In CPython its words follow the object's header.
_python: Any = random.getstate.__self__  # type: ignore[attr-defined]
_python_words = _Words.from_address(id(_python) + object.__basicsize__)
assert sorted(memoryview(_python_words.raw).cast("I")) == sorted(random.getstate()[1]), "an unknown Python"
#: NumPy is asked for its spare number only when its words have changed.
_latest_of_numpy = [State(b"", None)]


def _numpy() -> Any:
    """Its module of random numbers, if that is loaded and has the generator whose state can be set."""
    numpy = sys.modules.get("numpy")
    return (
        numpy.random if numpy and isinstance(numpy.random.get_bit_generator(), numpy.random.MT19937) else None
    )


@functools.lru_cache(1)
def _words_of(bit_generator: Any) -> "ctypes.Array[ctypes.c_char]":
    return _Words.from_address(bit_generator.ctypes.state_address)


def _numpy_state(numpy: Any) -> State:
    words, latest = _words_of(numpy.get_bit_generator()).raw, _latest_of_numpy[0]
    # A spare number comes only from a draw, which changes the words, but it goes without one.
    if words != latest.words or latest.spare is not None:
        *_, has_spare, spare = numpy.get_state()
        _latest_of_numpy[0] = State(words, spare if has_spare else None)
    return _latest_of_numpy[0]


def states() -> list[State]:
    of_python = State(_python_words.raw, _python.gauss_next)
    return [of_python, _numpy_state(numpy)] if (numpy := _numpy()) else [of_python]


def restore(saved: list[State]) -> None:
    _python_words.raw, _python.gauss_next = saved[0]
    for state in saved[1:]:
        numpy = _numpy()
        if state.spare != _numpy_state(numpy).spare:
            numpy.set_state((*numpy.get_state()[:3], state.spare is not None, state.spare or 0.0))
        _words_of(numpy.get_bit_generator()).raw = state.words
        _latest_of_numpy[0] = state


def _of_first_rank(own: list[State], mesh: str) -> list[State]:
    told = ops.texts_of_all_ranks(json.dumps([(words.hex(), spare) for words, spare in own]), mesh)
    return [State(bytes.fromhex(words), spare) for words, spare in json.loads(told[0])]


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
        self.own: list[State] = []
        self.first: list[State] = []
        self.start: list[State] = []

    def signals(self) -> list[int]:
        self.own = states()
        return [zlib.crc32(b"".join([words + b"%r" % spare for words, spare in self.own])), self.draws]

    def enter(self, mesh: str, thorough: bool) -> None:
        apart, disputed = self.unlike
        if apart and (thorough or self.draws or disputed or not self.first):
            self.first = _of_first_rank(self.own, mesh)
        self.start = self.first if apart and self.first != self.own else self.own
        if self.start is not self.own:
            restore(self.start)

    def leave(self) -> None:
        self.draws = self.draws or states()[: len(self.start)] != self.start
        if self.start is not self.own:
            restore(self.own)
