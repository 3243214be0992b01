"""What the ranks of the model's mesh do together while they verify it."""

import functools
import hashlib
import tempfile
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.errors import InputError
from ..._core.job import from_all_ranks
from ..._core.mesh import meshes
from ..._core.ops import ops
from ..._core.placements import Placements, Replicate
from .shelf import Kept, Shelf, bytes_of

T = TypeVar("T")


class Ranks:
    def __init__(self, mesh: str) -> None:
        self.mesh, self.grid, self.rank = mesh, meshes[mesh], dist.get_rank()
        self.axes = [axis for axis, size in enumerate(self.grid.shape) if size > 1]
        self.is_first = not any(dist.get_rank(self.grid.get_group(axis)) for axis in self.axes)

    def merged(self, value: T, merge: Callable[[T, T], T]) -> T:
        """The same on all ranks."""
        for axis in self.axes:
            value = functools.reduce(merge, from_all_ranks(value, self.grid.get_group(axis), "verify"))
        return value

    def survey(self, table: dict[T, Kept]) -> dict[T, Kept]:
        """The entries that all ranks have, with what the ranks know of them together."""
        facts = {key: (kept.digest, tuple(kept.shape), True, True) for key, kept in table.items()}
        for axis in self.axes:
            everyone = from_all_ranks(facts, self.grid.get_group(axis), "verify")
            facts = {}
            for key in filter(lambda key: all(key in other for other in everyone), table):
                digests, shapes, replicas_agree, shapes_agree = zip(*(o[key] for o in everyone), strict=True)
                kept = table[key]
                is_copy = kept.mesh != self.mesh or Placements.parse(kept.placements)[axis] == Replicate()
                facts[key] = (
                    hashlib.sha256(b"".join(digests)).digest(),
                    shapes[0],
                    all(replicas_agree) and not (is_copy and len(set(digests)) > 1),
                    all(shapes_agree) and len(set(shapes)) == 1,
                )
        return {
            key: table[key]._replace(identity=identity, replicas_agree=replicas, shapes_agree=shapes)
            for key, (identity, _, replicas, shapes) in facts.items()
        }

    def agree(self, fact: object) -> bool:
        return ops.first_difference([repr(fact)], self.mesh) < 0

    def from_first(self, tensor: Tensor) -> Tensor:
        """The first rank's values of a plain tensor, in a contiguous copy."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.grid.device_type)
        copy.copy_(tensor.detach())
        for axis in self.axes if copy.numel() else ():
            ops.copy_from_stage(bytes_of(copy), self.mesh, axis, 0)
        return copy.to(tensor.device)

    def spread(self, tensor: Tensor) -> Tensor:
        """The first rank's values, of which each rank has a part."""
        values = self.from_first(tensor).to(self.grid.device_type)
        return ops.shard(values, self.mesh, ",".join(["S0"] * self.grid.ndim))

    def require_room(self, *shelves: Shelf) -> None:
        own = next((f"rank {self.rank}: {shelf.failure}" for shelf in shelves if shelf.failure), "")
        if failure := self.merged(own, max):
            raise InputError(
                f"sw.verify cannot keep the step's activations in {tempfile.gettempdir()} ({failure}). "
                "Pass a smaller batch, or set TMPDIR to a folder with more room."
            )
