"""Following a batch's size through Python's arithmetic, to notice where two rows and three tell too little.

`max(len(x), 4)` is the same for both, and `if len(x) >= 8` takes one branch. So in a trial such sizes are
numbers that know their formula, and each comparison or rounding of one leaves a condition on the true size.
"""

import builtins
import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .first_run import SAMPLES

FEW, MORE = map(len, SAMPLES)
Formula = Callable[[int], Any]
#: Takes whether the trial holds for a batch of so many rows.
Note = Callable[[Callable[[int], bool]], None]


class _Counted:
    formula: Formula
    note: Note


class _Whole(_Counted, int):
    pass


class _Real(_Counted, float):
    pass


def counted(value: Any, formula: Formula, note: Note) -> Any:
    """`value` is what `formula` gives for the rows of the second run."""
    if type(value) not in (int, float):
        return value
    number = _Whole(value) if isinstance(value, int) else _Real(value)
    number.formula, number.note = formula, note
    return number


def _plain(number: Any) -> Any:
    return (int.__int__ if isinstance(number, int) else float.__float__)(number)


def _method(function: Callable[..., Any], is_smooth: bool, is_reflected: bool = False) -> Callable[..., Any]:
    def method(own: _Counted, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, own) if is_reflected else (own, *others)
        result = function(*map(_plain, operands))

        def formula(rows: int) -> Any:
            return function(*(x.formula(rows) if isinstance(x, _Counted) else x for x in operands))

        def holds(rows: int) -> bool:
            with contextlib.suppress(ArithmeticError):
                is_constant = isinstance(result, bool) or formula(FEW) == result
                return math.isclose(formula(rows), result if is_constant else result * rows / MORE)
            return False

        # Sizes that were found equal are one size, though only one of them was followed.
        is_same = function in (operator.eq, operator.ne) and _plain(own) == _plain(others[0])
        if not (is_smooth or is_same):
            own.note(holds)
        return counted(result, formula, own.note)

    return method


for _kind in (_Whole, _Real):
    for _name in ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod"):
        for _prefix in ("", "r"):
            _is_smooth = _name not in ("floordiv", "mod")
            setattr(
                _kind, f"__{_prefix}{_name}__", _method(getattr(operator, _name), _is_smooth, bool(_prefix))
            )
    for _function in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        setattr(_kind, f"__{_function.__name__}__", _method(_function, False))
    setattr(_kind, "__neg__", _method(operator.neg, True))  # noqa: B010
for _rounding in (math.ceil, math.floor, round):
    setattr(_Real, f"__{_rounding.__name__}__", _method(_rounding, False))


@contextlib.contextmanager
def lengths_by(size_of: Callable[[Tensor], int]) -> Iterator[None]:
    """`len` itself would make an ordinary number of what a tensor answers."""
    original = builtins.len

    def length(value: Any, /) -> int:
        return size_of(value) if isinstance(value, Tensor) and value.dim() else original(value)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = original
