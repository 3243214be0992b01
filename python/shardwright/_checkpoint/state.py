"""The user's state as a flat table of keys, and the way back."""

import functools
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat.torch_private import is_state_dict, keeps_state_plainly
from .._core.job import refusal, some
from .._core.ops import ops
from .._core.tensors import is_sharded
from .._optim.twin import parameters_of
from .tree import Key, Path, children, filled, inserted, is_branch, is_empty_dict, key_of, leaves, prefixes


def lacks_memory(tensor: Tensor) -> bool:
    return tensor.is_meta or (is_sharded(tensor) and ops.is_virtual(ops.mesh_of(tensor)))


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _is_object(value: Any) -> bool:
    loads = callable(getattr(value, "load_state_dict", None)) and not isinstance(value, type)
    return loads or isinstance(value, torch.Generator)


def _objects(value: Any, path: Path, pickled: Container[str]) -> Iterator[tuple[Path, Any]]:
    """What has a state of its own, at any depth, unless the checkpoint holds it as one pickle."""
    if len(path) > 1 and key_of(path) in pickled:
        return
    if _is_object(value):
        yield path, value
    elif (is_branch(value, len(path)) or isinstance(value, list | tuple)) and key_of(path) not in pickled:
        for _, step, child in children(value):
            if not isinstance(child, int | float | str):
                yield from _objects(child, (*path, step), pickled)


class Owner(NamedTuple):
    """An object, or else an entry of the state, and its content as nested dicts and lists."""

    path: Path
    value: Any
    tree: Any

    @property
    def holds_weights(self) -> bool:
        return (
            isinstance(self.value, nn.Module)
            or is_state_dict(self.value)
            or (
                isinstance(self.value, Mapping)
                and any(isinstance(v, Tensor) and is_sharded(v) for v in self.value.values())
            )
        )

    @property
    def is_by_name(self) -> bool:
        return isinstance(self.value, Optimizer) and isinstance(self.tree["param_groups"], Mapping)


class StoredObjects(NamedTuple):
    """The keys under which a checkpoint holds objects in another form than sw.save would choose."""

    numbered: Container[str] = ()  #: optimizers, as their own state_dict
    pickled: Container[str] = ()  #: objects within an entry, as dcp.save stores them


