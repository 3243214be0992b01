"""A replacement for how a module takes a state_dict."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._checkpoint.ties import untied
from .._core.tensors import full, is_ours
from .._model.blank import mark_filled
from .tensor_methods import Method
from .torch_private import own_buffers, own_parameters, versions


def load_module(
    original: Method,
    module: nn.Module,
    state_dict: Mapping[str, Any],
    strict: bool = True,
    assign: bool = False,
) -> Any:
    """With `assign`, a sharded tensor takes the given one's values and dtype, and keeps its place."""
    places = [
        (f"{prefix}.{name}".removeprefix("."), table, name, tensor)
        for prefix, part in module.named_modules()
        for table in (own_parameters(part), own_buffers(part))
        for name, tensor in table.items()
        if is_ours(tensor)
    ]
    tensors = [tensor for *_, tensor in places]
    before = versions(tensors)
    try:
        return original(module, state_dict, strict=strict, assign=assign)
    finally:
        given: dict[Tensor, dict[str, Tensor]] = collections.defaultdict(dict)
        for key, table, name, tensor in places if assign else ():
            if table[name] is not tensor and not table[name].is_meta:
                given[tensor][key], table[name] = table[name].detach(), tensor
        for tensor, values in given.items():
            _take(module, tensor, values)
        for tensor, old, new in zip(tensors, before, versions(tensors), strict=True):
            if old != new:
                mark_filled(tensor)


def _take(module: nn.Module, tensor: Tensor, values: dict[str, Tensor]) -> None:
    """On one device, assigning different values to the names of a tied parameter unties them."""
    first, *_ = values.values()
    for key, value in values.items():
        target = tensor
        if value is not first and not torch.equal(full(value).cpu(), full(first).cpu()):
            with untied(module, [key]):
                target = module.get_parameter(key)
        with torch.no_grad():
            if target.dtype != value.dtype:
                target.data = target.to(value.dtype)
            target.copy_(value)
        mark_filled(target)
