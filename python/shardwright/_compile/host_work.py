"""Cutting a graph of Dynamo's around the work that needs the host, such as the routing of tokens to experts.

That work runs under the eager rules, and what lies before, between and after it is recorded as usual.
"""

import collections
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat.dynamo_private import example_of
from .._compat.torch_private import versions
from .._core.ops import ops
from .._core.walker import tensors_in

Forward = Callable[..., Any]


def watch_for_host_work() -> Callable[[], bool]:
    """Returns what tells whether work that no recording can hold has come since."""
    before = ops.host_work()[1]
    return lambda: ops.host_work()[1] != before


class _Watch(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.readers: list[fx.Node] = []
        self.others: list[fx.Node] = []

    def run_node(self, n: fx.Node) -> Any:
        before = ops.host_work()
        result = super().run_node(n)
        for found, old, new in zip((self.readers, self.others), before, ops.host_work(), strict=True):
            found += [n] * (old != new)
        return result


class Cutter:
    """`record` wraps each piece that a graph can hold."""

    def __init__(self, module: fx.GraphModule, record: Callable[[fx.GraphModule], Forward]) -> None:
        self.module, self.record = module, record
        self.cuts: dict[frozenset[fx.Node], Forward] = {}

    def run(self, args: Sequence[Any]) -> tuple[Any, Forward | None]:
        """The graph's results, and what is to run in its place from now on if it has had such work."""
        watch = _Watch(self.module)
        results = watch.run(*args)
        if not (eager := frozenset([*watch.others, *_around(watch.readers)])):
            return results, None
        if eager not in self.cuts:
            self.cuts[eager] = self._cut(eager)
        return results, self.cuts[eager]

    def _cut(self, eager: Collection[fx.Node]) -> Forward:
        #: Even numbers are recorded.
        numbers, number = {}, 0
        for node in self.module.graph.nodes:
            if node.op.startswith("call") and not _unpacks(node):
                number += number % 2 != (node in eager)
            numbers[node] = number
        aliasing = _with_written_aliases(numbers)
        whole = split_module(self.module, self.module, numbers.__getitem__, keep_original_order=True)
        for node in whole.graph.find_nodes(op="call_module"):
            piece = whole.get_submodule(node.target)
            assert isinstance(piece, fx.GraphModule)
            if (own := int(node.target.rpartition("_")[2])) % 2 == 0 and own not in aliasing:
                piece.forward = self.record(fx.GraphModule(piece, piece.graph))
        return whole.forward


def _with_written_aliases(numbers: Mapping[fx.Node, int]) -> set[int]:
    """The pieces that hand on several views of memory that the graph writes to. Recorded, they would part."""
    seen = collections.Counter(
        (number, StorageWeakRef(value.untyped_storage()))
        for node, number in numbers.items()
        if node.op.startswith("call")
        and any(numbers[user] != number or user.op == "output" for user in node.users)
        for value in tensors_in(example_of(node))
        if value.layout == torch.strided and (value.is_inference() or any(versions([value])))
    )
    return {number for (number, _), count in seen.items() if count > 1}


def _unpacks(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and not isinstance(example_of(source), Tensor)


def _call_of(node: fx.Node) -> object:
    """The innermost call of a module that it is in."""
    return next(reversed(node.meta.get("nn_module_stack") or [None]))


def _around(readers: Sequence[fx.Node]) -> list[fx.Node]:
    """Picked rows lie differently at each call until they are put back, and the sort before a pick shares its
    wait. So this is all from a module's first pick to its last, and that module's own nodes next to those."""
    found = []
    for call in dict.fromkeys(map(_call_of, readers)):
        own = [node for node in readers if _call_of(node) == call]
        first, last = own[0], own[-1]
        while call is not None and _call_of(first.prev) == call:
            first = first.prev
        while call is not None and _call_of(last.next) == call:
            last = last.next
        found += [node for node in first.graph.nodes if first <= node <= last]
    return found
