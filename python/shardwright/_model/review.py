"""Comparing the ranks at each call of a model: its arguments, and what has happened to its parameters."""

import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.torch_private import outside_transforms, own_buffers, own_modules, own_parameters, versions
from .._core.errors import InputError
from .._core.ops import ops
from .._core.tensors import is_sharded
from .._core.walker import tensors_in
from .attributes import Attributes
from .buffers import Buffers
from .host_draws import HostDraws
from .inputs import has_whole_batches
from .late import plain_parameters

#: An attribute of a module that is called. A pipeline calls it on two meshes.
REVIEWS = "_shardwright_reviews"
#: Parameters that are filled from plain tensors before every call, as from master weights, are compared
#: only at the first few, since that waits for the device.
FED_CALLS = 2
#: The first call in each mode is thorough, as is one after attributes have changed, and then one in so many.
THOROUGH_EVERY = 1024
ZEROING = "the zeroing of gradients"

Named = Sequence[tuple[str, Tensor]]

#: By id, since a module that is not in a model may have no hash.
_surveyed: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class Findings(NamedTuple):
    """What the ranks have learnt at a call."""

    #: What forward reads besides its arguments is to be compared whole, and before the call returns.
    thorough: bool
    #: The ranks pass pieces of unlike arguments.
    pieces_differ: bool
    draws: HostDraws
    #: To be called once the module has returned.
    finish: Callable[[], None]
    #: The plain parameters, which are equal on all ranks.
    late: dict[str, Tensor]


class Review:
    """What one module looked like at its last call. It holds no reference to that module."""

    #: Counts the submodules and parameters that any surveyed module has been given. Others do not count,
    #: since a slice of a ModuleList, as many a `forward` takes, is a new module.
    registrations = 0

    def __init__(self) -> None:
        self.tables: list[dict[str, object]] = []
        self.structure = (-1, 0)
        #: Parameters that came after sw.parallelize, and are still plain. They count as replicated.
        self.late: dict[str, Tensor] = {}
        self.unseen: list[str] = []
        self.late_versions: list[int] = []
        self.edits, self.fed, self.fed_calls = 0, 0, 0
        #: How often backward had added to an earlier gradient on this mesh.
        self.accumulations: int | None = None
        self.buffers, self.attributes = Buffers(), Attributes()
        self.due = self.first = True
        #: By training mode and grad mode.
        self.calls: Counter[tuple[bool, bool]] = Counter()
        self.draws = HostDraws()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Review, ()

    def compare(
        self, model: nn.Module, mesh: str, given: Named, data: Sequence[tuple[str, object]], pieces: str
    ) -> Findings:
        """In a steady loop this is one small exchange between the hosts."""
        adopted = any(map(is_sharded, self.late.values()))
        if adopted or self.structure != (Review.registrations, sum(map(len, self.tables))):
            self._survey(model)
        edits, fed, accumulations = ops.edits_on(mesh)
        added = 0 if self.accumulations is None else accumulations - self.accumulations
        self.accumulations = accumulations
        self.fed_calls = self.fed_calls + 1 if fed != self.fed else 0
        late_versions = versions(list(self.late.values())) if self.late else []
        changes = edits - self.edits + sum(late_versions) - sum(self.late_versions)
        changes += self.buffers.count_changes()
        asks = self.due or self.unseen or 0 < self.fed_calls <= FED_CALLS
        facts = [*data, ("the training mode", model.training), ("the grad mode", torch.is_grad_enabled())]
        facts.append((ZEROING, added))
        first, self.first = self.first, False
        mode = model.training, torch.is_grad_enabled()
        has_new_tensors, settings = self.attributes.look(model, first)
        thorough = has_new_tensors or self.calls[mode] % THOROUGH_EVERY == 0
        signals = [-1 if asks else changes, zlib.crc32(pieces.encode())]
        signals += [2 * zlib.crc32(settings.encode()) + thorough, *self.draws.signals()]
        unlike, (due, pieces_differ, disputed, *self.draws.unlike) = ops.compare_call(
            mesh, [tensor for _, tensor in given], str(dict(facts).values()), signals, first
        )
        if unlike:
            _name_difference(mesh, given, facts)
        if due or asks:
            self.due = True
            self._compare_parameters(model, mesh, late_versions)
            if name := self.buffers.first_unlike(mesh):
                _refuse_written(name)
            self.due = False
            late_versions = versions(list(self.late.values()))
        self.edits, self.fed, self.late_versions = edits, fed, late_versions
        self.buffers.accept()
        if thorough or disputed:
            self.calls[mode] = 0
        self.attributes.accept(mesh, bool(disputed))

        def finish() -> None:
            self.calls[mode] += 1
            self.attributes.acquit()

        return Findings(thorough or bool(disputed), bool(pieces_differ), self.draws, finish, self.late)

    def _survey(self, model: nn.Module) -> None:
        self.tables = [
            table(module)
            for module in model.modules()
            for table in (own_modules, own_parameters, own_buffers)
        ]
        _surveyed.update((id(module), module) for module in model.modules())
        self.buffers.survey(model)
        self.attributes.survey(model)
        self.structure = Review.registrations, sum(map(len, self.tables))
        late = plain_parameters(model)
        known = {id(p): version for p, version in zip(self.late.values(), self.late_versions, strict=False)}
        waiting = {id(self.late[name]) for name in self.unseen}
        self.unseen = [name for name, p in late.items() if id(p) not in known or id(p) in waiting]
        self.late, self.late_versions = late, [known.get(id(p), 0) for p in late.values()]

    def _compare_parameters(self, model: nn.Module, mesh: str, late_versions: list[int]) -> None:
        named = [(name, p) for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)]
        forms = [f"{name}: {ops.describe(p)}{' (new)' * (name in self.unseen)}" for name, p in named]
        if (k := ops.first_difference(forms, mesh)) >= 0:
            own = forms[k] if k < len(forms) else "fewer parameters"
            raise InputError(
                f"the ranks' models differ; this one has {own}. Change the model on all ranks alike."
            )
        sharded = [(name, p) for name, p in named if is_sharded(p) and ops.mesh_of(p) == mesh]
        if (k := ops.first_spoiled([p for _, p in sharded], mesh)) >= 0:
            _refuse_written(sharded[k][0])
        old = [
            (name, now - before)
            for name, now, before in zip(self.late, late_versions, self.late_versions, strict=True)
            if name not in self.unseen
        ]
        if ops.first_difference(list(map(str, old)), mesh) >= 0:
            values = [ops.fingerprint(self.late[name]) for name, _ in old]
            if (k := ops.first_difference(values, mesh)) >= 0:
                _refuse_written(old[k][0])
        for name in self.unseen:
            ops.take_first_ranks(self.late[name], mesh)
        self.unseen = []


