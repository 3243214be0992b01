"""Finding and changing the tensors in whatever containers a program passes around."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._compat.torch_private import tree_flatten, tree_unflatten
from .errors import InputError

Leaf = TypeVar("Leaf")

MAX_NESTING = 32


def map_leaves(kind: type[Leaf], change: Callable[[str, Leaf], object], value: Any, name: str = "") -> Any:
    """Passes each `kind` in lists, tuples, mappings, dataclasses and pytrees through `change`, with its path.

    A container in which nothing changes, such as a cache, stays the same object, and none is written to.
    Plan files name inputs by these paths: `name[k]` is the k-th leaf of a pytree, and `name.key` is in a
    dataclass or a mapping that is no pytree.
    """
    return _walk(kind, change, value, name, None, 0)


def _walk(
    kind: type[Leaf],
    change: Callable[[str, Leaf], object],
    value: Any,
    name: str,
    numbers: Iterator[int] | None,
    depth: int,
) -> Any:
    """`numbers` counts the leaves of the pytree that `value` is in, if it is in one."""
    is_atom = isinstance(value, (kind, Tensor, int, float, str)) or value is None
    if depth > MAX_NESTING and not is_atom:
        raise InputError(f"an input is nested over {MAX_NESTING} deep. Pass a flatter one.")
    if not is_atom and (opened := _pytree_parts(value)):
        numbers = numbers or itertools.count()
        parts, rebuild = opened
        changed = [_walk(kind, change, part, name, numbers, depth + 1) for part in parts]
        return value if _same(parts, changed) else rebuild(changed)
    name = f"{name}[{next(numbers)}]" if numbers else name
    if is_atom:
        return change(name, value) if isinstance(value, kind) else value
    fields = _fields(value)
    new = {key: _walk(kind, change, part, f"{name}.{key}", None, depth + 1) for key, part in fields.items()}
    return value if _same(list(fields.values()), list(new.values())) else _with_fields(value, new)


def _same(parts: Sequence[object], changed: Sequence[object]) -> bool:
    return all(new is old for new, old in zip(changed, parts, strict=True))


def _pytree_parts(value: Any) -> tuple[Sequence[Any], Callable[[list[Any]], Any]] | None:
    """One level of a pytree, and how to put it together again."""
    if type(value) in (tuple, list):
        return value, type(value)
    if type(value) is dict:
        return list(value.values()), lambda new: dict(zip(value, new, strict=True))
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the host.
        return [value.data, None, *value[2:]], lambda new: PackedSequence(new[0], value.batch_sizes, *new[2:])
    parts, structure = tree_flatten(value, is_leaf=lambda part: part is not value)
    return None if structure.is_leaf() else (parts, lambda new: tree_unflatten(new, structure))


def _fields(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return {}


def _with_fields(value: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        try:
            return type(value)(fields)  # type: ignore[call-arg]
        except TypeError:
            raise InputError(
                f"a {type(value).__name__} is read-only and cannot be built from a dict, so its tensors "
                "cannot be placed. Pass a dict."
            ) from None
    result = copy.copy(value)
    if isinstance(value, MutableMapping):
        # A copy of a mapping that keeps its items in an attribute would write to the original's.
        own = getattr(result, "__dict__", {})
        own.update({key: copy.copy(part) for key, part in own.items() if isinstance(part, dict | list)})
        for key, part in fields.items():
            result[key] = part
    else:
        for key, part in fields.items():
            object.__setattr__(result, key, part)
    return result


def map_tensors(change: Callable[[Tensor], object], value: Any) -> Any:
    return map_leaves(Tensor, lambda _, tensor: change(tensor), value)


def leaves_in(kind: type[Leaf], value: object) -> list[Leaf]:
    found: list[Leaf] = []

    def note(_: str, leaf: Leaf) -> Leaf:
        found.append(leaf)
        return leaf

    map_leaves(kind, note, value)
    return found


def tensors_in(value: object) -> list[Tensor]:
    return leaves_in(Tensor, value)
