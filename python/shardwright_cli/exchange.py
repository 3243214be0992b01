"""The link to the `shardwright` command, which passes one file descriptor to read and one to write."""

import json
import sys
from collections.abc import Callable
from typing import Any

Document = dict[str, Any]


class Refusal(Exception):
    """A fault in what the user gave. The message names the cause and the remedy."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def serve(answer: Callable[[Document], Document | None]) -> None:
    with open(int(sys.argv[1]), encoding="utf-8") as asked:
        request = json.load(asked)
    try:
        reply = answer(request)
    except Refusal as refusal:
        sys.exit(f"shardwright: {refusal}")
    except KeyboardInterrupt:
        sys.exit(130)
    if reply is not None:
        with open(int(sys.argv[2]), "w", encoding="utf-8") as answered:
            json.dump(reply, answered)
