"""What the commands tell the user."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

Document = dict[str, Any]


class Refusal(Exception):
    """A fault in what the user gave. The message names the cause and the remedy."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def plugin_refusals() -> Iterator[None]:
    """Around operators that check what the user gave, and raise a RuntimeError with a finished message."""
    try:
        yield
    except RuntimeError as error:
        raise Refusal(str(error)) from error
