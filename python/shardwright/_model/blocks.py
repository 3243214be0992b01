"""Finds a module's layers, and cuts a forward pass at them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _repeated(module: nn.Module, is_container: bool) -> list[nn.Module]:
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    counts = Counter(type(child) for child in children)

    def is_layer(child: nn.Module) -> bool:
        if not is_container or isinstance(child, nn.Embedding | nn.ModuleList | nn.ModuleDict):
            return False
        return counts[type(child)] > 1 or isinstance(module, nn.ModuleList)

    found = []
    for child in children:
        found += [child] if is_layer(child) else _repeated(child, isinstance(child, CONTAINERS))
    return found


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost entries of a ModuleList, and the repeated classes of other containers.

    Failing those, the repeated classes among the module's own children; failing those, the module itself.
    """
    found = _repeated(module, isinstance(module, CONTAINERS)) or _repeated(module, True) or [module]
    return list(dict.fromkeys(found))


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
