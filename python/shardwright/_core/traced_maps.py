"""sw.local_map inside a graph of Dynamo's.

Dynamo traces the function on whole tensors, which tells the results' shapes and guards what it reads. That
subgraph has the whole sizes built in, so the compiled graph calls the wrapper itself in its place.
"""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .._compat.dynamo_private import as_if_compiling, as_subgraph, backend_of_one_graph, constant_in_graphs
from .ops import ops
from .walker import leaves_in, tensors_in

Function = Callable[..., Any]
#: These hand their graphs to `call_wrappers`.
BACKENDS = ("inductor", "partitioning")
SIZES: Any = (
    Tensor.size,
    Tensor.numel,
    Tensor.nelement,
    Tensor.__len__,
    Tensor.stride,
    Tensor.is_contiguous,
    torch.numel,
)
SIZES += (Tensor.shape.__get__,)  # type: ignore[attr-defined]

_wrappers: "weakref.WeakValueDictionary[int, Function]" = weakref.WeakValueDictionary()


class Untraceable(Exception):
    """A function gives other shapes on shards than on whole tensors, so its graph is wrong."""


class Traces:
    #: How often Dynamo has begun to trace such a function.
    count = 0
    #: The wrappers that a traced forward has made, until its graph has them.
    fresh: ClassVar[list[Function]] = []


@constant_in_graphs
def can_stay_in_graph() -> bool:
    """Only where Dynamo raises if it fails, and does not run the function on the sharded tensors instead."""
    torch.compiler.allow_in_graph(_stands_for)
    can = backend_of_one_graph() in BACKENDS
    Traces.count += can
    return can


@constant_in_graphs
def key_of(wrapper: Function, guarded: int) -> int:
    """Asking for an id is what makes Dynamo guard it."""
    _wrappers[id(wrapper)] = wrapper
    return id(wrapper)


def in_graph(key: int, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _stands_for(key, as_subgraph(function, *args, **kwargs), args, kwargs)


def _stands_for(key: int, results: Any, args: Any, kwargs: Any) -> Any:
    return results


def call_wrappers(module: fx.GraphModule) -> None:
    for mark in module.graph.find_nodes(op="call_function", target=_stands_for):
        marked: Any = mark.args
        key, _, args, kwargs = marked
        traced = next(node for node in _before(mark) if node.target is torch.ops.higher_order.wrap)
        body, *operands = traced.all_input_nodes
        given = set(leaves_in(fx.Node, [args, kwargs]))
        captures = any(isinstance(_example(node), Tensor) for node in set(operands) - given)
        parts: Any = module.get_submodule(str(body.target)).modules()
        launches = any("triton" in str(node.target) for part in parts for node in part.graph.nodes)
        shapes = [tensor.shape for tensor in tensors_in(_example(mark))]
        mark.target, mark.args, mark.kwargs = (
            _caller(_wrappers[key], captures, launches, shapes),
            args,
            kwargs,
        )
        erase_call(traced)


def erase_call(node: fx.Node) -> None:
    """A subgraph's call, whose results nothing uses."""
    for unused in (*node.users, node):
        node.graph.erase_node(unused)


def _before(node: fx.Node) -> Any:
    while (node := node.prev).op != "root":
        yield node


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


class _SizeReads(TorchFunctionMode):
    """By a shard's size the function may take another branch than Dynamo has guarded."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function in SIZES:
            ops.need_host("a function of local_map reads a size")
        return function(*args, **kwargs or {})


def _caller(wrapper: Function, captures: bool, launches: bool, shapes: list[torch.Size]) -> Function:
    fixed = [[size if isinstance(size, int) else None for size in shape] for shape in shapes]

    def local_map(*args: Any, **kwargs: Any) -> Any:
        if captures:  # No recording would see that another tensor has taken that one's place.
            ops.need_host("a function of local_map reads a tensor that is no argument")
        # Nor could it undo what the kernel writes.
        if launches and ops.need_host(cause := "a function of local_map launches a Triton kernel"):
            raise ValueError(cause)
        with as_if_compiling(), _SizeReads():  # It must take the branches that Dynamo has seen.
            results = wrapper(*args, **kwargs)
        found = [tensor.shape for tensor in tensors_in(results)]
        if [*map(len, fixed)] != [*map(len, found)] or any(
            size not in (None, real) for size, real in zip(chain(*fixed), chain(*found), strict=True)
        ):
            raise Untraceable("a function of sw.local_map gives other shapes on shards than on whole tensors")
        return results

    return local_map
