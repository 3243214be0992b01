"""Running a model only to watch it: without lasting effects, and on the meta device without values."""

import collections
import contextlib
import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat.torch_private import fused_cpu_attention, own_buffers, own_parameters, tensor_hooks
from .._core.ops import ops

READS = (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__)
CONTAINERS = (
    dict,
    list,
    set,
    collections.OrderedDict,
    collections.defaultdict,
    collections.Counter,
    collections.deque,
)
#: How many levels of containers and objects within a module a dry run restores.
ATTRIBUTE_DEPTH = 6
#: Their objects, such as loggers and process groups, are no part of a model.
LIBRARIES = sys.stdlib_module_names | {"torch", "shardwright"}


@contextlib.contextmanager
def replaced(model: nn.Module, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Swaps parameters and buffers. Unlike torch.func.functional_call, this can last through backward."""
    tables = [t for module in model.modules() for t in (own_parameters(module), own_buffers(module))]
    originals = [(table, name, own) for table in tables for name, own in table.items() if own in stand_ins]
    try:
        for table, name, own in originals:
            table[name] = stand_ins[own]
        yield
    finally:
        for table, name, own in originals:
            table[name] = own


@contextlib.contextmanager
def dry_run(model: nn.Module, stand_ins: Mapping[Tensor, Tensor] | None = None) -> Iterator[None]:
    """Undoes what the block does to the modules' attributes, hooks, buffers and gradients, and to the
    generators. Only writes to parameters' values last.

    The block starts without gradients, and with `stand_ins` in place of those parameters and buffers.
    """
    stand_ins = stand_ins or {}
    parameters = list(model.parameters())
    containers, tensors = _held_by(model)
    contents = [(container, _contents(container)) for container in containers]
    buffers = [(table, dict(table.items())) for table in map(own_buffers, model.modules())]
    hooks = [(p, [dict(table) for table in tensor_hooks(p)]) for p in parameters]
    gradients = {p: p.grad for p in parameters if p not in stand_ins}
    values = {
        t: t.detach().clone()
        for t in {*model.buffers(), *(t for t in tensors if not t.requires_grad)} - set(parameters)
        if not (t in stand_ins or t.is_meta or ops.is_blank(t))
    }
    gpus = {tensor.device.index for tensor in (*gradients, *stand_ins.values()) if tensor.is_cuda}
    gpus |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
    generator = random.getstate()
    try:
        for parameter in gradients:
            parameter.grad = None
        with torch.random.fork_rng(gpus), replaced(model, stand_ins):
            yield
    finally:
        random.setstate(generator)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for parameter, tables in hooks:
            for table, before in zip(tensor_hooks(parameter), tables, strict=True):
                _refill(table, _contents(before))
        for container, items in contents:
            _refill(container, items)
        for table, before in buffers:  # TorchScript's tables are no dicts.
            for name, value in before.items():
                table[name] = value
        for tensor, value in values.items():
            # One that has not changed may be expanded, and so take no writes.
            if tensor.layout != torch.strided or not tensor.equal(value):
                tensor.data.copy_(value)


def _held_by(model: nn.Module) -> tuple[list[Any], list[Tensor]]:
    """The mutable containers and the tensors among the modules' attributes, and within the user's objects."""
    found: dict[int, Any] = {}
    level: list[Any] = [vars(module) for module in model.modules()]
    for _ in range(ATTRIBUTE_DEPTH):
        fresh = {id(value): value for value in level if id(value) not in found}
        found |= fresh
        level = [part for value in fresh.values() for part in _parts(value)]
    return (
        [value for value in found.values() if type(value) in CONTAINERS],
        [value for value in found.values() if type(value) is Tensor],
    )


def _parts(value: Any) -> Iterable[Any]:
    if type(value) in CONTAINERS or type(value) is tuple:
        return value.values() if isinstance(value, dict) else value
    package = str(type(value).__module__).partition(".")[0]
    is_users = package not in LIBRARIES and not callable(value)
    return (
        [vars(value)] if hasattr(value, "__dict__") and (is_users or type(value) is SimpleNamespace) else []
    )


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    return (
        [part for item in container.items() for part in item] if isinstance(container, dict) else [*container]
    )


def _refill(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


class WithoutValues(TorchFunctionMode):
    """Answers Python's reads of meta tensors with zeros, and keeps attention fused, as on real devices."""

    def __init__(self) -> None:
        super().__init__()
        self.guesses = 0

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor) and args[0].is_meta:
            if function in READS:
                self.guesses += 1
                return function(torch.zeros(args[0].shape, dtype=args[0].dtype, device="cpu"))
            if function is nn.functional.scaled_dot_product_attention:
                return _attention(*args, **kwargs)
        return function(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> object:
    plain_mask = attn_mask is None or (attn_mask.dim() in (2, 4) and not attn_mask.requires_grad)
    if dropout_p or query.dim() != 4 or query.size(-1) != value.size(-1) or not plain_mask:
        return nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    scale = options.get("scale")
    return fused_cpu_attention(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
