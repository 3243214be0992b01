"""A Llama-style decoder for one device, and the same with Megatron's tensor parallelism written by hand."""

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_reduce, wait_tensor

HEAD = 32
COLUMNS, ROWS = ("q", "k", "v", "gate", "up"), ("out", "down")
PLAN = {f"*.{name}.weight": "S0" if name in COLUMNS else "S1" for name in COLUMNS + ROWS}


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))

    def feed(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attend(self.norm1(x), cos, sin)
        return x + self.feed(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, width: int, layers: int = 4) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        angles = torch.outer(torch.arange(1024), 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        cos, sin = self.cos[: x.shape[1]], self.sin[: x.shape[1]]
        for layer in self.layers:
            x = layer(x, cos, sin)
        return x


class AllReduce(torch.autograd.Function):
    """Sums in forward or in backward, in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, in_forward: bool, group: Any) -> Tensor:
        ctx.in_forward, ctx.group = in_forward, group
        if in_forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.in_forward:
            dist.all_reduce(gradient, group=ctx.group)
        return gradient, None, None


class FunctionalAllReduce(torch.autograd.Function):
    """The same for torch.compile, which refuses writes to a custom function's arguments."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, in_forward: bool, group: Any) -> Tensor:
        ctx.in_forward, ctx.group = in_forward, group
        return wait_tensor(all_reduce(x, "sum", group)) if in_forward else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if ctx.in_forward else wait_tensor(all_reduce(gradient, "sum", ctx.group)), None, None


class HandLayer(Layer):
    group: Any

    def summed(self, x: Tensor, in_forward: bool) -> Tensor:
        function = FunctionalAllReduce if torch.compiler.is_compiling() else AllReduce
        return function.apply(x, in_forward, self.group)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.summed(self.attend(self.summed(self.norm1(x), False), cos, sin), True)
        return x + self.summed(self.feed(self.summed(self.norm2(x), False)), True)


def by_hand(whole: Decoder, group: dist.ProcessGroup | None = None) -> Decoder:
    model = copy.deepcopy(whole)
    for layer in model.layers:
        layer.__class__, layer.group = HandLayer, group or dist.group.WORLD
        for name in COLUMNS + ROWS:
            linear = getattr(layer, name)
            pieces = linear.weight.detach().chunk(dist.get_world_size(), int(name in ROWS))
            linear.weight = nn.Parameter(pieces[dist.get_rank()].contiguous())
    return model
