"""Watches one forward pass, and gives each operator and saved tensor to the layer that it belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright._core.walker import tensors_in
from shardwright._model.blocks import listening

from .messages import Document, Refusal
from .runner import Runner
from .tally import Tally, storage_of

MOST_LAYERS = 1024
FREE = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty")


@dataclass
class Segment:
    """A call of a block with all that runs before the next one; or the embedding, or the head."""

    name: str
    tally: Tally
    weights: set[nn.Parameter] = field(default_factory=set)


class _Tracer(TorchDispatchMode):
    def __init__(self, runner: Runner, blocks: Sequence[nn.Module]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._batch = runner.batch
        self._held = {block: set(block.parameters()) for block in blocks}
        self._owners = {storage_of(runner.state[name]): p for name, p in runner.module.named_parameters()}
        self._weights = set(self._owners)  # with what is computed from weights alone, such as casts
        self._split: set[int] = set()
        self._saved: set[int] = set()
        self._made: set[int] = set()  # in this segment, or as its input
        self._in_block = False
        self.segments: list[Segment] = []

    def _is_weight(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._weights

    def _open(self, name: str, handed: Any) -> None:
        self._split.clear()
        stream = [t for t in tensors_in(handed) if t.requires_grad] or tensors_in(handed)
        self._made = set(map(storage_of, stream[:1]))
        size = stream[0].numel() * stream[0].itemsize if stream else 0
        self.segments.append(Segment(name, Tally(self._batch, self._is_weight, self._split, size)))

    def start(self) -> None:
        self._open("embedding", ())

    def enter(self, block: nn.Module, inputs: Any) -> Any:
        self.segments[-1].tally.close(sums_output=True)
        if len(self.segments) > 1:  # what looked like the head lay between two blocks
            between = self.segments.pop()
            self.segments[-1].tally.absorb(between.tally)
            self.segments[-1].weights |= between.weights
        if len(self.segments) > MOST_LAYERS:
            raise Refusal(f"the model has over {MOST_LAYERS} layers. Group them into larger blocks.")
        self._open(type(block).__name__, inputs)
        self.segments[-1].weights.update(self._held[block])
        self._in_block = True
        return inputs

    def leave(self, output: Any) -> Any:
        self.segments[-1].tally.close(sums_output=True)
        self._in_block = False
        self._open("head", output)
        return output

    def save(self, tensor: Tensor) -> None:
        """Keeps nothing, since backward never runs."""
        storage = storage_of(tensor)
        if self.segments and storage not in self._weights and storage not in self._saved:
            self._saved.add(storage)
            # Masks and position tables serve all layers, and would set the first one apart.
            common = not tensor.requires_grad and storage not in self._made
            self.segments[0 if common else -1].tally.save(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        if not self.segments or not outputs:
            return result
        segment, read = self.segments[-1], set(map(storage_of, inputs))
        fresh = set(map(storage_of, outputs)) - read
        # A new storage may have the address of one that was freed.
        for marks in (self._weights, self._split, self._saved):
            marks -= fresh
        self._made |= fresh
        if not self._in_block:
            segment.weights.update(self._owners[storage] for storage in read & self._owners.keys())
        name = func.overloadpacket.__name__
        if read and read <= self._weights:
            self._weights |= fresh
        elif not (func.is_view or name in FREE or outputs[0].numel() == 0):
            names = (argument.name for argument in func._schema.arguments)
            segment.tally.add(name, dict(zip(names, args, strict=False)) | (kwargs or {}), inputs, outputs)
        return result


def trace(runner: Runner, blocks: Sequence[nn.Module]) -> list[Segment]:
    """The embedding, then each call of a block, then the head."""
    tracer, inputs = _Tracer(runner, blocks), runner.inputs(runner.batch)
    saving = torch.autograd.graph.saved_tensors_hooks(tracer.save, lambda nothing: nothing)
    with listening(runner.module, blocks, tracer), saving, tracer:
        runner.forward(inputs)
    if len(tracer.segments) < 3:
        raise Refusal(
            "forward calls none of the model's layers. Call each as layer(x), not layer.forward(x)."
        )
    tracer.segments[-1].tally.close(sums_output=False)
    return tracer.segments


def _count(weights: set[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)


def describe(segments: Sequence[Segment], module: nn.Module) -> Document:
    """Layers that do the same work on the same shapes are one type. A shared weight counts where it is first
    used, and an unused one with the embedding."""
    first, *middle, last = segments
    types: list[Document] = []
    layers = []
    counted = set(first.weights)
    for segment in middle:
        layer = segment.tally.document(segment.name, _count(segment.weights - counted))
        counted |= segment.weights
        if layer not in types:
            types.append(layer)
        layers.append(types.index(layer))
    unused = set(module.parameters()) - counted - last.weights
    tied = first.weights & last.weights
    embedding = first.tally.document(first.name, _count(first.weights | unused))
    return {
        "layers": layers,
        "types": types,
        "embedding": embedding | {"input_bytes": types[0]["input_bytes"]},
        "head": last.tally.document(last.name, _count((last.weights - counted) | tied)),
        "tied_parameters": _count(tied),
    }
