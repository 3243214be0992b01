"""sw.local_map inside a graph of Dynamo's.

Dynamo traces the function on whole tensors, which tells the results' shapes and guards what it reads. That
subgraph has the whole sizes built in, so the compiled graph calls the wrapper itself in its place.

The program's own torch.compile cannot call the model again if those shapes turn out to be wrong. So without
fullgraph=True the function is traced on the shapes of shards too, and the graph ends unless they agree.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from .._compat.dynamo_private import (
    as_if_compiling,
    as_subgraph,
    breaks_before_call,
    constant_in_graphs,
    example_of,
    or_graph_break,
    traced_backend,
    traced_inputs,
    traces_one_graph,
)
from .mesh import meshes
from .ops import ops
from .placements import Placements, PlacementsLike, Split
from .tensors import is_ours
from .walker import leaves_in, tensors_in

Function = Callable[..., Any]
#: The dims that are split, once for each mesh axis, with that axis's size. None for what is not placed.
Splits = tuple[tuple[int, int], ...] | None
#: These hand their graphs to `call_wrappers`.
BACKENDS = ("inductor", "partitioning")
OTHER_SHAPES = "a function of sw.local_map gives other shapes on shards than on whole tensors"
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


class Rule(NamedTuple):
    """What local_map was given."""

    inputs: Sequence[PlacementsLike | None]
    outputs: Sequence[PlacementsLike | None]
    mesh: DeviceMesh | None


#: By wrapper.
rules: "weakref.WeakKeyDictionary[Function, Rule]" = weakref.WeakKeyDictionary()


class Untraceable(Exception):
    """A function gives other shapes on shards than on whole tensors, so its graph is wrong."""


class Traces:
    #: How often Dynamo has begun to trace such a function.
    count = 0


@constant_in_graphs
def can_stay_in_graph() -> bool:
    """Only where Dynamo, if it fails, raises or calls the wrapper. It must not run the function itself."""
    torch.compiler.allow_in_graph(_stands_for)
    if traces_one_graph():
        can = traced_backend() in BACKENDS
    else:
        can = traced_backend() == "inductor" and breaks_before_call()
    Traces.count += can
    return can


@constant_in_graphs
def key_of(wrapper: Function, guarded: int) -> int:
    """Asking for an id is what makes Dynamo guard it."""
    _wrappers[id(wrapper)] = wrapper
    return id(wrapper)


@constant_in_graphs
def _may_break() -> bool:
    return not traces_one_graph()


def in_graph(key: int, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not _may_break():
        return _stands_for(key, as_subgraph(function, *args, **kwargs), args, kwargs, None)

    def with_trial() -> Any:
        results = as_subgraph(function, *args, **kwargs)
        trial = as_subgraph(_try_on_shards, key, function, args, kwargs, results)
        return _stands_for(key, results, args, kwargs, trial)

    return or_graph_break(with_trial)


def _stands_for(key: int, results: Any, args: Any, kwargs: Any, trial: Tensor | None) -> Any:
    return results


@constant_in_graphs
def _splits_of(key: int) -> tuple[tuple[Splits, ...], tuple[Splits, ...]] | None:
    """Of the arguments and of the results. None if the function runs as it is."""
    rule = rules[_wrappers[key]]
    ours = next(filter(is_ours, traced_inputs()), None)
    if ours is None:
        if rule.mesh is None:
            return None
        raise Untraceable("a graph over plain tensors is not partitioned")
    sizes = (meshes[ops.mesh_of(ours)] if rule.mesh is None else rule.mesh).shape

    def splits(placements: PlacementsLike | None) -> Splits:
        if placements is None:
            return None
        words = zip(Placements.parse(placements), sizes, strict=True)
        return tuple((word.dim, size) for word, size in words if isinstance(word, Split))

    return tuple(map(splits, rule.inputs)), tuple(map(splits, rule.outputs))


def _parts(tensor: Tensor, splits: Splits) -> list[int]:
    """Into how many each dim is cut."""
    dims = tensor.dim()
    return [math.prod([size for own, size in splits or () if own % dims == dim]) for dim in range(dims)]


def _try_on_shards(key: int, function: Function, args: Any, kwargs: Any, results: Any) -> Tensor:
    """Dynamo traces this, and nothing runs it. On the smallest and on the largest shards, each split dim of
    the results must shrink as one of the arguments' does, and all else must stay as it is."""
    if (found := _splits_of(key)) is None:
        return torch.empty(0)
    for rounds_up in (False, True):
        pieces, cuts = [], [(1, 1, 1)]
        for value, splits in zip(args, found[0], strict=True):
            if splits and isinstance(value, Tensor):
                counts = _parts(value, splits)
                sizes = [(n + (k - 1) * rounds_up) // k for n, k in zip(value.shape, counts, strict=True)]
                cuts += [cut for cut in zip(counts, value.shape, sizes, strict=True) if cut[0] > 1]
                value = value.new_empty(sizes)
            pieces.append(value)
        returned = function(*pieces, **kwargs)
        wholes, shards = (own if isinstance(own, (tuple, list)) else [own] for own in (results, returned))
        for whole, shard, splits in zip(wholes, shards, found[1], strict=True):
            if not (_shrinks(whole, shard, splits, cuts) if isinstance(whole, Tensor) else whole == shard):
                raise Untraceable(OTHER_SHAPES)
    return torch.empty(0)


def _shrinks(whole: Tensor, shard: Tensor, splits: Splits, cuts: Sequence[tuple[int, int, int]]) -> bool:
    """Each of `cuts` is a number of parts, a whole size and a shard's."""
    for count, size, own in zip(_parts(whole, splits), whole.shape, shard.shape, strict=True):
        for parts, before, after in cuts:
            if parts == count and own * before == size * after:
                break
        else:
            return False
    return True


def call_wrappers(module: fx.GraphModule) -> None:
    for mark in module.graph.find_nodes(op="call_function", target=_stands_for):
        marked: Any = mark.args
        key, _, args, kwargs, trial = marked
        if trial is not None:
            mark.args = marked[:-1]
            erase_call(trial.args[0])
        traced = next(node for node in _before(mark) if node.target is torch.ops.higher_order.wrap)
        body, *operands = traced.all_input_nodes
        given = set(leaves_in(fx.Node, [args, kwargs]))
        captures = any(isinstance(example_of(node), Tensor) for node in set(operands) - given)
        parts: Any = module.get_submodule(str(body.target)).modules()
        launches = any("triton" in str(node.target) for part in parts for node in part.graph.nodes)
        shapes = [tensor.shape for tensor in tensors_in(example_of(mark))]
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
            raise Untraceable(OTHER_SHAPES)
        return results

    return local_map
