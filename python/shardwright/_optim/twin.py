"""A shallow copy of an optimizer that steps other tensors in place of its parameters."""

import collections
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

IS_TWIN = "_shardwright_twin"


def twin_of(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor]) -> Any:
    """It has no state yet, and lacks the parameters that have no stand-in."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=collections.defaultdict(dict), **{IS_TWIN: True})
    twin.param_groups = [
        {**group, "params": [stand_ins[p] for p in group["params"] if p in stand_ins]}
        for group in optimizer.param_groups
    ]
    return twin


def take_counters(optimizer: Optimizer, twin: Optimizer) -> None:
    """Some optimizers count in their groups or in attributes of their own."""
    kept = ("state", "param_groups", IS_TWIN)
    vars(optimizer).update({name: value for name, value in vars(twin).items() if name not in kept})
    for group, other in zip(optimizer.param_groups, twin.param_groups, strict=True):
        group.update({name: value for name, value in other.items() if name not in ("params", "foreach")})


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
