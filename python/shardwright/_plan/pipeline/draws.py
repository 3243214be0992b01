"""The random numbers of a pipeline's step.

Every stage runs the model's code outside the blocks, and must draw there what the others draw. So each
micro-batch seeds the generators alike on all stages, and each block draws from a stream of its own.
"""

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..block_calls import around_calls


class Draws:
    def __init__(self, device: torch.device) -> None:
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index])
        before = self._states()
        self.seed = self.advance()
        self._restore(before)
        #: Whether this rank has drawn any number.
        self.drew = False

    def advance(self) -> int:
        """All that a step takes from the program's own generators, and only if some stage drew."""
        return int(torch.randint(2**62, (), device="cpu"))

    @contextlib.contextmanager
    def micro_batch(self, index: int) -> Iterator[None]:
        with self._stream(self.seed, str(index)):
            yield

    @contextlib.contextmanager
    def attached(self, blocks: Mapping[str, nn.Module]) -> Iterator[None]:
        """Through backward too, where a checkpoint may call a block again."""
        with contextlib.ExitStack() as hooks:
            for name, block in blocks.items():
                hooks.enter_context(around_calls(block, functools.partial(self._block, name)))
            yield

    def _block(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._stream(self.generators[0].initial_seed(), name)

    @contextlib.contextmanager
    def _stream(self, seed: int, name: str) -> Iterator[None]:
        outer = self._states()
        for generator in self.generators:
            # The CPU's generator reads only the low 32 bits.
            generator.manual_seed(seed >> 32 << 32 | zlib.crc32(f"{seed} {name}".encode()))
        start = [] if self.drew else self._states()
        try:
            yield
        finally:
            self.drew = self.drew or not all(map(torch.equal, start, self._states()))
            self._restore(outer)

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self.generators]

    def _restore(self, states: list[Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)
