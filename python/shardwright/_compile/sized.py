"""Tracing a model's forward for arguments of any size, for a saved rank. Nothing runs for real."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from .._compat.dynamo_private import aten_graph_of, forget_compiled, with_dynamo_settings, with_free_sizes
from .._core.walker import map_tensors, tensors_in
from .._model.dry_run import dry_run
from .eager_graphs import as_in_eager
from .sized_text import Writer
from .whole_attention import keep_attention_whole

#: What a batch or a length of 1 in the example is traced with too.
SEVERAL = 3, 5

Reach = Callable[[Any], list[Tensor]]


class _Trace(NamedTuple):
    graph: fx.Graph
    writer: Writer
    #: The tensors that the graph reads besides the arguments.
    stored: dict[Tensor, fx.Node]
    results: list[fx.Node]

    def is_free(self, dim: int) -> bool:
        first = self.writer.arguments[0]
        return (
            first is not None
            and isinstance(size := first.meta["val"].size(dim), torch.SymInt)
            and not size.node.expr.is_Number
        )


def sized_graphs(model: nn.Module, arguments: Any, reach: Reach) -> tuple[list[str], list[Tensor]]:
    """Their texts, and the tensors that all of them take after the arguments, which `reach` lists.

    Code often treats a size of 1 apart, so a batch and a length of 1 get graphs of their own.
    """
    if not (tensors := tensors_in(arguments)):
        return [], []
    first, traces = tensors[0], [_trace(model, arguments, {}, reach)]
    choices = []
    for dim, size in enumerate(first.shape[:2]):
        may_grow = size == 1 and (dim == 0 or not first.is_floating_point())
        choices.append([size, SEVERAL[dim]] if may_grow else [size, 1] if traces[0].is_free(dim) else [size])
    for sizes in itertools.islice(itertools.product(*choices), 1, None):
        changes = {(dim, first.size(dim)): size for dim, size in enumerate(sizes)}
        try:
            traces.append(_trace(model, arguments, changes, reach))
        except torch.OutOfMemoryError:
            raise  # The other ranks would save one graph more.
        except Exception:
            continue  # The model need not take every size.
    stored = list(dict.fromkeys(tensor for trace in traces for tensor in trace.stored))
    return [own.writer.text(own.graph, [*map(own.stored.get, stored)], own.results) for own in traces], stored


def _trace(model: nn.Module, arguments: Any, changes: dict[tuple[int, int], int], reach: Reach) -> _Trace:
    """`changes` has a new size for a dim and its size in the example."""

    def stand_in(tensor: Tensor) -> Tensor:
        sizes = [changes.get(place, place[1]) for place in enumerate(tensor.shape)]
        return with_free_sizes(torch.zeros(sizes, dtype=tensor.dtype, device=tensor.device))

    found: list[Any] = []

    def backend(graph: fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        module, shapes = aten_graph_of(keep_attention_whole(as_in_eager(graph, on_shards=False)))
        outputs = [torch.empty(0) for _ in module.graph.output_node().args[0]]  # type: ignore[union-attr]

        def note(*inputs: Any) -> list[Tensor]:
            found[:] = module, shapes, inputs, outputs
            return outputs

        return note

    def entry(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return model.forward(*args, **kwargs)

    given = map_tensors(stand_in, arguments)
    listed = reach(given)
    try:
        with dry_run(model):
            compiled = torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)
            results = tensors_in(with_dynamo_settings(compiled, *given))
    finally:
        forget_compiled(entry)
    module, shapes, inputs, outputs = found
    graph = module.graph
    pairs = zip(inputs, graph.find_nodes(op="placeholder"), strict=True)
    nodes = {value: node for value, node in pairs if isinstance(value, Tensor)}
    nodes |= {operator.attrgetter(node.target)(module): node for node in graph.find_nodes(op="get_attr")}
    writer = Writer([nodes.pop(tensor, None) for tensor in listed], shapes)
    by_output = dict(zip(outputs, graph.output_node().args[0], strict=True))
    trace = _Trace(graph, writer, nodes, [by_output[tensor] for tensor in results])
    writer.text(graph, list(nodes.values()), trace.results)  # It raises now if it cannot be written.
    return trace
