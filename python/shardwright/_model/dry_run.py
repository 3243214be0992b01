"""Running a model only to watch it: without lasting effects, and on the meta device without values."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat.torch_private import fused_cpu_attention, own_buffers, own_parameters
from .._core.ops import ops

READS = (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__)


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
    """Undoes what the block does to the modules' attributes, buffers and gradients, and to the generators.

    The block starts without gradients, and with `stand_ins` in place of those parameters and buffers.
    """
    stand_ins = stand_ins or {}
    tables = [(t, dict(t.items())) for module in model.modules() for t in (vars(module), own_buffers(module))]
    gradients = {p: p.grad for p in model.parameters() if p not in stand_ins}
    values = {
        b: b.detach().clone() for b in model.buffers() if not (b in stand_ins or b.is_meta or ops.is_blank(b))
    }
    gpus = {tensor.device.index for tensor in (*gradients, *stand_ins.values()) if tensor.is_cuda}
    gpus |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
    try:
        for parameter in gradients:
            parameter.grad = None
        with torch.random.fork_rng(gpus), replaced(model, stand_ins):
            yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for table, before in tables:
            for name in set(table.keys()) - set(before):
                del table[name]
            for name, value in before.items():
                table[name] = value
        for buffer, value in values.items():
            # One that has not changed may be expanded, and so take no writes.
            if buffer.layout != torch.strided or not buffer.equal(value):
                buffer.data.copy_(value)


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
