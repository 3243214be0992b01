"""Telling whether two ways to run a rank's graph give the same, without holding both results at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .rerun import generator_states

#: Shares of a tensor's norm, by the bytes of the narrowest dtype. Fused kernels round less often.
TOLERANCES = {1: 0.2, 2: 0.05, 4: 0.005, 8: 1e-6}
SAMPLES = 1 << 16


class Outcome(NamedTuple):
    #: Evenly spread elements of each result, and of each input that was written.
    samples: list[Tensor]
    generators: list[Tensor]
    tolerance: float


def outcome_of(
    part: Callable[[list[Tensor]], list[Tensor]],
    pieces: list[Tensor],
    written: Sequence[int],
    count: int | None,
) -> Outcome:
    """Of the first `count` results. It leaves the pieces and the generators as they were."""
    inputs = [piece.clone() if k in written else piece for k, piece in enumerate(pieces)]
    with torch.random.fork_rng({piece.device.index for piece in pieces if piece.is_cuda}):
        results = part(list(inputs))
        generators = [state for _, state in generator_states()]
    sizes = [tensor.element_size() for tensor in (*inputs, *results) if tensor.is_floating_point()]
    compared = [*results[:count], *(inputs[k] for k in written)]
    return Outcome([*map(_sample, compared)], generators, TOLERANCES[min(sizes, default=8)])


def _sample(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    return flat[:: len(flat) // SAMPLES | 1].cpu().double().nan_to_num(1e-30, 1e30, -1e30)


def are_alike(want: Outcome, got: Outcome) -> bool:
    """A tensor that is far smaller than the others may be all rounding, as a sum that cancels is."""
    sizes = [float(sample.square().mean().sqrt()) if len(sample) else 0.0 for sample in want.samples]
    floor = want.tolerance * sorted(sizes or [0.0])[len(sizes) // 2]
    return all(map(torch.equal, want.generators, got.generators)) and all(
        a.shape == b.shape
        and (not len(a) or float((a - b).square().mean().sqrt()) <= want.tolerance * max(size, floor))
        for a, b, size in zip(want.samples, got.samples, sizes, strict=True)
    )
