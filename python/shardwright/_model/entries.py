"""The scope of a model's call, and the calls that begin at its backbone instead."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._compat.torch_private import forward_hooks, forward_pre_hooks
from .._core.ops import ops
from .._core.walker import tensors_in
from .arguments import named_arguments, positional_names
from .blocks import CONTAINERS, listed_blocks
from .review import REVIEWS, Findings, compare_call


class Abandoned(Exception):
    """Ends a call early, though nothing is wrong."""


class Scopes:
    """In a scope all ranks draw the first rank's numbers, and the plugin notes what else operators read."""

    anywhere = 0

    def __init__(self, on_accelerator: bool) -> None:
        self.on_accelerator = on_accelerator
        #: For each that is open: what was found, and the exception that was being handled.
        self.open: list[tuple[Findings | None, object]] = []

    def enter(self, mesh: str, findings: Findings | None) -> None:
        """`findings` are those of the comparison just made, or None if an enclosing scope stands for it."""
        if findings:
            ops.enter_shared_random(mesh, False)
            findings.draws.enter(mesh, findings.thorough)
            ops.enter_compared_call(mesh, findings.thorough)
        self.open.append((findings, sys.exc_info()[1]))
        Scopes.anywhere += 1
        if self.on_accelerator:
            ops.begin_call()

    def leave(self) -> None:
        if not self.open:
            return
        Scopes.anywhere -= 1
        findings, handled = self.open.pop()
        if self.on_accelerator:
            ops.end_call()
        if findings:
            findings.draws.leave()
            ops.leave_shared_random()
            returned = (error := sys.exc_info()[1]) is handled or isinstance(error, Abandoned)
            ops.leave_compared_call(returned)
            if returned:
                findings.finish()


class Backbone:
    """Hooks for a submodule that holds the blocks. Programs call that directly, to apply a head of their own.
    Its arguments are then compared once, which spares each of its operators doing so."""

    def __init__(self, module: nn.Module, mesh: str, on_accelerator: bool) -> None:
        self.mesh, self.positional, self.scopes = mesh, positional_names(module), Scopes(on_accelerator)
        module.register_forward_pre_hook(self.before, with_kwargs=True, prepend=True)
        module.register_forward_hook(self.after, always_call=True)

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or Scopes.anywhere:
            return
        arguments = named_arguments(self.positional, (args, kwargs))
        given = [(name, t) for name, value in arguments for t in tensors_in(value)]
        self.scopes.enter(self.mesh, compare_call(module, self.mesh, given, arguments, self.positional))

    def after(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.scopes.leave()


def remove_hooks(module: nn.Module, owner: type) -> None:
    """Those that are methods of such an object."""
    for hooks in (forward_pre_hooks(module), forward_hooks(module)):
        for key, hook in list(hooks.items()):
            if isinstance(getattr(hook, "__self__", None), owner):
                del hooks[key]


def watch_backbones(model: nn.Module, mesh: str, on_accelerator: bool) -> None:
    for module in model.modules():
        remove_hooks(module, Backbone)
        vars(module).pop(REVIEWS, None)
    if not isinstance(model, torch.jit.ScriptModule) and not ops.is_virtual(mesh):
        for module in _around(model, set(listed_blocks(model))):
            Backbone(module, mesh, on_accelerator)


def move_backbones(model: nn.Module, mesh: str) -> None:
    """The hooks stay, since Dynamo would compile again for new ones."""
    for module in model.modules():
        vars(module).pop(REVIEWS, None)
        for hook in forward_pre_hooks(module).values():
            if isinstance(owner := getattr(hook, "__self__", None), Backbone):
                owner.mesh = mesh


def _around(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if (
            child not in blocks
            and not isinstance(child, torch.jit.ScriptModule)
            and not blocks.isdisjoint(child.modules())
        ):
            if not isinstance(child, CONTAINERS):
                yield child
            yield from _around(child, blocks)
