"""Runs a module's forward pass at a chosen precision and batch size, without changing the module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright._core.walker import map_tensors, tensors_in
from shardwright._model.dry_run import replaced

from .messages import Refusal
from .sources import Subject

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Runner:
    """Weights without values get random ones, which equal layers share: the whole model need not fit.

    If `hollow`, the weights get none and nothing is allocated for them.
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
        self._inputs = map_tensors(self._placed, (subject.args, subject.kwargs))
        first = next((tensor for tensor in tensors_in(self._inputs) if tensor.dim() > 0), None)
        if first is None or len(first) == 0:
            raise Refusal("the inputs hold no samples. Give a tensor whose first dimension is the batch.")
        self.batch = len(first)

        roles = {id(weight): name for block in blocks for name, weight in block.named_parameters()}
        shared: dict[object, torch.Tensor] = {}
        self._state = {buffer: self._placed(buffer) for buffer in self.module.buffers()}
        for weight in self.module.parameters():
            key = (roles[id(weight)], weight.shape) if weight.is_meta and id(weight) in roles else id(weight)
            if key not in shared:
                shared[key] = self._placed(weight)
            self._state[weight] = nn.Parameter(shared[key], weight.requires_grad)

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        real, is_weight = tensor.is_floating_point(), isinstance(tensor, nn.Parameter)
        dtype = tensor.dtype if not real else torch.float32 if self._autocast else self._low
        if self._hollow and (is_weight or tensor.is_meta):
            return torch.empty(tensor.shape, dtype=dtype, device="meta")
        if not tensor.is_meta:
            return tensor.detach().to(self.device, dtype, copy=not is_weight)
        made = torch.empty(tensor.shape, dtype=dtype, device=self.device)
        return made.normal_(std=0.02) if real and made.dim() > 1 else made.fill_(real or dtype == torch.bool)

    def inputs(self, batch: int) -> Any:
        def resized(tensor: torch.Tensor) -> torch.Tensor:
            if batch == self.batch or tensor.shape[:1] != (self.batch,):
                return tensor
            return tensor[torch.arange(batch, device=self.device) % self.batch]

        return map_tensors(resized, self._inputs)

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """The module has the runner's weights and precision. Autocast keeps no cast beyond its use."""
        dtype = self._low if self._autocast else None
        with (
            replaced(self.module, self._state),
            torch.autocast(self.device.type, dtype, enabled=self._autocast, cache_enabled=False),
        ):
            yield
