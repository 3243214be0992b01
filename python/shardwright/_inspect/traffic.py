"""The log of collectives."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as hooks

from .._core.ops import ops
from .._model.state import module_name


class Collective(NamedTuple):
    kind: str
    axis: str
    bytes: int  #: what this rank receives
    op: str
    module: str


class Traffic(Sequence[Collective]):
    """The collectives of a `with sw.traffic()` block, in order. It prints as a table of totals."""

    def __init__(self) -> None:
        self._position = ops.start_traffic()
        self._closed: list[Collective] | None = None

    def _events(self) -> list[Collective]:
        if self._closed is not None:
            return self._closed
        return [Collective(*row) for row in zip(*ops.traffic_since(self._position), strict=True)]

    def _close(self) -> None:
        self._closed = self._events()
        ops.stop_traffic()

    def __getitem__(self, index: Any) -> Any:
        return self._events()[index]

    def __iter__(self) -> Iterator[Collective]:
        return iter(self._events())

    def __len__(self) -> int:
        return len(self._events())

    @property
    def bytes(self) -> int:
        return sum(event.bytes for event in self)

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for event in self:
            groups[event.kind, event.axis, event.op, event.module].append(event.bytes)
        rows = [("kind", "axis", "op", "module", "calls", "bytes")]
        rows += [(*key, str(len(sizes)), f"{sum(sizes):,}") for key, sizes in groups.items()]
        rows.append(("total", "", "", "", str(len(self)), f"{self.bytes:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{'<<<<>>'[k]}{widths[k]}}" for k, cell in enumerate(row)) for row in rows
        )


_running = [""]


def _enter(module: nn.Module, _: object) -> None:
    if not is_dynamo_compiling():
        _running.append(module_name(module))
        ops.enter_module(_running[-1])


def _leave(*_: object) -> None:
    if not is_dynamo_compiling():
        if len(_running) > 1:
            _running.pop()
        ops.enter_module(_running[-1])


#: Registering would give the hooks a new key for each block, and Dynamo would then compile the model again.
_KEY = -1
_HOOKS: list[tuple[Any, Any]] = [
    (hooks._global_forward_pre_hooks, _enter),
    (hooks._global_forward_hooks, _leave),
    (hooks._global_forward_hooks_always_called, True),
]


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Logs each collective of this rank, with the operator and the module that caused it."""
    log = Traffic()
    with contextlib.ExitStack() as scopes:
        scopes.callback(log._close)
        for table, hook in _HOOKS:
            if _KEY not in table:
                table[_KEY] = hook
                scopes.callback(table.pop, _KEY)
                del _running[1:]
        yield log
