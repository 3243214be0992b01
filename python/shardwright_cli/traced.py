"""`python -m shardwright_cli.traced CONFIG PRECISION [SEQUENCE]` prints the profile of a language model.

`shardwright search` and `estimate` run it for a config whose model type they cannot count by themselves.
"""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NoReturn

from . import doctor
from .messages import Document, Refusal, plugin_refusals

# Of processor time. A recurrence that is written as a loop over tokens would take many minutes.
MOST_SECONDS = 30


class OutOfTime(BaseException):
    """No Exception, so that no `except` in the model swallows it."""


@contextmanager
def _time_limit(source: str) -> Iterator[None]:
    def stop(*_: object) -> NoReturn:
        raise OutOfTime

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS, 1)
    try:
        yield
    except OutOfTime:
        raise Refusal(f"{source}: following one forward pass takes over {MOST_SECONDS} s.") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def trace(path: str, precision: str, sequence: int | None) -> Document:
    from shardwright._core.ops import ops

    from . import model, sources

    with plugin_refusals():
        source, config, model_type = ops.read_config(path)
    subject = sources.from_config(source, json.loads(config), model_type, sequence, language_model=True)
    with _time_limit(source):
        return model.profile_subject(subject, source, "none", precision, samples=1)


def main(path: str, precision: str, sequence: str = "0") -> None:
    try:
        if problem := doctor.import_problem():
            raise Refusal(problem)
        with redirect_stdout(sys.stderr):
            profile = trace(path, precision, int(sequence) or None)
    except Refusal as refusal:
        sys.exit(f"shardwright: {refusal}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(json.dumps(profile))


if __name__ == "__main__":
    main(*sys.argv[1:])
