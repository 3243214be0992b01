"""The exception for bad input."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from types import UnionType

PREFIX = "[shardwright] "


class InputError(ValueError, RuntimeError):
    """A call was given something that cannot work. The message names the cause, and then the remedy.

    It is both a `ValueError` and a `RuntimeError`. Operators on tensors raise a plain `RuntimeError`, as
    PyTorch's own do, so `except RuntimeError` catches every refusal.
    """

    def __str__(self) -> str:
        return PREFIX + super().__str__()


def cause_of(error: Exception) -> str:
    """An error's message, for quoting in another."""
    return str(error).removeprefix(PREFIX)


def require_type(kind: type | UnionType, wanted: str, **options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, kind):
            raise InputError(f"{name} is {value!r:.80}. Pass {wanted}.")


@contextlib.contextmanager
def checking(subject: str = "") -> Iterator[None]:
    """Raises what the plugin refuses in this block as an InputError about `subject`."""
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"{subject}: {cause_of(error)}" if subject else cause_of(error)) from None


@contextlib.contextmanager
def failing_the_job() -> Iterator[None]:
    """For a function of `atexit`. Python only prints what that raises, and the job would seem to succeed."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)
