"""Nested dicts and lists, as leaves with paths. Keys are those that dcp.save would give."""

import enum
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from .._core.job import refusal

MAX_DEPTH = 64

Path = tuple[str | int, ...]


class Key(str):
    """A dict's key that is no text, as a step of a path. A bare int there is a position in a list."""

    name: Any

    @staticmethod
    def of(name: Any) -> "Key":
        step = Key(name)
        step.name = name
        return step


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def prefixes(path: Path) -> list[Path]:
    """From the first step alone to the whole path."""
    return [path[:depth] for depth in range(1, len(path) + 1)]


def is_branch(value: Any, depth: int) -> bool:
    """Lists of plain values are stored whole, since their length may change."""
    if depth > MAX_DEPTH:
        raise refusal(f"the state is nested over {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
    if isinstance(value, list | tuple):
        opens = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
        return opens or any(isinstance(item, Tensor) or is_branch(item, depth + 1) for item in value)
    return isinstance(value, Mapping)


def _step(name: Any) -> str:
    kinds = (int, float, bytes, tuple, frozenset, enum.Enum, type(None))
    return Key.of(name) if isinstance(name, kinds) else str(name)


def children(value: Any) -> Iterator[tuple[Any, str | int, Any]]:
    if isinstance(value, Mapping):
        return ((name, _step(name), child) for name, child in value.items())
    return ((k, k, child) for k, child in enumerate(value))


def is_empty_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if is_branch(value, len(path)) and not is_empty_dict(value):
        for _, step, child in children(value):
            yield from leaves(child, (*path, step))
    else:
        yield path, value


def filled(value: Any, loaded: Mapping[str, Any], path: Path) -> Any:
    """Puts the loaded values in, changing dicts and lists in place."""
    if not is_branch(value, len(path)):
        return loaded.get(key_of(path), value)
    result: Any = value
    if not isinstance(value, MutableMapping | list):
        result = dict(value) if isinstance(value, Mapping) else list(value)
    for name, step, child in list(children(value)):
        result[name] = filled(child, loaded, (*path, step))
    return getattr(value, "_make", tuple)(result) if isinstance(value, tuple) else result


def inserted(tree: Any, steps: Path, value: Any) -> Any:
    if not steps:
        return tree if is_empty_dict(tree) and is_empty_dict(value) else value
    if isinstance(steps[0], int):
        items = tree if isinstance(tree, list) else list(tree or ())
        items.extend([None] * (steps[0] + 1 - len(items)))
        items[steps[0]] = inserted(items[steps[0]], steps[1:], value)
        return tuple(items) if isinstance(tree, tuple) else items
    tree = {} if tree is None else tree
    name: Any = str(steps[0])
    if name not in tree and isinstance(steps[0], Key):
        name = steps[0].name
    elif name not in tree and name.isdecimal() and int(name) in tree:
        name = int(name)
    tree[name] = inserted(tree.get(name), steps[1:], value)
    return tree
