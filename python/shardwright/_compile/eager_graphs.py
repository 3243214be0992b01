"""Makes a graph of Dynamo's run as the eager code did."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import HigherOrderOperator, eager_grouped_product, operator_name
from .._core.placements import Placements, Split
from .._core.tensors import is_ours
from .._core.traced_maps import call_wrappers
from .checkpoints import checkpointed

Forward = Callable[..., Any]


def graphs_in(graph: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """Itself and its subgraphs."""
    return [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]


def as_in_eager(graph: torch.fx.GraphModule, on_shards: bool = True) -> torch.fx.GraphModule:
    """Puts plain Python in the place of the operators that Dynamo leaves for a compiler to finish.

    Without `on_shards`, a function of sw.local_map stays as Dynamo has traced it, on whole tensors.
    """
    plain: dict[str, Forward] = {
        "tag_activation_checkpoint": checkpointed,
        "cond": _cond,
        "while_loop": _while_loop,
        "prims::fma": _fma,
        "transformers::grouped_mm_fallback": _grouped_product,
    }
    for module in graphs_in(graph):
        if on_shards:
            call_wrappers(module)
        for node in module.graph.nodes:
            target: Any = node.target
            name = target.name() if isinstance(target, HigherOrderOperator) else operator_name(target)
            if isinstance(name, str) and node.op == "call_function":
                node.target = plain.get(name, target)
        module.recompile()
    return graph


def _fma(first: Any, second: Any, addend: Any) -> Any:
    """What Dynamo makes of addcmul_. Its own has no sharding rule, and no backward for complex numbers."""
    return first * second + addend


def _grouped_product(rows: Tensor, weight: Tensor, offs: Tensor) -> Any:
    """What transformers calls under Dynamo, unless in bfloat16. Only its eager way keeps tokens split."""
    words = [word for own in (rows, weight) if is_ours(own) for word in Placements.of(own)]
    if any(isinstance(word, Split) and word.dim == 0 for word in words):
        return eager_grouped_product(rows, weight, offs)
    return torch.ops.transformers.grouped_mm_fallback(rows, weight, offs)


def _cond(predicate: Any, if_true: Forward, if_false: Forward, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(
    goes_on: Forward, body: Forward, carried: Sequence[Any], fixed: Sequence[Any], **_: Any
) -> Any:
    while goes_on(*carried, *fixed):
        carried = body(*carried, *fixed)
    return tuple(carried)
