"""Spares one token's attention the copies of its grouped keys and values, which are as large as the cache."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .._compat.dynamo_private import example_of

ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
NEW_THIRD_DIM = (slice(None), slice(None), None)


def fold_groups(module: torch.fx.GraphModule) -> None:
    """For a graph of Dynamo's. The queries that share a key head become that head's rows."""
    for node in list(module.graph.nodes):
        if node.target is functional.scaled_dot_product_attention:
            _rewrite(module.graph, node)
    module.recompile()


def _rewrite(graph: torch.fx.Graph, attention: Node) -> None:
    given: dict[str, Any] = dict(zip(ARGUMENTS, attention.args, strict=False)) | attention.kwargs
    query, mask = example_of(given["query"]), given.get("attn_mask")
    paths = [_repetition(given[name]) for name in ("key", "value")]
    if not all(paths) or any(given.get(name) for name in ("dropout_p", "is_causal", "enable_gqa")):
        return
    keys, values = (path[0].all_input_nodes[0] for path in paths)
    heads = [example_of(own).shape[1] for own in (keys, values, given["key"], given["query"])]
    if query.dim() != 4 or not all(isinstance(size, int) for size in (*heads, query.shape[2])):
        return
    if heads[0] != heads[1] or heads[2] != heads[3] or query.shape[2] != 1:
        return
    if mask and not all(isinstance(size, int) and size == 1 for size in example_of(mask).shape[-3:-1]):
        return
    # The keys will be read later than they were, so nothing may write in between.
    steps, first = {*paths[0], *paths[1]}, min(path[0] for path in paths)
    between = (node for node in graph.nodes if first < node < attention and node not in steps)
    if not all(n.target is operator.getitem or isinstance(example_of(n), torch.SymInt) for n in between):
        return
    with graph.inserting_before(attention):
        folded = graph.call_function(_attend, (given["query"], keys, values, mask, given.get("scale")))
    folded.meta = attention.meta
    attention.replace_all_uses_with(folded)
    for node in (attention, *sorted(steps, reverse=True)):
        if not node.users:
            graph.erase_node(node)


def _repetition(repeated: Node) -> list[Node]:
    """The steps that give the heads a dim of copies and merge it into theirs. Otherwise nothing."""
    path: list[Any] = [repeated]
    for method in ("reshape", "expand"):
        if path[0].op != "call_method" or path[0].target != method:
            return []
        path.insert(0, path[0].args[0])
    if path[0].target is not operator.getitem or not isinstance(index := path[0].args[1], tuple):
        return []
    if index[:3] != NEW_THIRD_DIM or any(part != slice(None) for part in index[3:]):
        return []
    source, copies, merged = (list(example_of(node).shape) for node in (path[0].args[0], *path[1:]))
    if (len(source), len(copies), len(merged)) != (4, 5, 4):
        return []
    # As texts, so that comparing symbols gives Dynamo no guard.
    kept = {str([sizes[0], *sizes[-2:]]) for sizes in (source, copies, merged)}
    return path if len(kept) == 1 and str(source[1]) == str(copies[1]) else []


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    rows = query.reshape(query.size(0), keys.size(1), -1, query.size(3))
    result = functional.scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
    return result.reshape(result.size(0), query.size(1), 1, result.size(3))
