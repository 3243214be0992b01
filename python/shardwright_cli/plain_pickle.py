"""Reads a pickle as data only, with Python's own unpickler."""

import gc
import io
import pickle
import resource
from typing import Any, BinaryIO, NoReturn

from .messages import Refusal

MOST_NESTING = 1000
CONTAINERS = {dict, list, tuple, set, frozenset}
LEAST_MEMORY, MEMORY_PER_BYTE = 2**29, 64


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        code = f"{module}.{name}"[:80]
        raise Refusal(f"this pickle names code, {code!r}, which a snapshot never does; nothing was run")


class _Metered(io.RawIOBase):
    """Lets the process grow only as data arrives. The unpickler allocates whatever a length or an index in
    the file claims, so one damaged byte could otherwise take all of the machine's memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._allowed = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + LEAST_MEMORY
        self._limits = resource.getrlimit(resource.RLIMIT_DATA)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._allowed += MEMORY_PER_BYTE * len(data)
        soft, hard = self._limits
        if soft == resource.RLIM_INFINITY or self._allowed < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (self._allowed, hard))
        return len(data)

    def close(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._limits)
        super().close()


def _require_shallow(value: Any) -> None:
    level, seen = [value], set()
    for _ in range(MOST_NESTING):
        inner = []
        for start in range(0, len(level), 1024):
            # Events share their frames, so most of these are repeats.
            items = gc.get_referents(*level[start : start + 1024])
            for address, item in dict(zip(map(id, items), items, strict=True)).items():
                if type(item) in CONTAINERS and address not in seen:
                    seen.add(address)
                    inner.append(item)
        if not (level := inner):
            return
    raise Refusal(f"this pickle is nested more than {MOST_NESTING} deep, which a snapshot never is")


def load_plain(file: BinaryIO) -> Any:
    """`file` is past the first byte, at the number of the protocol."""
    remedy = "dump the snapshot again, or copy all of it"
    if (protocol := file.read(1)) and not 2 <= protocol[0] <= 5:
        raise Refusal(f"this is no pickle of protocol 2 to 5; {remedy}")
    try:
        with io.BufferedReader(_Metered(file), 2**20) as metered:
            value = _DataOnly(metered).load()
    except Refusal:
        raise
    except MemoryError:
        raise Refusal(
            f"this pickle claims more memory than its size explains, or than is free; {remedy}"
        ) from None
    except Exception as error:  # The unpickler documents no narrower set.
        raise Refusal(f"this pickle ends early or is damaged ({str(error)[:80]!r}); {remedy}") from None
    _require_shallow(value)
    return value
