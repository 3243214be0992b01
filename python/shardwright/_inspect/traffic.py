"""The log of collectives."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._compat.torch_private import global_forward_hooks
from .._core.ops import ops
from .._model.state import module_name
from .table import table


class Collective(NamedTuple):
    """One entry of a `Traffic` log.

    Attributes:
        kind: Such as `"all_reduce"` or `"all_gather"`.
        axis: The name of the mesh axis that it ran over.
        bytes: What this rank received.
        op: The operator that caused it, such as `"aten::sum"`.
        module: The name of the module that was running, or in backward the one whose gradient it was.
    """

    kind: str
    axis: str
    bytes: int
    op: str
    module: str


class Traffic(Sequence[Collective]):
    """The log of a `with sw.traffic()` block: a sequence of `Collective`, in the order in which they ran.

    It prints as a table of totals by kind, axis, operator and module.
    """

    def __init__(self) -> None:
        self._position = ops.start_traffic()
        self._seen: list[Collective] = []
        self._closed: list[Collective] | None = None

    def _events(self) -> list[Collective]:
        if self._closed is not None:
            return self._closed
        columns = ops.traffic_since(self._position + len(self._seen))
        self._seen += [Collective(*row) for row in zip(*columns, strict=True)]
        return self._seen

    def _close(self) -> None:
        self._closed = self._events()
        ops.stop_traffic()

    def __getitem__(self, index: Any) -> Any:
        return self._events()[index]

    def __iter__(self) -> Iterator[Collective]:
        return iter(self._events().copy())

    def __len__(self) -> int:
        return len(self._events())

    @property
    def bytes(self) -> int:
        """What this rank received in all."""
        return sum(event.bytes for event in self)

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for event in self:
            groups[event.kind, event.axis, event.op, event.module].append(event.bytes)
        rows = [("kind", "axis", "op", "module", "calls", "bytes")]
        rows += [(*key, str(len(sizes)), f"{sum(sizes):,}") for key, sizes in groups.items()]
        rows.append(("total", "", "", "", str(len(self)), f"{self.bytes:,}"))
        return table(rows, numeric=(4, 5))


_running = [""]
_open_logs: set[Traffic] = set()


def _enter(module: nn.Module, _: object) -> None:
    if not is_dynamo_compiling():
        _running.append(module_name(module))
        ops.enter_module(_running[-1])


def _leave(*_: object) -> None:
    if not is_dynamo_compiling():
        if len(_running) > 1:
            _running.pop()
        ops.enter_module(_running[-1])


#: Registering would give the hooks a new key for each block, and torch.compile guards on the keys.
_KEY = -1


def _set_hooks(present: bool) -> None:
    for hooks, hook in zip(global_forward_hooks(), (_enter, _leave, True), strict=True):
        if present:
            hooks[_KEY] = hook
        else:
            hooks.pop(_KEY, None)


def without_module_hooks() -> contextlib.AbstractContextManager[None]:
    """For a call through Dynamo, which would capture the model again whenever the hooks come or go."""
    return _hooks_removed() if _KEY in global_forward_hooks()[0] else contextlib.nullcontext()


@contextlib.contextmanager
def _hooks_removed() -> Iterator[None]:
    _set_hooks(False)
    try:
        yield
    finally:
        _set_hooks(bool(_open_logs))


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Logs this rank's collectives inside a `with` block, with the operator and the module that caused each.

    Watching sends nothing, and a model from `sw.compile` is not compiled again for it. The collectives of a
    compiled graph belong to the module that was compiled. Blocks may be nested, and one rank alone may
    open one.

    Returns:
        A context manager that gives the `Traffic`, which can be read inside the block and after it.
    """
    if not _open_logs:
        del _running[1:]
    log = Traffic()
    _open_logs.add(log)
    _set_hooks(True)
    try:
        yield log
    finally:
        _open_logs.remove(log)
        _set_hooks(bool(_open_logs))
        log._close()
