"""Running a model only to watch it: without lasting effects, and on the meta device without values."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .blank import finish_buffers

READS = (Tensor.item, Tensor.tolist, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__)


@contextlib.contextmanager
def without_effects(model: nn.Module) -> Iterator[None]:
    """Gradients, buffers and generators are as before afterwards."""
    finish_buffers(model)
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    slots = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    values = {buffer: buffer.detach().clone() for buffer in model.buffers()}
    model.zero_grad(set_to_none=True)
    try:
        with torch.random.fork_rng({p.device.index for p in gradients if p.is_cuda}):
            yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for now, before in slots:
            now.update(before)
        for buffer, value in values.items():
            buffer.data.copy_(value)


class WithoutValues(TorchFunctionMode):
    """Answers Python's reads of meta tensors with zeros, and keeps attention fused, as on real devices."""

    def __init__(self) -> None:
        super().__init__()
        self.guesses = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
) -> Any:
    plain_mask = attn_mask is None or (attn_mask.dim() in (2, 4) and not attn_mask.requires_grad)
    if dropout_p or query.dim() != 4 or query.size(-1) != value.size(-1) or not plain_mask:
        return nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=mask, scale=options.get("scale"))[0]
