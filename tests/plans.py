"""Small models, and training them under a plan beside one device."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional

import shardwright as sw
from support import assert_same


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        x = x + self.out(
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + functional.dropout(
            self.down(functional.gelu(self.up(self.norm2(x)))), self.dropout, self.training
        )


class Transformer(nn.Module):
    def __init__(self, width=16, depth=4, heads=4, words=24, tied=True, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        nn.init.normal_(self.embed.weight, std=0.1)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


class ConvNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width))
            for stride in (1, 2, 1, 1)
        )
        self.head = nn.Linear(width, 5)

    def forward(self, images, labels):
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(x.mean((2, 3))), labels)


def tokens(batch=8, length=8, words=24):
    return tuple(torch.randint(words, (2, batch, length)))


def tensor_parallel(before="", rest="R"):
    """`before` holds the words of the axes before the tensor axis, each with its comma."""
    words = {"*.qkv.*": "S0/3", "*.up.*": "S0", "*.out.weight": "S1", "*.down.weight": "S1", "*": rest}
    return {glob: before + word for glob, word in words.items()}


@functools.cache
def mesh_of(device, **axes):
    return sw.mesh(device=device, **axes)


def train_alike(model, mesh, plan, batch, steps=2, pieces=1):
    """Trains the model under the plan, and a copy on one device, which draws its masks in `pieces`."""
    model.to(mesh.device_type, torch.float64)
    batch = [t.to(mesh.device_type, torch.float64 if t.is_floating_point() else None) for t in batch]
    reference = copy.deepcopy(model)
    sw.parallelize(model, mesh, plan)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (reference, model)]
    for step in range(steps):
        torch.manual_seed(step)
        want = sum(reference(*part) for part in zip(*(t.chunk(pieces) for t in batch), strict=True)) / pieces
        want.backward()
        torch.manual_seed(step)
        with sw.traffic() as log:
            assert_same(sw.step(model, *batch), want, f"loss {step}")
            norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.5) for m in (model, reference)]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same(*norms, f"gradient norm {step}")
    state = model.state_dict()
    assert list(state) == list(reference.state_dict())
    for name, value in reference.state_dict().items():
        assert_same(state[name], value, name)
    return log
