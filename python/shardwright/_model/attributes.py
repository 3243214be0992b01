"""Noticing a change of what a model's `forward` may read besides its arguments and parameters."""

import itertools
import json
import operator
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch_private import own_buffers, versions
from .._core.ops import ops
from .surroundings import OF_TORCH, Surroundings, Table

SIMPLE = (type(None), bool, int, float, str)


class Attributes:
    """A change proves nothing, as a module may keep a rank's own counts. It only makes a call thorough, and
    an attribute that has passed such a call is not watched again."""

    def __init__(self) -> None:
        #: A copy of the model's own table, only while that is read. It would keep the model alive.
        self.root: Table = {}
        self.tables: list[Table] = []
        self.around = Surroundings()
        #: The most entries that each table has had.
        self.lengths: list[int] = []
        #: By a table's id and a key.
        self.known: set[tuple[int, str]] = set()
        #: Three columns, so that no Python runs for a value that has stayed.
        self.places: list[Table] = []
        self.keys: list[str] = []
        self.accepted: list[Any] = []
        self.tensors: list[tuple[Table, str, weakref.ref[Tensor], int]] = []
        #: At this call: by position, the values that have changed; and the tensors that have not.
        self.changed: dict[int, Any] = {}
        self.news: dict[int, str] = {}
        self.steady = self.tensors

    def survey(self, model: nn.Module) -> None:
        modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self.tables = [self.root, *(vars(m) for m in modules if m is not model), *map(own_buffers, modules)]
        self.root.update(vars(model))
        self.around.find((type(m), self.root if m is model else vars(m)) for m in modules)
        self.root.clear()
        self.tables += (table for table, _ in self.around.tables.values())
        living = set(map(id, self.tables))
        self._keep([id(table) in living for table in self.places])
        self.tensors = [entry for entry in self.tensors if id(entry[0]) in living]
        self.known = {place for place in self.known if place[0] in living}
        self.lengths = [0] * len(self.tables)

    def look(self, model: nn.Module, is_first: bool) -> tuple[bool, str]:
        """Whether a tensor is new or written to, and the simple values that have changed, as text."""
        self.root.update(vars(model))
        if self.around.are_replaced():
            self.survey(model)
            self.root.update(vars(model))
        if (lengths := list(map(len, self.tables))) != self.lengths:
            for k in itertools.compress(itertools.count(), map(operator.gt, lengths, self.lengths)):
                self.lengths[k] = lengths[k]
                self._take_in(self.tables[k], is_first)
        differs = map(operator.is_not, map(dict.get, self.places, self.keys), self.accepted)
        now = {k: self.places[k].get(self.keys[k]) for k in itertools.compress(itertools.count(), differs)}
        self.steady = [entry for entry in self.tensors if _is_steady(*entry)]
        self.root.clear()
        self.changed = {k: value if isinstance(value, SIMPLE) else ... for k, value in now.items()}
        self.news = {k: f"{self.keys[k]}={v!r}" for k, v in self.changed.items() if v != self.accepted[k]}
        is_opaque = ... in self.changed.values() or len(self.steady) < len(self.tensors)
        return is_opaque, repr(sorted(self.news.values()))

    def accept(self, mesh: str, is_disputed: bool) -> None:
        """Accepts the simple values that all ranks have changed alike. If they have not, all must call it."""
        unlike = set()
        if is_disputed:
            unlike = set(self.news.values())
            told = ops.texts_of_all_ranks(json.dumps(list(unlike)), mesh)
            unlike -= unlike.intersection(*map(json.loads, told))
        for k, value in list(self.changed.items()):
            if value is not ... and self.news.get(k) not in unlike:
                self.accepted[k] = self.changed.pop(k)

    def acquit(self) -> None:
        """A thorough call has found no fault with what had changed."""
        if self.changed:
            self._keep([k not in self.changed for k in range(len(self.keys))])
        self.tensors, self.changed = self.steady, {}

    def _take_in(self, table: Table, is_first: bool) -> None:
        """After the first call, a new attribute counts as one that was None. A module's mode is compared in
        another way."""
        _, keys = self.around.tables.get(id(table), (table, table.keys()))
        for key in keys - OF_TORCH:
            if key not in table or (id(table), key) in self.known:
                continue
            self.known.add((id(table), key))
            value = table[key]
            if is_first and isinstance(value, Tensor):
                self.tensors.append((table, key, weakref.ref(value), versions([value])[0]))
            elif isinstance(value, (*SIMPLE, Tensor)):
                self.places.append(table)
                self.keys.append(key)
                self.accepted.append(value if is_first else None)

    def _keep(self, wanted: list[bool]) -> None:
        self.places = list(itertools.compress(self.places, wanted))
        self.keys = list(itertools.compress(self.keys, wanted))
        self.accepted = list(itertools.compress(self.accepted, wanted))


def _is_steady(table: Table, key: str, then: weakref.ref[Tensor], version: int) -> bool:
    tensor = table.get(key)
    return isinstance(tensor, Tensor) and versions([tensor]) == [version] and tensor is then()