def compare_call(
    module: nn.Module,
    mesh: str,
    given: Named,
    arguments: Sequence[tuple[str, object]],
    declared: Sequence[str],
    pieces: Sequence[str] = (),
) -> Findings:
    """`given` are the tensors among the named arguments that `inputs=` does not join, and `pieces` the
    paths of those that it does. `declared` are the names that `forward` has for its own."""
    reviews: dict[str, Review] = vars(module).setdefault(REVIEWS, {})
    if mesh not in reviews:
        reviews[mesh] = Review()
    # Beside tensors, text and what falls to **kwargs are taken for notes, such as the names of samples.
    alone = not any(isinstance(value, Tensor) for _, value in arguments)
    data, given = [], list(given)
    for name, value in arguments:
        if value is None or isinstance(value, Tensor):
            continue
        if isinstance(value, int | float) or alone or name in declared:
            data += [] if (found := _data_in(value, alone)) is None else [(name, found)]
        if not isinstance(value, nn.Module | type) and not tensors_in(value):
            given += [(name, t) for t in getattr(value, "__dict__", {}).values() if isinstance(t, Tensor)]

    # Keywords may come in another order on each rank.
    def place(entry: tuple[str, object]) -> tuple[int, str]:
        return declared.index(entry[0]) if entry[0] in declared else len(declared), entry[0]

    with outside_transforms():
        return reviews[mesh].compare(
            module, mesh, sorted(given, key=place), sorted(data, key=place), " ".join(sorted(pieces))
        )


def _data_in(value: Any, has_text: bool) -> object:
    """A short form of the values that the model could make a tensor of, or None."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple | dict):
        parts = (_data_in(part, has_text) for part in (value.values() if isinstance(value, dict) else value))
        content = repr(found).encode() if (found := [part for part in parts if part is not None]) else None
    elif isinstance(value, str | bytes):
        content = repr(value).encode() if has_text else None
    elif not isinstance(value, Tensor) and (array := getattr(value, "__array_interface__", None)):
        content = None if "O" in array["typestr"] else value.tobytes()
    else:
        content = None
    return None if content is None else f"a {type(value).__name__} with checksum {zlib.crc32(content)}"


def note_registration(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and id(module) in _surveyed:
        Review.registrations += 1


def _refuse_written(name: str) -> None:
    raise InputError(
        f"{name} differs between ranks, since they have not all written the same to it. Load or change "
        "weights on every rank alike, with one learning rate, or before sw.parallelize, which spreads the "
        "first rank's."
    )


def _name_difference(mesh: str, given: Named, facts: Sequence[tuple[str, object]]) -> None:
    """Returns if the values are equal after all, and only lay on unlike devices."""
    entries = [
        *facts,
        *((name, (ops.describe if is_sharded(t) else ops.fingerprint)(t)) for name, t in given),
    ]
    k = ops.first_difference([str(value) for _, value in entries], mesh)
    if 0 <= k < len(facts) and facts[k][0] == ZEROING:
        raise InputError(
            f"{ZEROING} differs between ranks: the last backward pass added to earlier gradients that only "
            "some of them had zeroed. Call zero_grad on every rank alike, with one set_to_none."
        )
    if 0 <= k < len(facts):
        raise InputError(
            f"{facts[k][0]} differs between ranks, which have taken different paths or were given unlike "
            f"data: here it is {facts[k][1]}. Call the model in the same way on every rank."
        )
    if k >= 0:
        fault = f"{entries[k][0] if k < len(entries) else 'a tensor'} differs between ranks"
        if has_whole_batches():
            raise InputError(
                f"{fault}, but while a trainer's loader runs, a plain tensor counts as the whole batch's. "
                'Seed all ranks alike, or join their own rows with sw.from_local(rows, mesh, "S0").'
            )
        raise InputError(
            f"{fault}, but a plain tensor counts as replicated. If each rank has its own batch, pass inputs= "
            'to sw.parallelize, such as inputs="S0", and call the model itself, or give a submodule '
            'sw.from_local(batch, mesh, "S0"); otherwise give all ranks the same data.'
        )
