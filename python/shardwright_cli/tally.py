"""Adds up the operators of one layer, in the terms of the model profile."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .messages import Document

PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}  # where the left operand is


@dataclass
class _Scores:
    """A product of two activations. It is attention if a softmax and a second product follow."""

    count: int
    queries: int
    head_size: int
    keys: int
    normalised: bool = False
    traffic: int = 0
    saved: int = 0

    def holds(self, tensor: Tensor) -> bool:
        return tensor.numel() == self.count * self.queries * self.keys


@dataclass
class Tally:
    """Tensor parallelism is followed as Megatron lays it out: a product with a weight splits a whole
    activation, and sums a split one back into a whole."""

    batch: int
    is_weight: Callable[[Tensor], bool]
    split: set[int]  # storages
    input_bytes: int = 0
    matmuls: Counter[tuple[float, int, int]] = field(default_factory=Counter)
    attentions: list[Document] = field(default_factory=list)
    traffic: Counter[str] = field(default_factory=Counter)
    saved: Counter[str] = field(default_factory=Counter)
    kernels: int = 0
    forward_sums: int = 0
    backward_sums: int = 0
    _awaits_sum: bool = False
    _scores: _Scores | None = None

    def save(self, tensor: Tensor) -> None:
        size = tensor.untyped_storage().nbytes()
        if self._scores and self._scores.holds(tensor):
            self._scores.saved += size
        else:
            self.saved[self._part(tensor)] += size

    def add(
        self, name: str, arguments: dict[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        if name in PRODUCTS:
            self._product(inputs[PRODUCTS[name]], inputs[PRODUCTS[name] + 1], outputs[0])
        elif name == "convolution":
            source, weight, result = inputs[0], inputs[1], outputs[0]
            positions = (source if arguments.get("transposed") else result)[:, 0].numel()
            self._weighted(source, result, positions, math.prod(weight.shape[1:]), len(weight), 1)
        elif name.startswith("_scaled_dot_product") and inputs[0].dim() == 4:
            (count, heads, queries, size), (_, kv_heads, keys, _) = inputs[0].shape, inputs[1].shape
            density = 0.5 if arguments.get("is_causal") else 1
            self._attention(heads, kv_heads, size, queries * count, keys, density, fused=True)
            self.split.update(map(storage_of, outputs))
        else:
            self._other(name, inputs, outputs)

    def close(self, sums_output: bool) -> None:
        self._settle_scores()
        self.forward_sums += sums_output and self._awaits_sum
        self._awaits_sum = False

    def absorb(self, other: "Tally") -> None:
        self.matmuls += other.matmuls
        self.attentions += other.attentions
        self.traffic += other.traffic
        self.saved += other.saved
        self.kernels += other.kernels
        self.forward_sums += other.forward_sums
        self.backward_sums += other.backward_sums

    def _part(self, tensor: Tensor) -> str:
        return "split" if storage_of(tensor) in self.split else "whole"

    def _other(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        activations = [tensor for tensor in inputs if not self.is_weight(tensor)]
        largest = max((tensor.numel() for tensor in activations), default=0)
        if any(t.numel() == largest and self._part(t) == "split" for t in activations):
            self.split.update(map(storage_of, outputs))
        if name == "embedding":
            self.forward_sums = max(self.forward_sums, 1)
        self.kernels += 1
        for tensor in (*activations, *outputs):
            size = min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes())
            if self._scores and self._scores.holds(tensor):
                self._scores.traffic += size
                self._scores.normalised |= "softmax" in name
            else:
                self.traffic[self._part(tensor)] += size

    def _product(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        count, (inner, columns) = math.prod(right.shape[:-2]), right.shape[-2:]
        rows = left.numel() / (count * inner)
        if self.is_weight(right):
            self._weighted(left, result, rows, inner, columns, count)
        elif self.is_weight(left):
            self._weighted(right, result, columns, inner, left.shape[-2], count)
        elif (scores := self._scores) and scores.normalised and scores.holds(left):
            heads = max(1, scores.count // self.batch)
            queries = scores.queries * scores.count // heads
            self._attention(heads, heads, scores.head_size, queries, scores.keys, 1, fused=False)
            self._scores = None
            self.split.add(storage_of(result))
        else:
            self._settle_scores()
            self._scores = _Scores(count, left.shape[-2], inner, columns)
            if "split" in (self._part(left), self._part(right)):
                self.split.add(storage_of(result))

    def _settle_scores(self) -> None:
        if scores := self._scores:
            self.matmuls[scores.count * scores.queries / self.batch, scores.head_size, scores.keys] += 1
            self.traffic["split"] += scores.traffic
            self.saved["split"] += scores.saved
            self._scores = None

    def _weighted(
        self, source: Tensor, result: Tensor, rows: float, inner: int, columns: int, count: int
    ) -> None:
        self._settle_scores()
        self.matmuls[rows / self.batch, inner, columns] += count
        # Logits are far wider than their source, and stay split.
        sums = self._part(source) == "split" and result.numel() <= 4 * source.numel()
        if sums:
            self.forward_sums += 1
        else:
            self.backward_sums += not self._awaits_sum
            self.split.add(storage_of(result))
        self._awaits_sum = not sums

    def _attention(
        self, heads: int, kv_heads: int, size: int, queries: int, keys: int, density: float, fused: bool
    ) -> None:
        shape = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "keys": keys}
        self.attentions.append(shape | {"queries": queries / self.batch, "density": density, "fused": fused})

    def document(self, name: str, parameters: int) -> Document:
        def per_sample(sizes: Counter[str]) -> Document:
            return {part: sizes[part] / self.batch for part in ("whole", "split")}

        return {
            "name": name,
            "parameters": parameters,
            "matmuls": [
                {"rows": rows, "inner": inner, "columns": columns, "count": count}
                for (rows, inner, columns), count in self.matmuls.items()
            ],
            "attentions": self.attentions,
            "traffic": per_sample(self.traffic),
            "kernels": self.kernels,
            "saved": per_sample(self.saved),
            "input_bytes": self.input_bytes / self.batch,
            "forward_sums": self.forward_sums,
            "backward_sums": self.backward_sums,
        }


def storage_of(tensor: Tensor) -> int:
    """Equal for views of one tensor. It is unique only while the storage lives."""
    return int(tensor.untyped_storage()._cdata)
