"""Finds a module's layers, and cuts a forward pass at them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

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


class Listener(Protocol):
    def start(self) -> None: ...

    def enter(self, block: nn.Module, inputs: Any) -> Any:
        """`inputs` is (args, kwargs); the result takes its place."""

    def leave(self, output: Any) -> Any:
        """The result takes the output's place."""


@contextmanager
def listening(module: nn.Module, blocks: Sequence[nn.Module], listener: Listener) -> Iterator[None]:
    with ExitStack() as hooks:
        hooks.enter_context(module.register_forward_pre_hook(lambda *_: listener.start()))
        for block in blocks:
            hooks.enter_context(
                block.register_forward_pre_hook(
                    lambda called, args, kwargs: listener.enter(called, (args, kwargs)), with_kwargs=True
                )
            )
            hooks.enter_context(block.register_forward_hook(lambda _, __, output: listener.leave(output)))
        yield
