"""Keeping attention one operator while a graph is traced.

PyTorch would choose a kernel, and pad a mask for it, by the example's sizes.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .eager_graphs import graphs_in

#: It stands for aten::scaled_dot_product_attention, with a contiguous result.
NAME = "shardwright::traced_attention"


@functools.cache
def _operator() -> Any:
    arguments = "Tensor q, Tensor k, Tensor v, Tensor? mask, float rate, bool causal, float? scale, bool gqa"
    torch.library.define(NAME, f"({arguments}) -> Tensor")
    torch.library.register_fake(NAME, _result)
    return torch.ops.shardwright.traced_attention.default


def _result(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    shared = -3 if options[-1] else -2
    batch = torch.broadcast_shapes(query.shape[:shared], key.shape[:shared])
    return query.new_empty((*batch, *query.shape[shared:-1], value.size(-1)))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    device = query.device.type

    def cast(own: Tensor | None) -> Tensor | None:
        if own is None or not own.is_floating_point() or own.dtype == torch.float64:
            return own
        return own.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else own

    return _operator()(
        *map(cast, (query, key, value, attn_mask)), dropout_p, bool(is_causal), scale, enable_gqa
    )


def keep_attention_whole(graph: fx.GraphModule) -> fx.GraphModule:
    """For a graph of Dynamo's."""
    for module in graphs_in(graph):
        for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            node.target = _attention
        module.recompile()
    return graph
