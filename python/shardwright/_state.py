"""The user's state as a flat table of keys, and the way back. Keys are those that dcp.save would give."""

from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._job import refusal, some
from ._ops import ops
from ._tensors import is_sharded

MAX_DEPTH = 64

Path = tuple[str | int, ...]


class IntKey(str):
    """A dict's int key, as a step of a path. A bare int there is a position in a list."""


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def _is_branch(value: Any, depth: int) -> bool:
    """Lists of plain values are stored whole, since their length may change."""
    if depth > MAX_DEPTH:
        raise refusal(f"the state is nested over {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
    if isinstance(value, list | tuple):
        opens = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
        return opens or any(isinstance(item, Tensor) or _is_branch(item, depth + 1) for item in value)
    return isinstance(value, Mapping)


def _children(value: Any) -> Iterator[tuple[Any, str | int, Any]]:
    if isinstance(value, Mapping):
        return ((name, (IntKey if type(name) is int else str)(name), child) for name, child in value.items())
    return ((k, k, child) for k, child in enumerate(value))


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if _is_branch(value, len(path)):
        for _, step, child in _children(value):
            yield from leaves(child, (*path, step))
    else:
        yield path, value


def _filled(value: Any, loaded: Mapping[str, Any], path: Path) -> Any:
    """Puts the loaded values in, changing dicts and lists in place."""
    if not _is_branch(value, len(path)):
        return loaded.get(key_of(path), value)
    result: Any = value
    if not isinstance(value, MutableMapping | list):
        result = dict(value) if isinstance(value, Mapping) else list(value)
    for name, step, child in list(_children(value)):
        result[name] = _filled(child, loaded, (*path, step))
    return getattr(value, "_make", tuple)(result) if isinstance(value, tuple) else result


def _inserted(tree: Any, steps: Path, value: Any) -> Any:
    if not steps:
        return value
    if isinstance(steps[0], int):
        items = tree if isinstance(tree, list) else list(tree or ())
        items.extend([None] * (steps[0] + 1 - len(items)))
        items[steps[0]] = _inserted(items[steps[0]], steps[1:], value)
        return tuple(items) if isinstance(tree, tuple) else items
    tree = {} if tree is None else tree
    name: Any = str(steps[0])
    if name not in tree and (isinstance(steps[0], IntKey) or (name.isdecimal() and int(name) in tree)):
        name = int(name)
    tree[name] = _inserted(tree.get(name), steps[1:], value)
    return tree


def _holds_weights(owner: Any) -> bool:
    return (
        isinstance(owner, nn.Module)
        or hasattr(owner, "_metadata")
        or (
            isinstance(owner, Mapping)
            and any(isinstance(v, Tensor) and is_sharded(v) for v in owner.values())
        )
    )


class State:
    """`trees` holds each entry of the user's state as nested dicts and lists, objects included."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise refusal(f'the state is a {type(state).__name__}. Pass a dict, such as {{"model": model}}.')
        self.state = state
        self.names = {
            parameter: f"{entry}.{name}"
            for entry, module in state.items()
            if isinstance(module, nn.Module)
            for name, parameter in module.named_parameters()
        }
        self.trees = {entry: self._tree(value) for entry, value in state.items()}
        self.values: dict[str, Any] = {}
        self.paths: dict[str, Path] = {}
        self.added: list[str] = []
        for path, value in leaves(self.trees):
            self._add(path, value)

    def _add(self, path: Path, value: Any) -> None:
        key = key_of(path)
        if key in self.values:
            raise refusal(f"two entries of the state both have the key {key}. Rename one.")
        if isinstance(value, Tensor):
            if value.is_meta or (is_sharded(value) and ops.is_virtual(ops.mesh_of(value))):
                raise refusal(f"{key} has no data. Parallelize the model on a mesh from sw.mesh first.")
            if type(value.detach()) is not Tensor:
                raise refusal(f"{key} is a {type(value).__name__}. Convert a DTensor with sw.from_dtensor.")
        self.values[key], self.paths[key] = value, path

    def _tree(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.get_state()
        if isinstance(value, Optimizer) and (names := self._parameter_names(value)):
            # Keyed by name and not by number, which would differ between pipeline stages.
            numbered = value.state_dict()
            return {
                "state": {names[k]: dict(entries) for k, entries in numbered["state"].items()},
                "param_groups": {
                    names[k]: {
                        option: v for option, v in group.items() if option not in ("params", "param_names")
                    }
                    for group in numbered["param_groups"]
                    for k in group["params"]
                },
            }
        return value.state_dict() if hasattr(value, "load_state_dict") else value

    def _parameter_names(self, optimizer: Optimizer) -> list[str]:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        return [self.names[p] for p in parameters] if all(p in self.names for p in parameters) else []

    def reconcile(
        self, stored: Mapping[str, Path], elsewhere: Container[str], make: Callable[[str, list[Tensor]], Any]
    ) -> list[str]:
        """Plans for the stored keys that a fresh object lacks, such as an optimizer's moments, unless another
        rank has them. `make` gives a new value, laid out like one of some tensors if it can.

        Returns the stored keys under this state's entries that it has no place for.
        """
        entries = {str(entry): entry for entry in self.trees}
        parameters: dict[str | int, Tensor] = {name: p for p, name in self.names.items()}
        sharded = [v for v in self.values.values() if isinstance(v, Tensor) and is_sharded(v)]
        branches = {path[:depth] for path in stored.values() for depth in range(1, len(path))}
        for key, path in list(self.paths.items()):
            value = self.values[key]
            grows = path in branches and (value is None or (isinstance(value, list | tuple) and not value))
            if key not in stored and (grows or isinstance(self.state[entries[str(path[0])]], Optimizer)):
                del self.values[key], self.paths[key]
        for entry, value in self.state.items():
            if isinstance(value, Optimizer):
                self._keep_stored(entry, stored)

        unplaced = []
        closed = {name for name, entry in entries.items() if _holds_weights(self.state[entry])}
        for key, path in stored.items():
            if key in self.values or path[0] not in entries:
                continue
            tree, owner = self.trees[entries[str(path[0])]], self.state[entries[str(path[0])]]
            by_name = isinstance(owner, Optimizer) and isinstance(tree["param_groups"], Mapping)
            if by_name:
                fits = len(path) > 3 and path[2] in tree["param_groups"]
            else:
                under_leaf = any(key_of(path[:depth]) in self.values for depth in range(1, len(path)))
                fits = not (path[0] in closed or key in elsewhere or under_leaf)
            if not fits:
                unplaced.append(key)
                continue
            # dcp.save does not record that an optimizer numbers its parameters.
            if (
                path[1:2] == ("state",)
                and str(path[2:] and path[2]).isdecimal()
                and "param_groups" in (tree or ())
            ):
                path = (*path[:2], IntKey(path[2]), *path[3:])
            self._add(path, make(key, [parameters[path[2]]] if by_name else sharded))
            self.added.append(key)
        return unplaced

    def _keep_stored(self, entry: str, stored: Mapping[str, Path]) -> None:
        tree = self.trees[entry]
        kept = {path[2] for path in stored.values() if path[:2] == (str(entry), "state")}
        tree["state"] = {name: entries for name, entries in tree["state"].items() if str(name) in kept}
        groups = {str(path[2]) for path in stored.values() if path[:2] == (str(entry), "param_groups")}
        if lacking := [step for _, step, _ in _children(tree["param_groups"]) if str(step) not in groups]:
            raise refusal(
                f"the checkpoint has no {entry}.param_groups for {some(list(map(str, lacking)))}. Pass the "
                "optimizer as it was saved (the object or its state_dict, with the same parameters), "
                "or leave it out."
            )

    def commit(self, loaded: Mapping[str, Any]) -> None:
        """Hands the values to their owners. Nothing before this changes the user's dicts or objects."""
        trees = {str(entry): _filled(tree, loaded, (str(entry),)) for entry, tree in self.trees.items()}
        for key in self.added:
            _inserted(trees, self.paths[key], loaded[key])
        skipped = self.values.keys() - loaded.keys()
        for entry, owner in list(self.state.items()):
            tree = trees[str(entry)]
            if isinstance(owner, torch.Generator):
                owner.set_state(tree)
            elif isinstance(owner, nn.Module):
                for name in [name for name in tree if f"{entry}.{name}" in skipped]:
                    del tree[name]
                owner.load_state_dict(tree, strict=False)
            elif isinstance(owner, Optimizer) and (names := self._parameter_names(owner)):
                groups = owner.state_dict()["param_groups"]
                for group in filter(lambda group: group["params"], groups):
                    group.update(tree["param_groups"][names[group["params"][0]]])
                moments = {k: tree["state"][name] for k, name in enumerate(names) if name in tree["state"]}
                owner.load_state_dict({"state": moments, "param_groups": groups})
            elif hasattr(owner, "load_state_dict"):
                owner.load_state_dict(tree)
            elif isinstance(self.state, MutableMapping):
                self.state[entry] = tree