class State:
    """For a load, `stored` describes the checkpoint."""

    def __init__(self, state: Mapping[str, Any], stored: StoredObjects | None = None) -> None:
        if not isinstance(state, Mapping):
            raise refusal(f'the state is a {type(state).__name__}. Pass a dict, such as {{"model": model}}.')
        self.state, self.forms = state, stored or StoredObjects()
        objects = {
            path: found
            for entry, value in state.items()
            for path, found in _objects(value, (str(entry),), self.forms.pickled)
        }
        self.modules = {
            key_of(path): value for path, value in objects.items() if isinstance(value, nn.Module)
        }
        self.names: dict[Tensor, str] = {
            parameter: f"{key}.{name}"
            for key, module in self.modules.items()
            for name, parameter in module.named_parameters()
        }
        self.objects = {path: Owner(path, value, self._tree(path, value)) for path, value in objects.items()}
        self.holders = {holder for path in objects for holder in prefixes(path[:-1])}
        self.entries = {
            str(entry): Owner((str(entry),), value, self._opened(value, (str(entry),)))
            for entry, value in state.items()
        }
        self.values: dict[str, Any] = {}
        self.paths: dict[str, Path] = {}
        self.added: list[str] = []
        self.empty: set[str] = set()
        for owner in self.entries.values():
            for path, value in leaves(owner.tree, owner.path):
                if is_empty_dict(value) and (stored is not None or self.is_by_layer(path)):
                    self.empty.add(key_of(path))
                else:
                    self._add(path, value)

    def owner_of(self, path: Path) -> Owner:
        inner = (self.objects[prefix] for prefix in prefixes(path) if prefix in self.objects)
        return next(inner, self.entries[str(path[0])])

    def is_by_layer(self, path: Path) -> bool:
        """Whether this is part of a model or an optimizer, of which each stage has its own keys."""
        owner = self.owner_of(path)
        return isinstance(owner.value, nn.Module | Optimizer) or is_state_dict(owner.value)

    @property
    def has_default_generator(self) -> bool:
        return any(owner.value is torch.default_generator for owner in self.objects.values())

    def ties(self) -> list[list[str]]:
        """The keys under which one parameter appears several times."""
        keys: dict[Tensor, list[str]] = {}
        for key, module in self.modules.items():
            for name, parameter in module.named_parameters(remove_duplicate=False):
                keys.setdefault(parameter, []).append(f"{key}.{name}")
        return [names for names in keys.values() if len(names) > 1]

    def _add(self, path: Path, value: Any) -> None:
        key = key_of(path)
        if key in self.values:
            raise refusal(f"two entries of the state both have the key {key}. Rename one.")
        if isinstance(value, Tensor):
            if lacks_memory(value):
                raise refusal(f"{key} has no data. Parallelize the model on a mesh from sw.mesh first.")
            if type(value.detach()) is not Tensor:
                raise refusal(f"{key} is a {type(value).__name__}. Convert a DTensor with sw.from_dtensor.")
        self.values[key], self.paths[key] = value, path

    def _opened(self, value: Any, path: Path) -> Any:
        """Each object gives way to its content, in copies of the containers around it."""
        if path in self.objects:
            return self.objects[path].tree
        if path not in self.holders:
            return value
        parts = {name: self._opened(child, (*path, step)) for name, step, child in children(value)}
        return parts if isinstance(value, Mapping) else list(parts.values())

    def _tree(self, path: Path, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.get_state()
        tree = value.state_dict()
        if not isinstance(value, Optimizer) or key_of(path) in self.forms.numbered:
            return tree
        if not (names := self._parameter_names(value)):
            return tree
        # Keyed by name and not by number, which would differ between pipeline stages.
        return {
            "state": {names[k]: dict(entries) for k, entries in tree["state"].items()},
            "param_groups": {
                names[k]: {
                    option: v for option, v in group.items() if option not in ("params", "param_names")
                }
                for group in tree["param_groups"]
                for k in group["params"]
            },
        }

    def _parameter_names(self, optimizer: Optimizer) -> list[str]:
        parameters = parameters_of(optimizer)
        return [self.names[p] for p in parameters] if all(p in self.names for p in parameters) else []

    def reconcile(
        self,
        stored: Mapping[str, Path],
        elsewhere: Container[str],
        make: Callable[[str, dict[torch.Size, Tensor]], Any],
    ) -> list[str]:
        """Plans for the stored keys that a fresh object lacks, such as an optimizer's moments, unless another
        rank has them. `make` gives a new value, laid out like the tensor given for its shape, if any.

        Returns the stored keys under this state's entries that it has no place for.
        """
        sharded = {
            v.shape: v for v in reversed(self.values.values()) if isinstance(v, Tensor) and is_sharded(v)
        }
        branches = {branch for path in stored.values() for branch in prefixes(path[:-1])}
        for key, path in list(self.paths.items()):
            value = self.values[key]
            grows = path in branches and (value is None or (isinstance(value, list | tuple) and not value))
            if key not in stored and (grows or isinstance(self.owner_of(path).value, Optimizer)):
                del self.values[key], self.paths[key]
        parameters: dict[Path, Tensor] = {}
        for owner in self.objects.values():
            if isinstance(owner.value, Optimizer):
                _keep_stored(owner, stored)
                for k, parameter in enumerate(parameters_of(owner.value)):
                    name = self.names[parameter] if owner.is_by_name else str(k)
                    parameters[(*owner.path, "state", name)] = parameter

        unplaced = []
        closed = {o.path for o in [*self.entries.values(), *self.objects.values()] if o.holds_weights}
        for key, path in stored.items():
            if key in self.values or path[0] not in self.entries:
                continue
            owner = self.owner_of(path)
            inner = path[len(owner.path) :]
            if owner.is_by_name:
                fits = len(inner) > 2 and inner[1] in owner.tree["param_groups"]
            else:
                under_leaf = any(key_of(prefix) in self.values for prefix in prefixes(path[:-1]))
                fits = key in self.empty or not (owner.path in closed or key in elsewhere or under_leaf)
            if not fits:
                unplaced.append(key)
                continue
            # dcp.save does not record that an optimizer numbers its parameters.
            numbered = inner[:1] == ("state",) and str(inner[1:] and inner[1]).isdecimal()
            if numbered and "param_groups" in (owner.tree or ()):
                path = (*owner.path, "state", Key.of(int(inner[1])), *inner[2:])
            like = parameters.get(path[: len(owner.path) + 2])
            self._add(path, make(key, sharded if like is None else {like.shape: like}))
            self.added.append(key)
        return unplaced

    def check(self, loaded: Mapping[str, Any]) -> None:
        """Finds what an optimizer would refuse only once the rest had been loaded."""
        for owner in self.objects.values():
            if isinstance(owner.value, Optimizer) and not owner.is_by_name:
                sizes = [len(group["params"]) for group in owner.value.param_groups]
                keys = (f"{key_of(owner.path)}.param_groups.{k}.params" for k in range(len(sizes) + 1))
                if sizes != (found := [len(loaded[key]) for key in keys if key in loaded]):
                    raise refusal(
                        f"{key_of(owner.path)} has groups of {sizes} parameters, but the checkpoint's have "
                        f"{found}. Build the optimizer that was saved, or leave it out."
                    )

    def commit(self, loaded: Mapping[str, Any]) -> None:
        """Hands the values to their owners. Nothing before this changes the user's dicts or objects."""
        trees = {entry: filled(owner.tree, loaded, owner.path) for entry, owner in self.entries.items()}
        for key in self.added:
            inserted(trees, self.paths[key], loaded[key])
        skipped = self.values.keys() - loaded.keys()
        for entry, value in list(self.state.items()):
            value = self._closed(value, trees[str(entry)], (str(entry),), skipped)
            if isinstance(self.state, MutableMapping):
                self.state[entry] = value

    def _closed(self, value: Any, tree: Any, path: Path, skipped: Container[str]) -> Any:
        """The way back from _opened."""
        if path in self.objects:
            self._hand_over(self.objects[path], tree, skipped)
            return value
        if path not in self.holders:
            return tree
        for name, step, child in children(value):
            tree[name] = self._closed(child, tree[name], (*path, step), skipped)
        if isinstance(value, list):
            value[:] = tree
        elif isinstance(value, MutableMapping):
            value.update(tree)
        else:
            return getattr(value, "_make", tuple)(tree) if isinstance(value, tuple) else tree
        return value

    def _hand_over(self, owner: Owner, tree: Any, skipped: Container[str]) -> None:
        value = owner.value
        if isinstance(value, torch.Generator):
            value.set_state(tree)
        elif isinstance(value, nn.Module):
            for name in [name for name in tree if f"{key_of(owner.path)}.{name}" in skipped]:
                del tree[name]
            _load_module(value, tree, value.load_state_dict)
        elif owner.is_by_name:
            names, groups = self._parameter_names(value), value.state_dict()["param_groups"]
            for group in filter(lambda group: group["params"], groups):
                group.update(tree["param_groups"][names[group["params"][0]]])
            moments = {k: tree["state"][name] for k, name in enumerate(names) if name in tree["state"]}
            value.load_state_dict({"state": moments, "param_groups": groups})
        else:
            value.load_state_dict(tree)


def _is_loaded_in_place(module: nn.Module, tree: dict[str, Any]) -> bool:
    return keeps_state_plainly(module) and all(is_dense(v) for key, v in tree.items() if "." not in key)


def _load_module(module: nn.Module, tree: dict[str, Any], load: Callable[..., object]) -> None:
    """Dense tensors are filled already, so only modules with ways of their own need load_state_dict.

    It goes through all keys for each child, which takes the square of their number.
    """
    if not _is_loaded_in_place(module, tree):
        load(tree, strict=False)
        return
    parts: dict[str, dict[str, Any]] = {}
    for key, value in tree.items():
        name, dot, rest = key.partition(".")
        if dot:
            parts.setdefault(name, {})[rest] = value
    for name, part in parts.items():
        child = getattr(module, name)  # TorchScript modules refuse get_submodule.
        own = {} if _is_loaded_in_place(child, part) else child.state_dict()
        own.clear()  # What stays is the record of the modules' versions.
        own.update(part)
        _load_module(child, own, functools.partial(nn.Module.load_state_dict, child))


def _keep_stored(optimizer: Owner, stored: Mapping[str, Path]) -> None:
    depth, tree = len(optimizer.path), optimizer.tree
    found = {
        (p[depth], str(p[depth + 1]))
        for p in stored.values()
        if p[:depth] == optimizer.path and p[depth + 1 :]
    }
    for name in [name for name in tree["state"] if ("state", str(name)) not in found]:
        del tree["state"][name]
    steps = [str(step) for _, step, _ in children(tree["param_groups"])]
    if lacking := [step for step in steps if ("param_groups", step) not in found]:
        raise refusal(
            f"the checkpoint has no {key_of(optimizer.path)}.param_groups for {some(lacking)}. Pass the "
            "optimizer as it was saved (with the same parameters, and beside its model if it was), "
            "or leave it out."
        )
