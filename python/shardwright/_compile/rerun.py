"""Running a compiled call's function again, eagerly, for gradients that its graph cannot give."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import versions
from .._core.tensors import full, is_sharded
from .portions import Gradients

DEVICES = ("cpu", "cuda")
Function = Callable[[Sequence[Tensor]], list[Tensor]]


class Rerun:
    """Notes all that a call depends on, just before it runs. `written` are the inputs that it will change."""

    def __init__(self, function: Function, inputs: list[Tensor], written: list[int], random: bool) -> None:
        self.function, self.inputs, self.written = function, inputs, written
        self.values = list(inputs)
        for k in written:
            self.values[k] = inputs[k].detach().clone()
        self.versions = versions(self.values)
        self.autocast = autocast_state()
        self.generators = generator_states() if random else []
        #: The inputs and the outputs of the eager run, if there has been one.
        self.ends: tuple[list[Tensor], list[Tensor]] | None = None

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        if self.ends:
            return self.ends
        if versions(self.values) != self.versions:
            raise RuntimeError(
                "[shardwright] an input of a compiled model was changed in place before its backward. "
                "Change it after backward, or pass a clone."
            )
        with drawing_again(self.generators), torch.enable_grad(), autocast(self.autocast):
            values = [x.clone() if k in self.written else x for k, x in enumerate(self.values)]
            inputs = [
                _StandIn.apply(x, [value]) if x.requires_grad else value
                for x, value in zip(self.inputs, values, strict=True)
            ]
            self.ends = inputs, self.function(inputs)
        return self.ends

    def to_inputs(self, gradients: Gradients, cut: Collection[int]) -> Gradients:
        """The inputs' gradients. Those given for the outputs in `cut` are complete already."""
        inputs, _ = self.run()
        try:
            return self.differentiate(gradients, inputs, cut, torch.is_grad_enabled())
        finally:
            self.ends = None

    def to_outputs(self, start: int, gradient: Tensor, wanted: list[int]) -> Gradients:
        """What the output `start` adds to the `wanted` ones' gradients, by ways that pass none of them."""
        _, outputs = self.run()
        gradients = [gradient if k == start else None for k in range(len(outputs))]
        return self.differentiate(gradients, [outputs[k] for k in wanted], wanted, True)

    def differentiate(
        self, gradients: Gradients, targets: list[Tensor], cut: Collection[int], retain: bool
    ) -> Gradients:
        _, outputs = self.run()
        # The graph returns a sharded tensor even where eager code has a plain one.
        seeds = [
            dy if dy is None or is_sharded(y) else full(dy) for y, dy in zip(outputs, gradients, strict=True)
        ]
        with contextlib.ExitStack() as hooks:
            for k in cut:
                node: Any = outputs[k].grad_fn
                hooks.enter_context(
                    node.register_prehook(functools.partial(_put, outputs[k].output_nr, seeds[k]))
                )
            return gradients_of(outputs, targets, seeds, torch.is_grad_enabled(), retain)


def _put(slot: int, gradient: Tensor | None, gradients: Gradients) -> Gradients:
    return (*gradients[:slot], gradient, *gradients[slot + 1 :])


class _StandIn(torch.autograd.Function):
    """Has a value's memory and a tensor's gradient. Views of a view would lead autograd past it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None


def gradients_of(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    cotangents: Gradients,
    twice: bool,
    retain: bool = False,
) -> list[Tensor | None]:
    pairs = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None and y.requires_grad]
    tracked = [x for x in inputs if x.requires_grad]
    if not pairs or not tracked:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, tracked, seeds, retain, twice, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]


def autocast_state() -> list[tuple[bool, torch.dtype | None]]:
    return [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in DEVICES]


@contextlib.contextmanager
def autocast(state: Sequence[tuple[bool, torch.dtype | None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, (enabled, dtype) in zip(DEVICES, state, strict=True):
            if device == "cpu" or torch.cuda.is_initialized():
                stack.enter_context(torch.autocast(device, dtype, enabled))
        yield


def generator_states() -> list[tuple[torch.Generator, Tensor]]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [(generator, generator.get_state()) for generator in generators]


@contextlib.contextmanager
def drawing_again(states: Sequence[tuple[torch.Generator, Tensor]]) -> Iterator[None]:
    """From those states of generator_states. Afterwards the generators are as before."""
    with torch.random.fork_rng([own.device.index for own, _ in states if own.device.type == "cuda"]):
        for generator, state in states:
            generator.set_state(state)
        yield
