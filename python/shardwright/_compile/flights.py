"""Collectives in a graph for Inductor: each becomes an operator that starts it, and one that waits for it.

Inductor would drop, reorder or recycle what it cannot see in use. So a start returns only a token and takes
the one before it, a wait returns a token that leaves the graph, and an operand that Inductor owns is copied.
"""

import functools
import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._compat.torch_private import OpOverload, foreach_add, schema_of


class _Call(NamedTuple):
    target: Any
    takes_list: bool
    constants: tuple[Any, ...]
    #: For each operand, whether it is an input of the graph, whose memory Inductor leaves alone.
    stays: list[bool]
    #: The shape, strides and dtype of each result.
    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]

    def __call__(self, operands: list[Tensor]) -> list[Tensor]:
        results = self.target(operands if self.takes_list else operands[0], *self.constants)
        return [results] if isinstance(results, Tensor) else list(results)


_calls: dict[int, _Call] = {}
_started: dict[int, tuple[Any, list[Tensor]]] = {}
_numbers = itertools.count()


@functools.cache
def _operators() -> tuple[Any, Any]:
    @torch.library.custom_op("shardwright::start_collective", mutates_args=())
    def start(operands: list[Tensor], after: list[Tensor], number: int) -> Tensor:
        call, flight = _calls[number], torch.classes.shardwright.Flight()
        own = [t if stays else t.clone() for t, stays in zip(operands, call.stays, strict=True)]
        flight.begin()
        try:
            _started[number] = flight, call(own)
        finally:
            flight.end()
        return operands[0].new_empty(1)

    @torch.library.custom_op("shardwright::await_collective", mutates_args=())
    def wait(token: Tensor, number: int) -> list[Tensor]:
        flight, results = _started.pop(number)
        flight.wait()
        # Inductor takes each result for memory of its own.
        results = results if len(results) == 1 else list(foreach_add(results, 0))
        pairs = zip(results, _calls[number].results, strict=True)
        return [*(_with_strides(result, strides) for result, (_, strides, _) in pairs), token.new_empty(1)]

    start.register_fake(lambda operands, after, number: operands[0].new_empty(1))
    wait.register_fake(
        lambda token, number: [
            *(token.new_empty_strided(*form[:2], dtype=form[2]) for form in _calls[number].results),
            token.new_empty(1),
        ]
    )
    return torch.ops.shardwright.start_collective.default, torch.ops.shardwright.await_collective.default


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if all(a == b or size == 1 for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def is_collective(target: object) -> bool:
    """The plugin declares each of them with its operands first, and then the mesh and the axis."""
    is_ours = isinstance(target, OpOverload) and target.namespace == "shardwright"
    return is_ours and [argument.name for argument in schema_of(target).arguments[1:3]] == ["mesh", "axis"]


def after_nodes(graph: fx.Graph, operands: Any, earlier: list[fx.Node]) -> Any:
    """A copy of an operand, or a list with a copy of its first, that Inductor makes only after `earlier`."""
    if isinstance(operands, list | tuple):
        return [after_nodes(graph, operands[0], earlier), *operands[1:]]
    return graph.call_function(torch.ops.shardwright.after.default, (operands, earlier))


def split_collectives(module: fx.GraphModule) -> int:
    """Returns how many results the graph had before."""
    graph, (start, wait) = module.graph, _operators()
    waits = {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.shardwright.wait.default):
        for result in node.args[0]:
            waits[result.args[0] if result.target is operator.getitem else result] = node

    after: list[fx.Node] = []
    kept: list[fx.Node] = []
    for node in [node for node in graph.nodes if is_collective(node.target)]:
        first: Any = node.args[0]
        if node.target is torch.ops.shardwright.all_reduce.default and node not in waits:
            # Nothing overlaps it, so it needs only its place in the order, and no Python.
            if after:
                with graph.inserting_before(node):
                    node.update_arg(0, after_nodes(graph, first, after))
            after = [node]
            continue
        operands = list(first) if isinstance(first, list | tuple) else [first]
        single = isinstance(value := node.meta["val"], Tensor)
        forms = [(result.shape, result.stride(), result.dtype) for result in ([value] if single else value)]
        stays = [operand.op == "placeholder" for operand in operands]
        number = next(_numbers)
        _calls[number] = _Call(node.target, isinstance(first, list | tuple), node.args[1:], stays, forms)
        with graph.inserting_before(node):
            after = [graph.call_function(start, (operands, after, number))]
        taken = {node: 0} if single else {user: user.args[1] for user in node.users}
        with graph.inserting_before(waits.get(node, node)):
            results = graph.call_function(wait, (after[0], number))
            for old, index in taken.items():
                old.replace_all_uses_with(graph.call_function(operator.getitem, (results, index)))
            # Other ranks need a collective even where this one has no use for it.
            kept.append(graph.call_function(operator.getitem, (results, len(forms))))
        for old in dict.fromkeys([*taken, node]):
            graph.erase_node(old)
    for node in set(waits.values()):
        graph.erase_node(node)

    output: Any = graph.output_node()
    with graph.inserting_before(output):
        if after and after[0].target is not start:
            kept.append(after_nodes(graph, _token(graph, after[0]), after))
    outputs = list(output.args[0])
    output.args = ((*outputs, *kept),)
    module.recompile()
    return len(outputs)


def _token(graph: fx.Graph, like: fx.Node) -> fx.Node:
    return graph.call_function(torch.ops.aten.new_zeros.default, (like, [1]))
