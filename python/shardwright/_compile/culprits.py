"""Finds the line of the program that keeps code from being compiled."""

import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from .._compat.dynamo_private import example_of

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_PYTHONS_OWN = os.path.dirname(os.__file__)
_IN_TRACEBACK = re.compile(r'File "([^"\n]+)", line (\d+), in (\S+)')
#: Dynamo's name for the rest of a function after the end of a graph.
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.number}, in {self.function}'


def calling_line() -> Line | None:
    frames = traceback.walk_stack(None)
    return _first(Line(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames)


def definition_of(function: Callable[..., Any]) -> Line | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _first([Line(code.co_filename, code.co_firstlineno, code.co_name)] if code else [])


def line_of_node(node: fx.Node) -> Line | None:
    return _first(reversed(_lines_in(node.stack_trace or "")))


def start_of(graph: fx.Graph) -> Line | None:
    """Where the work of a graph of Dynamo's begins, in the outermost function."""
    return _first(line for node in graph.nodes for line in _lines_in(node.stack_trace or ""))


def line_of_capture(error: BaseException) -> Line | None:
    """For an error of Dynamo's: where it stopped, or where it read the state that keeps changing."""
    for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__):
        if reason := frame.f_locals.get("recompile_reason"):
            return _first(reversed(_lines_in(str(reason))))
    return _first(reversed(_lines_in(str(error))))


def line_of_run(error: BaseException) -> Line | None:
    """For an error that has come out of a graph of Dynamo's: the source of the node that raised it."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_locals.get("self")
        if isinstance(module, fx.GraphModule) and frame.f_code is module.forward.__code__:
            name = re.split("[ :]", module.code.split("\n")[number - 1].strip())[0]
            if line := _first(line_of_node(node) for node in module.graph.nodes if node.name == name):
                return line
    return None


def line_of_refusal(module: fx.GraphModule, refusal: str) -> Line | None:
    """The recorder goes on past what it cannot hold, and then tells only what kind of work that was."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    return _first(line_of_node(node) for graph in graphs for node in graph.nodes if _explains(node, refusal))


def _explains(node: fx.Node, refusal: str) -> bool:
    is_number = isinstance(example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    has_unknowns = bool(node.meta.get("unbacked_bindings"))
    if refusal.startswith("it reads a tensor's value"):
        name = getattr(node.target, "__name__", node.target)
        return name in ("item", "equal", "allclose", "_cond", "_while_loop") or (has_unknowns and is_number)
    return refusal.startswith("a shape depends") and has_unknowns and not is_number


def _lines_in(text: str) -> list[Line]:
    found = _IN_TRACEBACK.findall(text)
    return [Line(file, int(number), _RESUMED.sub(r"\1", name)) for file, number, name in found]


def _first(lines: Iterable[Line | None]) -> Line | None:
    """The first that is not PyTorch's, Python's, this package's or generated."""
    for line in filter(None, lines):
        is_generated = line.file.startswith(("<eval_with_key>", "<frozen "))
        if not (
            is_generated or line.file.startswith(_LIBRARIES) or os.path.dirname(line.file) == _PYTHONS_OWN
        ):
            return line
    return None
