"""Times the forward and backward pass of each layer type on a device."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._core.walker import map_tensors, tensors_in
from shardwright._model.blocks import forward_replaced

from .job import now
from .messages import Document, say
from .runner import Runner

Part = int | str  # a layer type, "embedding" or "head"


def _cut(tree: Any) -> Any:
    # The copy lets the next layer write in place, which a leaf forbids.
    return map_tensors(lambda t: t.detach().requires_grad_().clone() if t.requires_grad else t, tree)


class _Pass:
    """Cuts the graph at each block and runs each piece's backward at once, so one layer is alive at a time.
    Only the first layer of a type runs; the others repeat its result."""

    def __init__(self, device: torch.device, layers: Sequence[int]) -> None:
        self._device, self._layers = device, layers
        self._entered = 0
        self._part: Part = "embedding"
        self._began = 0.0
        self._results: dict[Part, Any] = {}
        self.seconds: dict[Part, tuple[float, float]] = {}

    def start(self) -> None:
        self._began = now(self._device)

    def enter(self, inputs: Any) -> Any:
        self._entered += 1
        return self._turn_to(self._layers[self._entered - 1], inputs)

    def leave(self, output: Any) -> Any:
        if self._part not in self._results:
            self._results[self._part] = map_tensors(_without_history, output)
        return self._turn_to("head", output) if self._entered == len(self._layers) else output

    def repeated(self) -> Any:
        return _cut(self._results.get(self._part))

    def finish(self, results: Any) -> None:
        if self._part in self.seconds:
            return
        forward = now(self._device) - self._began
        roots = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
        gradients = [torch.ones_like(root) for root in roots]
        began = now(self._device)
        with torch.autocast(self._device.type, enabled=False):
            torch.autograd.backward(roots, gradients, retain_graph=True)
        self.seconds[self._part] = forward, now(self._device) - began

    def _turn_to(self, part: Part, handed: Any) -> Any:
        self.finish(handed)
        self._part, handed = part, _cut(handed)
        self.start()
        return handed


def _without_history(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _time_pass(runner: Runner, blocks: Sequence[nn.Module], layers: Sequence[int], inputs: Any) -> _Pass:
    timed = _Pass(runner.device, layers)

    def cut_at(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = timed.enter((args, kwargs))
            return timed.leave(forward(*args, **kwargs) if (old := timed.repeated()) is None else old)

        return call

    with runner.prepared(), ExitStack() as scopes:
        for block in blocks:
            scopes.enter_context(forward_replaced(block, cut_at(block.forward)))
        timed.start()
        output = runner.module(*inputs[0], **inputs[1])
    timed.finish(output["loss"] if isinstance(output, Mapping) and "loss" in output else output)
    return timed


def add_times(model: Document, runner: Runner, blocks: Sequence[nn.Module], samples: int) -> None:
    """Adds the median seconds at a few batch sizes to each layer type, the embedding and the head."""
    given = runner.batch
    batches = (given, given // 2, given // 4) if given >= 8 else (given, 2 * given)
    for step, batch in enumerate(batches, 1):
        say(f"[{step}/{len(batches)}] timing a batch of {batch} on {runner.device.type}")
        readings = defaultdict(list)
        try:
            for _ in range(samples + 1):
                for part, seconds in _time_pass(
                    runner, blocks, model["layers"], runner.inputs(batch)
                ).seconds.items():
                    readings[part].append(seconds)
        except (RuntimeError, ValueError, AssertionError) as error:
            if batch == given:
                raise
            say(f"      left out, since the model fails at this size: {str(error).partition(chr(10))[0]}")
            continue
        for part, (_, *warm) in readings.items():
            layer = model["types"][part] if isinstance(part, int) else model[part]
            for key, values in zip(
                ("forward_seconds", "backward_seconds"), zip(*warm, strict=True), strict=True
            ):
                layer.setdefault(key, []).append({"samples": batch, "seconds": statistics.median(values)})
