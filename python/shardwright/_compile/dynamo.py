"""The front end for Python modules and functions."""

import collections
import copy
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.dynamo_private import (
    dynamo_errors,
    failing_frames_run,
    forget_compiled,
    is_from_cleanup,
    is_runtime_assertion,
    needs_values_error,
    never_compile,
    with_dynamo_settings,
)
from .._compat.graph_masks import open_masks, put_off_masks
from .._compat.range_masks import with_dense_masks
from .._compat.tensor_methods import ShardedMethod
from .._core.tensors import is_ours
from .._core.traced_maps import Traces, Untraceable
from .._core.walker import tensors_in
from .._inspect.traffic import without_module_hooks
from .compilation import Compilation
from .culprits import Line, definition_of, line_of_capture, line_of_node, line_of_run, start_of
from .eager_graphs import as_in_eager, graphs_in
from .function import AnyShape, Piece, StraightLine
from .grouped_keys import fold_groups
from .host_work import Cutter
from .logits import slice_logits

Forward = Callable[..., Any]

_entries = itertools.count()
#: Under the program's own torch.compile each graph is a compilation, and there is one for each new shape.
_named_lines: set[Line | None] = set()


class _Assumption(Exception):
    """Ends the attempt at one graph."""

    def __init__(self, line: Line | None) -> None:
        super().__init__("a shape depends on a tensor's values")
        self.line = line


def through_dynamo(forward: Forward, compilation: Compilation) -> Forward:
    exc, needs_values = dynamo_errors(), needs_values_error()
    # Compiled, they would take a sharded tensor for a plain one.
    never_compile(is_ours, ShardedMethod.__get__, ShardedMethod.__call__)

    def entry(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def partitioning(graph: torch.fx.GraphModule, examples: list[Any]) -> Forward:
        if not in_pieces and (assumption := _first_assumption(graph)):
            raise _Assumption(line_of_node(assumption))
        return partitioned(graph, examples, compilation, forward)

    def afresh() -> Forward:
        # Dynamo's cache belongs to a code object, and the sizes that it has seen change to that one's name.
        entry.__code__ = entry.__code__.replace(co_name=f"entry_{next(_entries)}")
        return torch.compile(entry, backend=partitioning, fullgraph=True)

    run, in_pieces = afresh(), False
    captures: collections.Counter[str] = collections.Counter()

    def capture(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if run is forward:
            return forward(*args, **kwargs)
        known = len(compilation.functions)
        try:
            # Earlier pieces have run by the time a later one fails, so the call must not begin again.
            with failing_frames_run(in_pieces), without_module_hooks():
                return with_dynamo_settings(run, *args, **kwargs)
        except RuntimeError as error:
            if is_from_cleanup(error):
                raise exc.InternalTorchDynamoError(str(error.__context__ or error)) from error
            raise
        finally:
            if len(compilation.functions) > known:
                captures[_shapes_of(args, kwargs)] += 1

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal run, in_pieces
        maps = Traces.count
        try:
            return capture(args, kwargs)
        except Untraceable as error:
            cause, too_many, raised, divisible = str(error), False, False, True
            line = line_of_run(error)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit, needs_values) as error:
            too_many = isinstance(error, exc.FailOnRecompileLimitHit)
            cause = "its shapes or Python state keep changing" if too_many else _first_lines(error)
            line = line_of_capture(error)
            raised = isinstance(error, exc.TorchRuntimeError) or cause.startswith(
                ("Observed exception", "failed to bind arguments", "Length mismatch when unpacking")
            )
            divisible = not in_pieces and (
                too_many or isinstance(error, (exc.Unsupported, exc.UserError, needs_values))
            )
            if isinstance(inner := getattr(error, "inner_exception", None), _Assumption):
                cause, line, divisible = str(inner), inner.line, True
            if Traces.count != maps and not too_many:  # A function of local_map may fail on whole tensors.
                raised, divisible = False, True
        # Running eagerly is forbidden, so new shapes take the place of the old ones.
        if too_many and compilation.fullgraph and 2 * captures[_shapes_of(args, kwargs)] < captures.total():
            forget_compiled(entry)
            compilation.functions.clear()
            captures.clear()
            run = afresh()
            return call(*args, **kwargs)
        line = line or definition_of(forward)
        if not raised:
            compilation.forbid(cause, line)
        if divisible and not raised:
            compilation.warn(cause, line)
            forget_compiled(entry)
            run, in_pieces = torch.compile(entry, backend=partitioning), True
            return call(*args, **kwargs)
        # If the call itself is wrong, this raises the model's own error, and nothing changes.
        result = forward(*args, **kwargs)
        compilation.warn(cause, line)
        run = forward
        return result

    return call


def partitioned(
    graph: torch.fx.GraphModule, examples: list[Any], compilation: Compilation, forward: Forward | None = None
) -> Forward:
    """What runs in place of a graph of Dynamo's. `forward` is what sw.compile was given, if it was that."""
    if forward is None:
        compilation.named_lines = _named_lines
    if "slice_logits" in compilation.on:
        slice_logits(graph)
    if "simplify" in compilation.on:
        fold_groups(graph)
    varies = any(isinstance(example, torch.SymInt) for example in examples)
    graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # Dynamo reads its own inputs again.
    closed = open_masks(graph, examples)
    held = _as_first_inputs(graph)
    is_saved = compilation.on_replay is not None
    for part in graphs_in(graph):
        put_off_masks(part, keeps_dense=is_saved)
    line = (AnyShape if varies else StraightLine)(as_in_eager(graph), compilation)
    line.source = definition_of(forward) if forward else start_of(graph.graph)
    if not is_saved:
        line.cutter = Cutter(graph, lambda piece: Piece(piece, compilation.for_pieces()))
    return lambda *args: with_dense_masks(line(*held, *closed(args)))


def _as_first_inputs(module: torch.fx.GraphModule) -> list[Tensor]:
    """Makes inputs of the tensors that a graph holds itself, as an optimizer's does its state."""
    graph = module.graph
    inputs: dict[Tensor, torch.fx.Node] = {}
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := operator.attrgetter(node.target)(module), Tensor):
            if tensor not in inputs:
                with graph.inserting_before(first):
                    inputs[tensor] = graph.placeholder(f"held_{len(inputs)}")
            node.replace_all_uses_with(inputs[tensor])
    return list(inputs)


def _first_assumption(graph: torch.fx.GraphModule) -> torch.fx.Node | None:
    """To get one graph, Dynamo guesses at sizes that it cannot know, such as that none of them broadcasts."""
    return next((node for node in graph.graph.nodes if is_runtime_assertion(node.target)), None)


def _shapes_of(*arguments: Any) -> str:
    return repr([(tensor.shape, tensor.dtype) for tensor in tensors_in(arguments)])


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return "; ".join(lines[:2])[:600] or type(error).__name__
