"""Finding what a model's code names outside its modules: global variables, and objects such as a config."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

Table = dict[str, Any]
#: Their code reads no setting that a program would change.
LIBRARIES = ("torch.", "shardwright.")


def named_tables(modules: Iterable[nn.Module]) -> list[tuple[Table, set[str]]]:
    """Tables that the modules' `forward` may read, each with the keys that the code names."""
    found: dict[int, tuple[Table, set[str]]] = {}
    reads: Callable[[Any], list[FunctionType]] = functools.cache(lambda kind: list(_functions_of(kind)))
    for module in modules:
        for function in reads(type(module)):
            variables, words = _names_in(function.__code__)
            scope = function.__globals__
            found.setdefault(id(scope), (scope, set()))[1].update(variables)
            for value in (*map(scope.get, variables), *map(vars(module).get, words)):
                if (table := _table_of(value)) is not None:
                    found.setdefault(id(table), (table, set()))[1].update(words)
    return list(found.values())


def _functions_of(kind: type) -> Iterator[FunctionType]:
    """Its `forward`, and the methods and the functions of the same file which that leads to."""
    waiting, seen = [inspect.getattr_static(kind, "forward", None)], set()
    while waiting:
        function = waiting.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if hasattr(function, "__wrapped__"):
            waiting.append(function.__wrapped__)
        elif not str(function.__module__).startswith(LIBRARIES):
            yield function
            variables, words = _names_in(function.__code__)
            waiting += (inspect.getattr_static(kind, word, None) for word in words)
            called = map(function.__globals__.get, variables)
            waiting += (f for f in called if type(f) is FunctionType and f.__module__ == function.__module__)


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Its global variables, and whatever may be an attribute or a key."""
    variables = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    words = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
    for inner in (_names_in(part) for part in code.co_consts if isinstance(part, CodeType)):
        variables, words = variables | inner[0], words | inner[1]
    return frozenset(variables), frozenset(words)


def _table_of(value: object) -> Table | None:
    if isinstance(value, Tensor | nn.Module | ModuleType) or callable(value):
        return None
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return table if isinstance(table, dict) else None
