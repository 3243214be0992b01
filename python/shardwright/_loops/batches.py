"""Making one batch of the samples that the ranks have read."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .feeding import Feeding


class Part(NamedTuple):
    """What a worker hands over: this rank's samples, or else what the collate function made of them."""

    content: Any
    is_collated: bool


class Reader:
    """A collate function for a rank's rows. One that pads, packs or mixes samples must see them all."""

    def __init__(self, collate: Callable[[Any], Any], feeding: Feeding) -> None:
        self.collate, self.is_whole = collate, feeding.size == 1
        self.by_rows = bool(feeding.pad) or _only_stacks(collate)

    def __call__(self, samples: list[Any]) -> Part:
        if self.is_whole:
            return Part(self.collate(samples), True)
        # A collate function may take entries out of the samples, which are still needed if this fails.
        if self.by_rows and _has_only_rows(batch := self.collate([*map(_shallow, samples)]), len(samples)):
            return Part(batch, True)
        return Part(samples, False)


def _shallow(sample: Any) -> Any:
    return copy.copy(sample) if isinstance(sample, dict) else sample


def _only_stacks(collate: Any) -> bool:
    utilities, collators = (
        sys.modules.get(f"transformers.{n}") for n in ("trainer_utils", "data.data_collator")
    )
    if utilities and type(collate) is utilities.RemoveColumnsCollator:
        collate = collate.data_collator
    if collators and (
        collate is collators.default_data_collator or type(collate) is collators.DefaultDataCollator
    ):
        return True
    return collate is default_collate


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(v, str | bytes) for v in value)


def _mapped(change: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """Passes tensors, lists of texts and what is no container through `change`, with the nearest key."""
    if isinstance(value, Mapping):
        parts = {key: _mapped(change, part, str(key)) for key, part in value.items()}
        if all(parts[key] is part for key, part in value.items()):
            return value
        result: Any = copy.copy(value) if hasattr(value, "update") else {}
        result.update(parts)
        return result
    if isinstance(value, list | tuple) and not _is_texts(value):
        return getattr(value, "_make", type(value))([_mapped(change, part, name) for part in value])
    return change(name, value)


def _leaves(batch: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(lambda _, leaf: found.append(leaf) or leaf, batch)  # type: ignore[func-returns-value]
    return found


def _has_only_rows(batch: Any, count: int) -> bool:
    def has_rows(leaf: Any) -> bool:
        is_tensor = isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.dim() > 0
        return leaf is None or ((is_tensor or _is_texts(leaf)) and len(leaf) == count)

    return all(map(has_rows, _leaves(batch)))


def cut_batch(batch: Any, samples: int, feeding: Feeding) -> Any:
    """For a batch that every rank has."""
    return _mapped(lambda name, v: feeding.cut(v, name, samples) if isinstance(v, Tensor) else v, batch)


def whole_batch(part: Part, count: int, collate: Callable[[Any], Any], feeding: Feeding) -> Any:
    """`count` is the number of samples on all ranks together."""
    rows = feeding.own_rows(count)
    own = rows.stop - rows.start
    if feeding.size == 1:
        return cut_batch(part.content, count, feeding)
    if not part.is_collated:
        samples = [sample for theirs in feeding.exchange(_compact(part.content[:own])) for sample in theirs]
        return cut_batch(collate(samples), count, feeding)

    def joined(name: str, leaf: Any) -> Any:
        if _is_texts(leaf):
            return type(leaf)(text for theirs in feeding.exchange(leaf[:own]) for text in theirs)
        return leaf if leaf is None else feeding.joined(leaf[:own], name)

    return _mapped(joined, part.content)


def _compact(samples: list[Any]) -> list[Any]:
    """A row of a dataset's tensor would be pickled with all of that tensor."""

    def own_memory(_: str, leaf: Any) -> Any:
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
        return leaf.clone() if is_dense and leaf.untyped_storage().nbytes() > leaf.nbytes else leaf

    return list(_mapped(own_memory, samples))
