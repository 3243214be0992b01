"""Writing a graph of ATen operators with symbolic sizes as the text of a sized graph."""

import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._compat.torch_private import OpOverload, schema_of
from . import whole_attention
from .formulas import formula

SYMBOLIC = (torch.SymInt, torch.SymFloat)
#: The numbers of PyTorch's enumerations.
CODES = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else None


class Writer:
    """`arguments` has a placeholder for each argument of the module, or None if the graph does not use it."""

    def __init__(self, arguments: Sequence[fx.Node | None], shapes: Any) -> None:
        self.arguments = arguments
        places = [
            (f"@{k}:{dim}", size)
            for k, node in enumerate(arguments)
            for dim, size in enumerate(node.meta["val"].shape if node else ())
        ]
        self.sizes = {
            own: word for word, size in places if (own := _expression(size)) is not None and own.is_Symbol
        }
        self.conditions = [f"{word} {self.number(size)} =" for word, size in places]
        for symbol, word in self.sizes.items():
            bounds = shapes.var_to_range[symbol]
            self.conditions.append(f"{word} {int(bounds.lower)} < 0 =")
            self.conditions += [f"{int(bounds.upper)} {word} < 0 ="] if bounds.upper.is_Integer else []
        self.conditions += [formula(shapes.replace(guard.expr), self.sizes) for guard in shapes.guards]
        self.names: dict[fx.Node, Any] = {}

    def number(self, size: Any) -> str:
        return str(size) if (own := _expression(size)) is None else formula(own, self.sizes)

    def text(self, graph: fx.Graph, stored: Sequence[fx.Node | None], results: Sequence[fx.Node]) -> str:
        lines = [f"if {condition}" for condition in dict.fromkeys(self.conditions)]
        for k, node in enumerate([*self.arguments, *stored]):
            lines.append(f"input {self.define(f'%in{k}', node.meta['val']) if node else f'%in{k}: bool[0]'}")
            self.names |= {node: f"%in{k}"} if node else {}
        for node in graph.nodes:
            value = node.meta.get("val")
            if node.target is operator.getitem:
                self.names[node] = self.names[node.args[0]][node.args[1]]
            elif node.op == "call_function" and not isinstance(value, (*SYMBOLIC, torch.SymBool, int, float)):
                lines.append(self.call(node, value))
        return "\n".join([*lines, f"return {', '.join(self.names[node] for node in results)}", ""])

    def define(self, name: str, value: Tensor | None) -> str:
        if value is None:
            return "_"
        return f"{name}: {self.argument(value.dtype)}{self.argument(list(value.shape))}"

    def call(self, node: fx.Node, value: Any) -> str:
        if not isinstance(node.target, OpOverload):
            raise NotImplementedError(f"it calls {node.target}")
        several = isinstance(value, tuple | list)
        values = value if several else [value] * (value is not None)
        names = [f"%{node.name}_{k}" for k in range(len(values))]
        self.names[node] = names if several else next(iter(names), None)
        results = [
            self.define(*pair)
            for pair in zip(names, values, strict=True)
            if isinstance(pair[1], Tensor | None)
        ]
        given = []
        for k, formal in enumerate(schema_of(node.target).arguments):
            own = node.args[k] if k < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
            is_list = "List[" in str(formal.type) and not isinstance(own, list | tuple | None)
            absent = "_" if str(formal.type) in ("Tensor", "List[Optional[Tensor]]") else "None"
            given.append(self.argument([own] * (formal.N or 1) if is_list else own, absent))
        if node.target.name() == whole_attention.NAME:
            loose = self.define(f"%{node.name}_loose", value)
            attention = f"{loose} = aten::scaled_dot_product_attention({', '.join(given)})"
            return f"{attention}\n{results[0]} = aten::contiguous(%{node.name}_loose)"
        return f"{', '.join(results)}{' = ' * bool(results)}{node.target.name()}({', '.join(given)})"

    def argument(self, value: Any, absent: str = "None") -> str:
        if isinstance(value, fx.Node) and isinstance(value.meta.get("val"), (*SYMBOLIC, int, float)):
            value = value.meta["val"]
        if isinstance(value, fx.Node):
            return str(self.names[value])
        if isinstance(value, SYMBOLIC):
            return f"{{{'.' * isinstance(value, torch.SymFloat)}{self.number(value)}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.argument(part, absent) for part in value)}]"
        if isinstance(value, torch.device):
            return f'device("{value}")'
        if isinstance(value, complex):
            return f"complex({value.real!r}, {value.imag!r})"
        if isinstance(value, str):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, torch.layout | torch.memory_format):
            return str(CODES[value])
        return absent if value is None else repr(value).removeprefix("torch.")
