"""Finds a vocabulary's product whose only use is a cross entropy, and has the two run in slices."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .._compat.torch_private import versions
from .._core.ops import ops

#: Below this, the logits are too small to be worth computing twice.
FEWEST_WORDS = 4096
CASTS, RESHAPES = ("float", "to", "contiguous"), ("view", "reshape", "flatten")
LOSS_ARGUMENTS = {
    "input": None,
    "target": None,
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


def slice_logits(module: torch.fx.GraphModule) -> None:
    """For a graph of Dynamo's."""
    for node in list(module.graph.nodes):
        if node.target is functional.cross_entropy:
            _rewrite(module.graph, node)
    module.recompile()


def _rewrite(graph: torch.fx.Graph, loss: Node) -> None:
    given: dict[str, Any] = LOSS_ARGUMENTS | dict(zip(LOSS_ARGUMENTS, loss.args, strict=False)) | loss.kwargs
    path = _path_from_product(given["input"])
    is_usual = given["size_average"] is given["reduce"] is None and given["label_smoothing"] == 0
    if not (path and is_usual and example_of(given["target"]).dtype == torch.int64):
        return
    product = path[0]
    names = ("input", "weight", "bias")
    operands: dict[str, Any] = {
        "bias": None,
        **dict(zip(names, product.args, strict=False)),
        **product.kwargs,
    }
    # The product will run later than it did, so no operand may be written to, and no mode may change.
    between = [node for node in graph.nodes if product < node < loss]
    if any(versions([example_of(own) for own in operands.values() if own])) or any(
        example_of(node) is None for node in between
    ):
        return
    picks = [node.args[1] for node in path if node.target is operator.getitem]
    options = [given[name] for name in ("target", "weight", "reduction", "ignore_index")]
    dtypes = example_of(product).dtype, example_of(loss).dtype
    with graph.inserting_before(loss):
        sliced = graph.call_function(_loss_in_slices, (*map(operands.get, names), picks, dtypes, *options))
    loss.replace_all_uses_with(sliced)
    for node in (loss, *reversed(path)):
        graph.erase_node(node)


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def _path_from_product(logits: Node) -> list[Node]:
    """The product, and then the steps that only cast it, pick rows and flatten them. Otherwise nothing."""
    path, words, has_picked = [logits], example_of(logits).shape[-1], False
    if example_of(logits).dim() != 2 or not isinstance(words, int) or words < FEWEST_WORDS:
        return []
    while True:
        node, value = path[0], example_of(path[0])
        if len(node.users) != 1 or not isinstance(value, Tensor) or not value.is_floating_point():
            return []
        if node.target is functional.linear:
            return path if isinstance(last := value.shape[-1], int) and last == words else []
        source: Any = node.args[0] if node.args else None
        if not isinstance(source, Node) or not isinstance(before := example_of(source), Tensor):
            return []
        if node.target is operator.getitem and _picks_rows(node.args[1], before.dim()):
            has_picked = True
        elif node.op != "call_method" or node.target not in (CASTS if has_picked else CASTS + RESHAPES):
            return []
        if before.device != value.device or before.element_size() > value.element_size():
            return []
        path.insert(0, source)


def _picks_rows(index: Any, dims: int) -> bool:
    """Whether it slices, and leaves the last dim whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return False
    return parts[-1] in (..., slice(None)) or (... not in parts and len(parts) < dims)


def _loss_in_slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, picks: list[Any], dtypes: Any, *options: Any
) -> Tensor:
    for index in picks:
        hidden = hidden[index]
    rows, weight = hidden.reshape(-1, hidden.size(-1)).to(dtypes[0]), weight.to(dtypes[0])
    target, shares, reduction, ignored = options
    bias = None if bias is None else bias.to(dtypes[0])
    return ops.linear_loss(rows, weight, bias, target, shares, reduction, ignored, 0).to(dtypes[1])
