"""The variable that a statement works on, with the choices that most kinds of statement need."""

import dataclasses
import random

import torch

KINDS = {torch.int64: "i", torch.bool: "b", torch.complex128: "c"}


@dataclasses.dataclass
class Operand:
    """It formats as its name."""

    name: str
    shape: list[int]
    numel: int
    kind: str
    # Two dims, which may be the same, and a set of dims.
    dim: int
    other_dim: int
    dims: tuple[int, ...]
    # For an option such as keepdim.
    flag: bool
    rng: random.Random

    @classmethod
    def of(cls, name, tensor, rng):
        rank = tensor.dim()
        pair = (rng.randrange(rank), rng.randrange(rank)) if rank else (0, 0)
        dims = tuple(sorted(rng.sample(range(rank), rng.randint(1, rank)))) if rank else ()
        kind = KINDS.get(tensor.dtype, "f")
        return cls(
            name, list(tensor.shape), tensor.numel(), kind, *pair, dims, rng.choice([True, False]), rng
        )

    def __str__(self):
        return self.name

    @property
    def length(self):
        """The size of `dim`."""
        return self.shape[self.dim] if self.shape else 1

    def with_length(self, length):
        return [*self.shape[: self.dim], length, *self.shape[self.dim + 1 :]]

    def divisor(self, number):
        return self.rng.choice([k for k in range(1, number + 1) if number % k == 0] or [1])
