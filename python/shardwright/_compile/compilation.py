"""The options of sw.compile, and what it says when code cannot be compiled."""

import copy
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._core.ops import ops
from .culprits import Line, calling_line

if TYPE_CHECKING:
    from .function import StraightLine

#: The options that are no passes over a rank's graph, with their defaults.
SWITCHES = {
    "propagate": True,
    "slice_logits": True,
    "reduce_gradients": False,
    "inductor": False,  # Unless it is given, a contest decides.
    "verbose": False,
}


class Pass(NamedTuple):
    """A pass over a rank's graph, as the plugin describes it."""

    name: str
    default: bool
    with_inductor: bool
    touches_collectives: bool
    summary: str


def passes() -> list[Pass]:
    """In the order in which they run."""
    return [Pass(*record) for record in ops.passes()]


class Compilation:
    """The options and the results of one call of sw.compile."""

    def __init__(self, fullgraph: bool, options: dict[str, bool]) -> None:
        defaults = SWITCHES | {own.name: own.default for own in passes()}
        for name, value in {"fullgraph": fullgraph, **options}.items():
            if name not in (*defaults, "fullgraph"):
                raise TypeError(
                    f"[shardwright] compile has no option {name!r}. Use one of {', '.join(sorted(defaults))}."
                )
            if not isinstance(value, bool):
                raise TypeError(f"[shardwright] compile got {name}={value!r}. Pass True or False.")
        self.fullgraph = fullgraph
        self.on = {name for name, on in (defaults | options).items() if on}
        wanted = [own for own in passes() if own.name in self.on]
        self.passes = [own.name for own in wanted if own.with_inductor or "inductor" not in self.on]
        self.measures = "inductor" not in options and all(own.with_inductor for own in wanted)
        self.functions: list[StraightLine] = []
        self.inductor_options: dict[str, Any] = {}
        self.warned = False
        #: If set, the lines that several compilations have warned of between them.
        self.named_lines: set[Line | None] | None = None
        #: If set, outputs are gathered, and this is told of each replay: its step, inputs and outputs.
        self.on_replay: Callable[[Any, list[Tensor], list[Tensor]], None] | None = None

    def lenient(self) -> "Compilation":
        """One with the same list of graphs, which runs eagerly what it cannot capture."""
        other = copy.copy(self)
        other.fullgraph = other.warned = False
        return other

    def for_pieces(self) -> "Compilation":
        """For the pieces of a graph, whose parameters have been laid out. A refusal there is no news."""
        other = self.lenient()
        other.warned, other.on = True, self.on - {"propagate"}
        return other

    def texts(self) -> list[str]:
        return [text for line in self.functions for text in line.texts()]

    def forbid(self, cause: str, line: Line | None = None) -> None:
        if self.fullgraph:
            raise RuntimeError(
                f"[shardwright] the model cannot run as one graph: {_at(cause, line or calling_line())}. "
                "Change that code, or pass fullgraph=False to run it eagerly."
            )

    def warn(self, cause: str, line: Line | None = None) -> None:
        """Without a line, it names the program's call."""
        self.forbid(cause, line)
        if self.warned:
            return
        self.warned, line = True, line or calling_line()
        if self.named_lines is not None:
            if line in self.named_lines:
                return
            self.named_lines.add(line)
        warnings.warn_explicit(
            f"[shardwright] all or part of the model runs eagerly: {_at(cause, line)}. "
            "fullgraph=True makes this an error.",
            UserWarning,
            *(line[:2] if line else (__file__, 0)),
        )


def _at(cause: str, line: Line | None) -> str:
    return f"{cause}; {line}" if line else cause
