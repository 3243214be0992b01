"""Finds a module's layers, and cuts a forward pass at them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def _kind(module: nn.Module) -> object:
    """Its class. A TorchScript module keeps only the name."""
    name = getattr(module, "original_name", None)
    return getattr(nn, name, name) if isinstance(name, str) else type(module)


def _is_a(module: nn.Module, *kinds: type) -> bool:
    return isinstance(module, kinds) or _kind(module) in kinds


def listed_blocks(module: nn.Module, as_container: bool = False) -> list[nn.Module]:
    """The outermost entries of a ModuleList, and the repeated classes of other containers."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    counts = Counter(map(_kind, children))
    found = []
    for child in children:
        is_block = (
            (as_container or _is_a(module, *CONTAINERS))
            and not _is_a(child, nn.Embedding, nn.ModuleList, nn.ModuleDict)
            and (counts[_kind(child)] > 1 or _is_a(module, nn.ModuleList))
        )
        found += [child] if is_block else listed_blocks(child)
    return list(dict.fromkeys(found))


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Its listed blocks; failing those, the repeated classes among its children; failing those, itself."""
    return listed_blocks(module) or listed_blocks(module, as_container=True) or [module]


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
