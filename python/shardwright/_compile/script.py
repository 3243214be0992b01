"""The front end for TorchScript modules."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import (
    CppModule,
    function_from_graph,
    optimized_execution,
    script_object,
    tree_flatten,
    tree_unflatten,
    wrap_script_object,
)
from .._core.ops import ops
from .._core.tensors import is_sharded
from .compilation import Compilation
from .function import StraightLine

EFFECTS = {
    "prim::SetAttr": "it assigns to an attribute",
    "prim::Print": "it prints",
    "prim::PythonOp": "it calls Python",
    "prim::tolist": "it reads a tensor's values on the host",
    "prim::fork": "it forks",
    "prim::CallMethod": "it calls a method through an interface",
    "aten::manual_seed": "it seeds the generator",
}
SUMS = (
    "shardwright::all_reduce",
    "shardwright::reduce_scatter",
    "shardwright::all_gather",
    "_c10d_functional::",
)
SIMPLE = int | float | str | torch.device | None


def places_own_collectives(module: Any) -> bool:
    """Whether the module is one rank's own code, which stays in TorchScript with its loops and branches."""
    by_hand = any(node.kind().startswith(SUMS) for node in _nodes(module.inlined_graph))
    return by_hand and not any(map(is_sharded, module.parameters()))


class Promoted:
    """Runs the promoted graph on the module itself, so its mode and attributes are never out of date."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.parameters = module.forward.schema.arguments[1:]
        self.defaults = {p.name: p.default_value for p in self.parameters if p.has_default_value()}
        graph = self.copy().graph.copy()
        next(graph.inputs()).setType(next(module.graph.inputs()).type())
        for value, parameter in zip(list(graph.inputs())[1:], self.parameters, strict=True):
            value.setDebugName(parameter.name)
        self.function = function_from_graph("forward", graph)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        left = {
            p.name: self.defaults[p.name] for p in self.parameters[len(args) :] if p.name in self.defaults
        }
        return self.function(self.module, *args, **left | kwargs)

    def copy(self) -> Any:
        """A script module with that graph, and with the module's present attributes."""
        return wrap_script_object(ops.promote_script(script_object(self.module)))

    def members(self) -> dict[str, Any]:
        """Those with which a script module shows or saves its graph."""
        names = ("graph", "inlined_graph", "code", "save", "save_to_buffer")
        return {name: property(functools.partial(self._of_copy, name)) for name in names}

    def _of_copy(self, name: str, _: object) -> Any:
        return getattr(self.copy(), name)


class ScriptFrontEnd:
    """TorchScript has no hidden state: the attributes that it reads join the arguments of each call."""

    def __init__(self, module: Any, compilation: Compilation) -> None:
        self.forward, self.compilation = module.forward, compilation
        self.attributes: list[tuple[Any, str]] = []
        self.refusal = self.study(module)
        self.line = StraightLine(self.run, compilation)

    def study(self, module: Any) -> str:
        graph = module.inlined_graph
        owners: dict[int, tuple[tuple[str, ...], Any]] = {
            next(graph.inputs()).unique(): ((), script_object(module))
        }
        found = {}
        for node in _nodes(graph):
            if node.kind() in EFFECTS:
                return EFFECTS[node.kind()]
            if node.kind() != "prim::GetAttr":
                continue
            if node.input().unique() not in owners:
                return "it reads an attribute of an object that is no submodule"
            (path, owner), name = owners[node.input().unique()], node.s("name")
            value = owner.getattr(name)
            if isinstance(value, CppModule):
                owners[node.output().unique()] = ((*path, name), value)
                continue
            numbers = isinstance(value, list | tuple) and all(isinstance(item, SIMPLE) for item in value)
            if not isinstance(value, Tensor | SIMPLE) and not (numbers and _is_only_read(node.output())):
                return f"its attribute {name} is a {type(value).__name__} that may change"
            found[(*path, name)] = (owner, name)
        self.attributes = list(found.values())
        return ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = tree_flatten((args, kwargs))
        plain = all(isinstance(leaf, Tensor | SIMPLE) for leaf in leaves)
        if refusal := self.refusal or ("" if plain else "an argument is an object"):
            self.compilation.warn(refusal)
            return self.forward(*args, **kwargs)
        return self.line(tree, *(owner.getattr(name) for owner, name in self.attributes), *leaves)

    def run(self, tree: Any, *values: Any) -> Any:
        args, kwargs = tree_unflatten(values[len(self.attributes) :], tree)
        own = [owner.getattr(name) for owner, name in self.attributes]
        try:
            for (owner, name), value in zip(self.attributes, values, strict=False):
                owner.setattr(name, value)
            with optimized_execution(False):
                return self.forward(*args, **kwargs)
        finally:
            for (owner, name), value in zip(self.attributes, own, strict=True):
                owner.setattr(name, value)


def _is_only_read(value: Any) -> bool:
    """Follows a list under every name that branches, loops and containers give it."""
    todo, seen = [value], set()
    while todo:
        value = todo.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        for use in value.uses():
            if "!" in use.user.schema():
                return False
            node = use.user.owningBlock().owningNode() if use.user.kind() == "prim::Return" else use.user
            if node is not None:
                names = [*node.outputs(), *(name for block in node.blocks() for name in block.inputs())]
                todo += [name for name in names if "List[" in name.type().annotation_str]
    return True


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
