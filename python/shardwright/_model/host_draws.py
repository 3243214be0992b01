"""Sharing the first rank's `random` and `numpy.random` during a model's call, as SpecAugment needs."""

import ctypes
import json
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.ops import ops


def _numpy() -> Any:
    """Its module of random numbers, if that is loaded and has the generator whose state can be set."""
    numpy = sys.modules.get("numpy")
    return (
        numpy.random if numpy and isinstance(numpy.random.get_bit_generator(), numpy.random.MT19937) else None
    )


class _NumpyState(NamedTuple):
    """NumPy's own copy of its state is slow. This has the bytes, and NumPy is asked only when they change."""

    #: The 624 words and the position, a character for each byte.
    words: str
    #: The second of a pair of normal numbers, if that is still to be drawn.
    spare: float | None


_WORDS_BYTES = 4 * 625
_latest = [_NumpyState("", None)]


def _numpy_state(numpy: Any) -> _NumpyState:
    address = numpy.get_bit_generator().ctypes.state_address
    words = ctypes.string_at(address, _WORDS_BYTES).decode("latin-1")
    # A spare number comes only from a draw, which changes the words, but it goes without one.
    if words != _latest[0].words or _latest[0].spare is not None:
        *_, has_spare, spare = numpy.get_state()
        _latest[0] = _NumpyState(words, spare if has_spare else None)
    return _latest[0]


def states() -> list[Any]:
    """As JSON can hold them."""
    return [random.getstate(), *([_numpy_state(numpy)] if (numpy := _numpy()) else [])]


def _from_json(text: str) -> list[Any]:
    (version, words, spare), *of_numpy = json.loads(text)
    return [(version, tuple(words), spare), *(_NumpyState(*state) for state in of_numpy)]


def restore(saved: list[Any]) -> None:
    random.setstate(saved[0])
    for state in saved[1:]:
        numpy = _numpy()
        if state.spare != _numpy_state(numpy).spare:
            numpy.set_state((*numpy.get_state()[:3], state.spare is not None, state.spare or 0.0))
        address = numpy.get_bit_generator().ctypes.state_address
        ctypes.memmove(address, state.words.encode("latin-1"), _WORDS_BYTES)
        _latest[0] = state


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
        numpy = [ord(byte) for state in self.own[1:] for byte in state.words[:16] + state.words[-4:]]
        return [hash((*self.own[0][1][-4:], *numpy)), self.draws]

    def enter(self, mesh: str, thorough: bool) -> None:
        apart, disputed = self.unlike
        if apart and (thorough or self.draws or disputed or not self.first):
            self.first = _from_json(ops.texts_of_all_ranks(json.dumps(self.own), mesh)[0])
        self.start = self.first if apart and self.first != self.own else self.own
        if self.start is not self.own:
            restore(self.start)

    def leave(self) -> None:
        self.draws = self.draws or states()[: len(self.start)] != self.start
        if self.start is not self.own:
            restore(self.own)
