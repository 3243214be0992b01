"""Joining the ranks' pieces of a model's inputs."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._compat.torch_private import outside_transforms, without_transforms
from .._core.errors import InputError, checking
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike, Replicate, Split
from .._core.tensors import is_sharded
from .._core.walker import map_leaves, map_tensors, tensors_in
from .arguments import parameters_of

ANY_NAME = "*"
ANY_SHAPE = [0] * 16


#: How many running loops give the program whole batches.
_loops = 0


def has_whole_batches() -> bool:
    """If so, a plain argument is whole too, and `inputs=` says how to cut it."""
    return bool(_loops)


@contextlib.contextmanager
def on_whole_batches() -> Iterator[None]:
    global _loops
    _loops += 1
    try:
        yield
    finally:
        _loops -= 1


class Form(NamedTuple):
    """What the ranks tell each other of a piece, if they do not all have one."""

    shape: list[int]
    dtype: str
    device: str
    requires_grad: bool


class InputRules:
    """The `inputs` and `pad` of sw.parallelize, by argument name."""

    def __init__(
        self,
        model: nn.Module,
        mesh: str,
        on_accelerator: bool,
        inputs: PlacementsLike | Mapping[str, PlacementsLike] | None,
        pad: float | Mapping[str, float] | None,
    ) -> None:
        self.on_accelerator = on_accelerator
        #: Whether a trainer has taken the model, so that a sharded argument is one of its whole batches.
        self.fed_by_loop = False
        named = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {ANY_NAME: inputs}
        self.placements = {name: Placements.parse(placements) for name, placements in named.items()}
        self.pad = dict(pad) if isinstance(pad, Mapping) else {} if pad is None else {ANY_NAME: pad}
        if self.pad and not self.placements:
            raise InputError("pad= evens out the pieces that inputs= describes. Pass inputs= too.")
        for placements in self.placements.values():
            placements.check("inputs", ANY_SHAPE, mesh)
        parameters = parameters_of(model)
        known = [p.name for p in parameters]
        self.places = {name: k for k, name in enumerate(known)}
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            for name in sorted({*self.placements, *self.pad} - {ANY_NAME, *known}):
                raise InputError(f"forward has no argument {name!r}. Use one of {', '.join(known)}.")

    def cut(self, name: str, tensor: Tensor, mesh: str) -> Tensor:
        """Splits a whole argument as the rules say, along the axes that do not split it yet."""
        wanted = self.placements_of(name)
        if wanted is None or (is_sharded(tensor) and ops.mesh_of(tensor) != mesh):
            return tensor
        now = Placements.of(tensor) if is_sharded(tensor) else Placements.whole(len(wanted))
        fits = [isinstance(word, Split) and -tensor.dim() <= word.dim < tensor.dim() for word in wanted]
        words = Placements(wanted[a] if fits[a] and old == Replicate() else old for a, old in enumerate(now))
        return tensor if words == now else ops.shard(tensor, mesh, str(words))

    def placements_of(self, name: str) -> Placements | None:
        return self.placements.get(name, self.placements.get(ANY_NAME))

    def pad_of(self, name: str) -> float | None:
        return self.pad.get(name, self.pad.get(ANY_NAME))

    def is_piece(self, name: str, tensor: Tensor) -> bool:
        named = name in self.placements
        return not is_sharded(tensor) and (named or (ANY_NAME in self.placements and tensor.dim() > 0))


class Inputs:
    """The arguments of one call, by name. The rules know some of them by the names in `aliases`."""

    def __init__(
        self,
        rules: InputRules,
        mesh: str,
        named: Sequence[tuple[str, Any]],
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.rules, self.mesh, self.values, self.aliases = rules, mesh, dict(named), aliases or {}
        #: By path, the tensors that are this rank's pieces; and with their arguments' names, all the others.
        self.pieces: dict[str, Tensor] = {}
        self.given: list[tuple[str, Tensor]] = []
        #: For an argument that is None on some ranks: the first of those.
        self.absent: dict[str, int] = {}
        self.whole = has_whole_batches() or (
            rules.fed_by_loop and any(map(is_sharded, tensors_in(self.values)))
        )
        for name, value in named:
            self._sort(name, value)

    def _sort(self, name: str, value: object) -> None:
        rule = self.aliases.get(name, name)
        if isinstance(value, PackedSequence) and self.rules.placements_of(rule) is not None:
            raise InputError(
                f"{name} is a PackedSequence, whose pieces form no tensor. "
                "Pass the padded batch and its lengths, and pack them inside the model."
            )

        def note(path: str, tensor: Tensor) -> Tensor:
            if not self.whole and self.rules.is_piece(rule, tensor):
                self.pieces[path] = tensor
            else:
                self.given.append((name, tensor))
            return tensor

        map_leaves(Tensor, note, value, name)

    def fill_absent(self) -> None:
        """Gives an empty piece to each rank that passes None where others pass a piece. For all ranks."""
        own = {
            path: Form(list(t.shape), str(t.dtype).removeprefix("torch."), t.device.type, t.requires_grad)
            for path, t in self.pieces.items()
        }
        used = [name for name, value in self.values.items() if value is not None]
        told = [json.loads(text) for text in ops.texts_of_all_ranks(json.dumps([own, used]), self.mesh)]
        ranks = [{path: Form(*form) for path, form in forms.items()} for forms, _ in told]
        shared = [path for path in ranks[0] if all(path in forms for forms in ranks)]
        for path in sorted({path for forms in ranks for path in forms} - set(shared)):
            lacking = [k for k, forms in enumerate(ranks) if path not in forms]
            having = [forms for forms in ranks if path in forms]
            if not path.isidentifier() or any(path in told[k][1] for k in lacking):
                raise InputError(
                    f"{path} is a rank's own piece on some ranks, but not on rank {lacking[0]}, where it is "
                    "None or missing. Pass equally many tensors on all ranks; a tensor may have no rows."
                )
            per_row = any(all(_has_entry_per_row(f[path], f[other]) for f in having) for other in shared)
            if per_row or (
                len(having) == 1 and any(_may_broadcast(having[0][path], having[0][o]) for o in shared)
            ):
                raise InputError(
                    f"{path} is None on rank {lacking[0]}, but on others it has an entry for each row of the "
                    "batch. Pass it on every rank, or else pass a tensor without rows in place of None."
                )
            self.absent[path] = lacking[0]
            if path not in own:
                self.values[path] = self._empty(path, having[0][path])

    def _empty(self, name: str, form: Form) -> Tensor:
        shape = list(form.shape)
        placements = self.rules.placements_of(self.aliases.get(name, name)) or ()
        if dims := [word.dim % len(shape) for word in placements if isinstance(word, Split) and shape]:
            shape[min(dims)] = 0
        else:  # It is replicated. Joining will refuse a piece with another number of dims.
            shape.append(0)
        dtype = getattr(torch, form.dtype)
        return torch.empty(shape, dtype=dtype, device=form.device, requires_grad=form.requires_grad)

    def joined(self, first_call: bool, in_front: Sequence[str]) -> dict[str, Any]:
        """The arguments on the mesh's device, and with whole tensors where the rank passed its pieces."""
        joined = dict(self.values)
        # Keywords may come in another order on each rank.
        for name in sorted(
            joined, key=lambda name: (self.rules.places.get(name, len(self.rules.places)), name)
        ):
            if name in self.absent:
                with checking(f"{name} is None on rank {self.absent[name]}, which counts as an empty piece"):
                    joined[name] = self._join(name, first_call, name in in_front)
            elif not (joined[name] is None or isinstance(joined[name], int | float | str)):
                joined[name] = self._join(name, first_call, name in in_front)
        return joined

    def _join(self, name: str, first_call: bool, front: bool) -> Any:
        rules, rule = self.rules, self.aliases.get(name, name)
        pad = rules.pad_of(rule)
        if pad is not None and name != rule and name.endswith("mask"):  # It only borrows a prompt's rule.
            pad = 0

        def join(tensor: Tensor) -> Tensor:
            if not self.whole and rules.is_piece(rule, tensor):
                words = str(rules.placements_of(rule))
                if (piece := without_transforms(tensor)) is None:
                    raise InputError(
                        f"torch.func cannot differentiate or map over a rank's piece of {name}. Join it "
                        f'before the transform, with sw.from_local({name}, mesh, "{words}").'
                    )
                with outside_transforms():
                    return ops.join_input(piece, self.mesh, words, pad, rule, first_call, front)
            tensor = ops.move_input(tensor, self.mesh) if rules.on_accelerator else tensor
            return rules.cut(rule, tensor, self.mesh) if self.whole else tensor

        return map_tensors(join, self.values[name])


def _has_entry_per_row(form: Form, batch: Form) -> bool:
    """As masks and labels have. Leaving some out would shift the others, or let one stand for all rows."""
    leading = min(len(form.shape), len(batch.shape), 2)
    return 0 < leading == min(len(form.shape), 2) and form.shape[:leading] == batch.shape[:leading]


def _may_broadcast(form: Form, batch: Form) -> bool:
    """The only row of a mask or a bias, beside a rank's only sample. One image, or its grid, is neither."""
    if not form.shape[:1] == batch.shape[:1] == [1]:
        return False
    is_vector = len(form.shape) == 2 and "float" in form.dtype
    return is_vector or form.dtype == "bool" or (len(form.shape) > 2 and form.shape[-1] in batch.shape[1:2])
