"""What one rank has of a state that is being saved: the state itself, or a copy of it on the host."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.dcp import Offsets, blocks
from .._core.job import refusal
from .._core.ops import ops
from .._core.tensors import is_sharded
from .._model.blank import lacks_values, unfilled_text
from . import replicas, ties, tree
from .pickles import needs_trust
from .state import State, is_dense


class Offer(NamedTuple):
    """What one rank has of one key. A value that is no tensor is one block, at None."""

    path: tree.Path
    sharded: bool
    dtype: torch.dtype | None
    shape: Offsets
    by_layer: bool
    blocks: dict[Offsets | None, tuple[Offsets, str]]  #: the sizes, and a hash
    home: replicas.Home | None = None


class Notes(NamedTuple):
    """What one rank knows beyond the values."""

    gpu_generator: str | None
    untied: list[str]
    needs: dict[str, str]  #: for each key that does not open by itself, a class or function that it needs


class Holdings:
    """Making one does not communicate."""

    def __init__(self, state: State) -> None:
        homes = replicas.Homes(state.modules.values())
        self.values = dict(state.values)
        #: Offers that still lack their blocks.
        self.forms = {key: _form(key, state, homes) for key in state.values}
        on_gpu = state.has_default_generator and torch.cuda.is_initialized()
        self.gpu_generator = bytes(torch.cuda.get_rng_state().tolist()).hex() if on_gpu else None
        self.untied = [
            f"{key}.{name}"
            for key, module in state.modules.items()
            for name, tied in ties.standing(module).items()
            if not tied
        ]
        self.copies: dict[str, dict[Offsets, Tensor]] = {}
        self.copied: list[torch.cuda.Event] = []

    def blocks(self, key: str) -> dict[Offsets, Tensor]:
        return self.copies[key] if key in self.copies else blocks(self.values[key])

    def piece(self, key: str) -> Any:
        """All that this rank has of a tensor. A copy that is in several blocks gives a list of them."""
        if key not in self.copies:
            return ops.local(self.values[key]).detach()
        parts = list(self.copies[key].values())
        return parts[0] if len(parts) == 1 else parts

    def copy_to_host(self) -> None:
        """Afterwards the program may change its state. A GPU's copies are only queued, ahead of its work."""
        gpus = set()
        for key, value in self.values.items():
            if is_dense(value):
                gpus |= {value.device} if value.is_cuda else set()
                self.copies[key] = {
                    at: part.to("cpu", non_blocking=True, copy=True) for at, part in blocks(value).items()
                }
            try:
                self.values[key] = None if is_dense(value) else copy.deepcopy(value)
            except Exception as error:
                raise unsaveable(key, error) from None
        self.copied = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def await_copies(self) -> None:
        for event in self.copied:
            event.synchronize()

    def notes(self) -> Notes:
        needs = {}
        for key, form in self.forms.items():
            pickled = [step.name for step in form.path if isinstance(step, tree.Key)]
            pickled += [] if form.dtype else [self.values[key]]
            try:
                if pickled and (need := needs_trust(pickled)):
                    needs[key] = need
            except Exception as error:
                raise refusal(f"{key} could not be loaded again: {error}. Save it as plain data.") from None
        return Notes(self.gpu_generator, self.untied, needs)

    def include(self, other: "Holdings") -> None:
        self.values |= other.values
        self.forms |= other.forms


def unsaveable(key: str, error: Exception) -> Exception:
    return refusal(f"{key} cannot be saved: {error}. Use tensors, numbers, text, lists and dicts.")


def _form(key: str, state: State, homes: replicas.Homes) -> Offer:
    path, value = state.paths[key], state.values[key]
    if not is_dense(value):
        return Offer(path, False, None, (), state.is_by_layer(path), {})
    if lacks_values(value):
        raise refusal(unfilled_text(key))
    shape, by_layer = tuple(value.shape), state.is_by_layer(path)
    return Offer(path, is_sharded(value), value.dtype, shape, by_layer, {}, homes.of(value))
