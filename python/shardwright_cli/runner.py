"""Runs a module's forward pass at a chosen precision and batch size, without changing the module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardwright._core.walker import tensors_in

from .messages import Refusal
from .sources import Subject

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Runner:
    """Weights without values get random ones, which equal layers share: the whole model need not fit.

    Under a FakeTensorMode, pass `hollow` and nothing is allocated.
    """

    def __init__(
        self,
        subject: Subject,
        blocks: Sequence[nn.Module],
        precision: str,
        device: torch.device,
        hollow: bool,
    ) -> None:
        self.module, self.device, self._hollow = subject.module.train(), device, hollow
        self._autocast = precision.startswith("amp_")
        self._low = DTYPES[precision.removeprefix("amp_")]
        self._inputs = tree_map_only(torch.Tensor, self._placed, (subject.args, subject.kwargs))
        first = next((tensor for tensor in tensors_in(self._inputs) if tensor.dim() > 0), None)
        if first is None or len(first) == 0:
            raise Refusal("the inputs hold no samples. Give a tensor whose first dimension is the batch.")
        self.batch = len(first)

        roles = {id(weight): name for block in blocks for name, weight in block.named_parameters()}
        shared: dict[object, torch.Tensor] = {}
        self.state = {name: self._placed(buffer) for name, buffer in self.module.named_buffers()}
        for name, weight in self.module.named_parameters():
            key = (roles[id(weight)], weight.shape) if weight.is_meta and id(weight) in roles else id(weight)
            if key not in shared:
                shared[key] = self._placed(weight).requires_grad_(weight.requires_grad)
            self.state[name] = shared[key]

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        real = tensor.is_floating_point()
        dtype = tensor.dtype if not real else torch.float32 if self._autocast else self._low
        if not (self._hollow or tensor.is_meta):
            return tensor.detach().to(self.device, dtype, copy=not isinstance(tensor, nn.Parameter))
        made = torch.empty(tensor.shape, dtype=dtype, device=self.device)
        if self._hollow:
            return made
        return made.normal_(std=0.02) if real and made.dim() > 1 else made.fill_(real or dtype == torch.bool)

    def inputs(self, batch: int) -> Any:
        def resized(tensor: torch.Tensor) -> torch.Tensor:
            if batch == self.batch or tensor.shape[:1] != (self.batch,):
                return tensor
            return tensor[torch.arange(batch, device=self.device) % self.batch]

        return tree_map_only(torch.Tensor, resized, self._inputs)

    def forward(self, inputs: Any) -> Any:
        with torch.autocast(self.device.type, self._low if self._autocast else None, enabled=self._autocast):
            return torch.func.functional_call(self.module, self.state, *inputs)
