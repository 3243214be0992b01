"""Watching a model's operators, and knowing each again in a later call."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._compat.torch_private import (
    TorchDispatchMode,
    current_dispatch_mode,
    forward_pre_hooks,
    plugin_above_autograd,
    schema_of,
)
from ..._model.arguments import Arguments
from ..._model.state import ParallelState
from ..block_calls import around_calls

#: Their frames come and go with hooks, recomputation and stages.
LIBRARIES = ("torch.", "shardwright.")


class Place(NamedTuple):
    """Where in a call of the model an operator runs."""

    block: str  #: empty outside the blocks
    op: Any
    lines: tuple[tuple[str, int], ...]  #: of the user's code, the innermost first
    turn: int = 0

    def __str__(self) -> str:
        line = "{}:{}".format(*self.lines[0]) if self.lines else self.block or "the model"
        return f"{name_of(self.op)} at {line}"


@functools.cache
def name_of(op: Any) -> str:
    """The same for all overloads, and for the form that works in place."""
    return str(schema_of(op).name).removeprefix("aten::").removesuffix("_")


def bound(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All of a call's arguments by name, in the schema's order."""
    return {
        a.name: args[k] if k < len(args) else kwargs.get(a.name, a.default_value)
        for k, a in enumerate(schema_of(op).arguments)
    }


def flat_tensors(values: Any) -> list[Tensor]:
    """Those among an operator's arguments or results."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in flat_tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def written_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not schema_of(op).is_mutable:
        return []
    values = bound(op, args, kwargs)
    return flat_tensors(
        [values[a.name] for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write]
    )


class Watcher(TorchDispatchMode):
    """Sees the operators below autograd, from the moment that a call's inputs are in place."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.block = ""
        self.turns: collections.Counter[Place] = collections.Counter()
        self.calling = self.pushed = False
        self.pauses = 0

    def operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def arrive(self, arguments: Arguments) -> None:
        """The model's own code is about to run on these."""

    def enter_block(self, name: str) -> bool:
        """Whether to watch the block's operators."""
        return True

    def leave_block(self, name: str, output: object) -> None:
        pass

    def note_rows(self, tensor: Tensor) -> None:
        """It was made unwatched, of nothing but the arguments, and has the rows in its dim 0."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.pauses or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs or {})
        with plugin_above_autograd(True):
            return self.operator(func, args, kwargs or {})

    def place(self, op: Any) -> Place:
        lines, frame = [], inspect.currentframe()
        while frame is not None and frame.f_code is not Watcher.call.__code__:
            if not frame.f_globals.get("__name__", "").startswith(LIBRARIES):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        first = Place(self.block, op, tuple(lines))
        self.turns[first] += 1
        return first._replace(turn=self.turns[first])

    def call(self, model: nn.Module, arguments: Arguments) -> object:
        self.calling = True
        self.turns.clear()
        try:
            return model(*arguments[0], **arguments[1])
        finally:
            self.calling = False
            self._push(False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Off the stack of modes if it is the topmost, so that no Python runs for an operator."""
        pops = current_dispatch_mode() is self
        self.pauses += 1
        if pops:
            self._push(False)
        try:
            yield
        finally:
            self.pauses -= 1
            if pops:
                self._push(True)

    @contextlib.contextmanager
    def attached(self, model: nn.Module, blocks: Mapping[str, nn.Module]) -> Iterator[None]:
        """Within this, `call` may be used any number of times."""
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(
                nn.Module.register_forward_pre_hook(model, self._start, with_kwargs=True, prepend=True)
            )
            table: Any = forward_pre_hooks(model)
            for key, hook in list(table.items()):
                if isinstance(getattr(hook, "__self__", None), ParallelState):
                    table.move_to_end(key, last=False)
            for name, block in blocks.items():
                scope, note = functools.partial(self._within, name), functools.partial(self._leave, name)
                hooks.enter_context(around_calls(block, scope, note))
            yield

    def _push(self, wanted: bool) -> None:
        if wanted != self.pushed:
            self.pushed = wanted
            mode: Any = self
            mode.__enter__() if wanted else mode.__exit__(None, None, None)

    def _start(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.calling and not (self.pushed or self.pauses):
            self.arrive((args, kwargs))
            self._push(True)

    @contextlib.contextmanager
    def _within(self, name: str) -> Iterator[None]:
        outer, self.block = self.block, name
        try:
            # Outside a call, a checkpoint is running the block again.
            with self.paused() if self.calling and not self.enter_block(name) else contextlib.nullcontext():
                yield
        finally:
            self.block = outer

    def _leave(self, name: str, output: object) -> None:
        if self.calling:
            self.leave_block(name, output)


@contextlib.contextmanager
def unwatched() -> Iterator[Watcher | None]:
    """For work of shardwright's own that treats each row alone. Yields the watcher that it hides from."""
    mode = current_dispatch_mode()
    watcher = mode if isinstance(mode, Watcher) else None
    with watcher.paused() if watcher else contextlib.nullcontext():
        yield watcher
