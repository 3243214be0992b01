"""Beam search that reorders a cache where it lies.

A beam goes on from one of its own sample's beams. index_select cannot know that without reading the index, so
over a split batch it would gather the cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core.ops import ops
from .._core.placements import Placements, Replicate, Split
from .._core.tensors import is_ours
from .._model.entries import Scopes
from .tensor_methods import Method

#: If a model has this method, beam search calls it in place of the cache's `reorder_cache`.
HOOK = "_reorder_cache"


def search(original: Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the search's own index is trusted. One that a program passes to the cache may pick any row."""
    config = kwargs.get("generation_config")
    if config is None or not Scopes.anywhere or HOOK in vars(model):
        return original(model, *args, **kwargs)
    own = getattr(model, HOOK, _reordered)

    def reorder(cache: Any, index: Tensor) -> Any:
        with _WithinSamples(index, config.num_beams):
            return own(cache, index)

    vars(model)[HOOK] = reorder
    try:
        return original(model, *args, **kwargs)
    finally:
        del vars(model)[HOOK]


def _reordered(cache: Any, index: Tensor) -> Any:
    if not hasattr(cache, "reorder_cache"):
        raise ValueError(f"beam search cannot reorder a {type(cache).__name__}. Pass use_cache=False.")
    cache.reorder_cache(index)
    return cache


class _WithinSamples(TorchFunctionMode):
    """Each kind of layer keeps other tensors, but all reorder them by index_select."""

    def __init__(self, index: Tensor, beams: int) -> None:
        super().__init__()
        self.index, self.beams = index, beams
        self.rows: dict[tuple[str, Placements], Tensor | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.index_select, torch.index_select) and len(args) == 3 and args[2] is self.index:
            states, dim, _ = args
            if dim == 0 and is_ours(states) and len(states) == len(self.index):
                mesh, placements = ops.mesh_of(states), Placements.of(states)
                key = mesh, Placements(w if _splits(w, 0) else Replicate() for w in placements)
                if key not in self.rows:
                    self.rows[key] = self.own_rows(*key)
                if (rows := self.rows[key]) is not None:
                    piece = ops.local(states).index_select(0, rows)
                    return ops.from_local(piece, mesh, str(placements), states.shape)
        return func(*args, **kwargs or {})

    def own_rows(self, mesh: str, batch: Placements) -> Tensor | None:
        """The index into this rank's shard, if the batch is split and every rank has whole samples."""
        if batch.is_whole or (is_ours(self.index) and ops.mesh_of(self.index) != mesh):
            return None
        by_sample = ops.shard(self.index, mesh, str(batch)).unflatten(0, (-1, self.beams))
        if any(_splits(w, 1) for w in Placements.of(by_sample)):
            return None
        if Placements.of(by_sample.flatten()) != batch:
            return None
        own = ops.local(by_sample)
        firsts = torch.arange(0, own.numel(), self.beams, device=own.device)
        return (own % self.beams + firsts[:, None]).flatten()


def _splits(word: object, dim: int) -> bool:
    return isinstance(word, Split) and word.dim == dim
