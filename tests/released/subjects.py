"""The models and states in files/. Their values are computed, not drawn, so any torch builds them alike."""

import fractions
from pathlib import Path

import torch
from torch import nn

FILES = Path(__file__).parent / "files"


def wave(*shape, phase=0):
    return torch.arange(torch.Size(shape).numel()).add(phase).mul(0.7).sin().view(shape)


def filled(model):
    with torch.no_grad():
        for phase, parameter in enumerate(model.parameters()):
            parameter.copy_(wave(*parameter.shape, phase=phase) / 2)
    return model


class Loader:
    def __init__(self, position=0):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def fresh_state(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        "generator": torch.Generator(),
        "data": {"loader": Loader()},
        "best": {},
        "share": None,
        "step": 0,
    }


def train(state):
    state["optimizer"].zero_grad()
    state["model"](wave(4, 3)).square().mean().backward()
    state["optimizer"].step()
    state["schedule"].step()
    state["step"] += 1


def trained_state(model, rank):
    """It has a nested object that differs between ranks, keys that are no text, and a pickled value."""
    state = fresh_state(model)
    train(state)
    train(state)
    state["generator"].manual_seed(7)
    state["data"]["loader"].position = 10 + rank
    return state | {"best": {2: 0.5, ("val", 1): 0.25}, "share": fractions.Fraction(1, 3)}


def layer():
    return filled(nn.Linear(3, 5))


class Served(nn.Module):
    """With `up` split by rows and the other weights by columns, its graph has each kind of collective."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 5)
        self.left, self.right, self.mix, self.down = (nn.Linear(5, 5, bias=False) for _ in range(4))
        self.shift = nn.Parameter(torch.empty(5))

    def forward(self, x):
        hidden = self.up(x).tanh()
        left, right = self.left(hidden), self.right(hidden)
        pair = left.tanh() * right.tanh()
        hidden = self.mix(hidden).maximum(hidden.roll(1, 1))
        return pair, (self.down(hidden) + self.shift).tanh(), hidden


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(8, 12, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x).square().mean()


def stack():
    """A model and its batch."""
    return filled(Stack()), torch.arange(32).view(8, 4) % 12
