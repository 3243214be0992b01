"""Finding what a model's code names outside its modules: global variables, and objects such as a config."""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

Table = dict[str, Any]
#: Their code reads no setting that a program would change.
LIBRARIES = ("torch.", "shardwright.")
#: Every module has these attributes.
OF_TORCH = frozenset(vars(nn.Module()))
#: An object that is replaced more often, such as a cache, is no setting.
MOST_REPLACEMENTS = 2


class Surroundings:
    """The tables that some modules' `forward` may read."""

    def __init__(self) -> None:
        #: By id: each table, with the keys that the code names.
        self.tables: dict[int, tuple[Table, set[str]]] = {}
        #: Where the objects with those tables were found, or None was.
        self.places: list[tuple[Table, str, object]] = []
        #: By a table's id and a key: how often the object there has been replaced.
        self.replacements: Counter[tuple[int, str]] = Counter()

    def find(self, modules: Iterable[tuple[type, Table]]) -> None:
        """Takes each module's class and attributes."""
        self.tables, places = {}, {}
        reads: Callable[[Any], list[FunctionType]] = functools.cache(lambda kind: list(_functions_of(kind)))
        for kind, attributes in modules:
            for function in reads(kind):
                variables, words = _names_in(function.__code__)
                self._add(function.__globals__, variables)
                for owner, keys in ((function.__globals__, variables), (attributes, words - OF_TORCH)):
                    for key in keys & owner.keys():
                        if self.replacements[id(owner), key] > MOST_REPLACEMENTS:
                            continue
                        if (table := _table_of(owner[key])) is not None:
                            self._add(table, words)
                        if table is not None or owner[key] is None:
                            places[id(owner), key] = owner, key, owner[key]
        self.places = list(places.values())

    def are_replaced(self) -> bool:
        gone = [(id(owner), key) for owner, key, value in self.places if owner.get(key) is not value]
        self.replacements.update(gone)
        return bool(gone)

    def _add(self, table: Table, keys: Iterable[str]) -> None:
        self.tables.setdefault(id(table), (table, set()))[1].update(keys)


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
