"""Finds a vocabulary's product whose only use is a cross entropy, and has the two run in slices."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .._compat.dynamo_private import example_of
from .._compat.torch_private import versions
from .._core.ops import ops
from .._core.walker import tensors_in

#: Below this, the logits are too small to be worth computing twice.
FEWEST_WORDS = 4096
# Operators by their names, which are the same for a method and for a function.
PRODUCTS = ("linear", "matmul", "mm")
CASTS = ("float", "double", "to", "type", "contiguous")
RESHAPES = ("view", "reshape", "flatten")
PERMUTATIONS = ("transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "getattr")
SUMS = ("add", "iadd")
#: With the power of the number.
FACTORS = {"mul": 1, "imul": 1, "multiply": 1, "truediv": -1, "itruediv": -1, "div": -1, "divide": -1}
AUTOCAST = ("_enter_autocast", "_exit_autocast")
#: Where PyTorch's and Python's own functions come from.
BUILT_IN = ("torch", "torch._C._nn", "torch.nn.functional", "_operator", "builtins")
LOSS_ARGUMENTS = {
    "input": None,
    "target": None,
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}

#: A tensor's method by name, with its arguments.
Move = tuple[str, tuple[Any, ...], dict[str, Any]]


def slice_logits(module: torch.fx.GraphModule) -> None:
    """For a graph of Dynamo's, and the checkpoints in it."""
    for node in list(module.graph.nodes):
        if node.target is functional.cross_entropy:
            _rewrite(module.graph, node)
        elif getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            slice_logits(getattr(module, node.args[0].target))
    module.recompile()


def _rewrite(graph: torch.fx.Graph, loss: Node) -> None:
    given: dict[str, Any] = LOSS_ARGUMENTS | dict(zip(LOSS_ARGUMENTS, loss.args, strict=False)) | loss.kwargs
    path = _path_from_product(given["input"])
    is_usual = given["size_average"] is given["reduce"] is None and given["label_smoothing"] == 0
    if not (path and is_usual and example_of(given["target"]).dtype == torch.int64):
        return
    head = _Head(path[0])
    if not (head.is_vocabulary() and all(map(head.follow, path, path[1:])) and head.dim == 1):
        return
    # The product will run later than it did, so no operand may be written to, and grad mode may not change.
    read = [example_of(own) for own in (head.hidden, head.weight, *head.biases)]
    if any(versions(read)) or any(_may_change(read, node) for node in graph.nodes if path[0] < node < loss):
        return
    operands = head.hidden, head.weight, head.biases, head.is_transposed, head.moves
    dtypes = head.dtype, example_of(loss).dtype
    options = [given[name] for name in ("target", "weight", "reduction", "ignore_index")]
    with graph.inserting_before(loss):
        sliced = graph.call_function(_loss_in_slices, (*operands, dtypes, *options, head.scale, head.cap))
    sliced.meta = loss.meta
    loss.replace_all_uses_with(sliced)
    for node in (loss, *reversed(path)):
        graph.erase_node(node)


def _may_change(tensors: list[Tensor], node: Node) -> bool:
    """A write through `.data` changes no version, but returns what it has written to."""
    if (result := example_of(node)) is None:
        return getattr(node.target, "__name__", "") not in AUTOCAST
    return any(own.untyped_storage() is t.untyped_storage() for own in tensors_in(result) for t in tensors)


def _name_of(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    is_built_in = node.op == "call_function" and getattr(node.target, "__module__", None) in BUILT_IN
    return getattr(node.target, "__name__", "") if is_built_in else ""


def _path_from_product(logits: Node) -> list[Node]:
    """A product, and then the steps that lead to `logits`, if nothing else reads them. Otherwise nothing."""
    path = [logits]
    while len(path[0].users) == 1 and (name := _name_of(path[0])):
        if name in PRODUCTS:
            return path
        tensors: list[Any] = [own for own in path[0].args[:2] if _is_floating(own)]
        if not tensors:
            break
        path.insert(0, max(tensors, key=lambda own: example_of(own).dim()))
    return []


def _is_floating(value: Any) -> bool:
    return (
        isinstance(value, Node) and isinstance(own := example_of(value), Tensor) and own.is_floating_point()
    )


def _is(size: object, wanted: int) -> bool:
    """Gives Dynamo no guard on a symbol."""
    return isinstance(size, int) and size == wanted


class _Head:
    """Logits as `scale * z`, or with a cap as `cap * tanh(scale * z)`, where z is a linear layer's output for
    hidden states whose rows have been moved."""

    def __init__(self, product: Node) -> None:
        self.is_transposed = _name_of(product) != "linear"
        given: dict[str, Any] = dict(zip(("input", "weight", "bias"), product.args, strict=False))
        given |= product.kwargs
        self.hidden: Any = given.get("input")
        self.weight: Any = given.get("weight")
        self.biases: list[Node] = [given["bias"]] if given.get("bias") else []
        self.outputs = example_of(product)
        self.dtype = self.outputs.dtype
        #: That of the words, in the latest step's result.
        self.dim = self.outputs.dim() - 1
        self.moves: list[Move] = []
        self.scale, self.cap = 1.0, 0.0

    def is_vocabulary(self) -> bool:
        if (
            not (_is_floating(self.hidden) and _is_floating(self.weight))
            or example_of(self.weight).dim() != 2
        ):
            return False
        words = self.outputs.shape[-1]
        return isinstance(words, int) and words >= FEWEST_WORDS and all(map(self._is_bias, self.biases))

    def follow(self, source: Node, step: Node) -> bool:
        """Takes in a step after the product, if it can."""
        name, before, after = _name_of(step), example_of(source), example_of(step)
        if not _is_floating(step) or before.device != after.device:
            return False
        if before.dtype != after.dtype and before.element_size() >= after.element_size():
            return False
        if name in SUMS or name in FACTORS:
            others = [own for own in step.args if own is not source]
            if step.kwargs or len(others) != 1:
                return False
            if name in SUMS:
                return self._add(others[0], after)
            return (FACTORS[name] == 1 or step.args[0] is source) and self._multiply(others[0], FACTORS[name])
        if step.args[0] is not source:
            return False
        if name == "tanh" and not self.cap:
            self.cap = 1.0
            return True
        if name == "getitem":
            return self._pick(step.args[1], before.dim())
        if name in RESHAPES:
            return self._reshape(step, before, after)
        if name in PERMUTATIONS:
            return self._permute(step, before.dim())
        return name in CASTS

    def _is_bias(self, value: Any) -> bool:
        if not _is_floating(value) or (bias := example_of(value)).dim() != 1:
            return False
        return _is(bias.shape[0], self.outputs.shape[-1])

    def _add(self, bias: Any, after: Tensor) -> bool:
        self.biases.append(bias)
        is_next = (self.scale, self.cap, self.dim) == (1, 0, after.dim() - 1)
        # The product would round a wider one.
        return is_next and self._is_bias(bias) and example_of(bias).dtype == self.dtype

    def _multiply(self, number: Any, power: int) -> bool:
        if not isinstance(number, int | float) or number == 0 or not math.isfinite(number):
            return False
        if self.cap:
            self.cap *= number**power
        else:
            self.scale *= number**power
        return True

    def _pick(self, index: Any, dims: int) -> bool:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(part is ... or isinstance(part, slice) for part in parts):
            return False
        gap = parts.index(...) if ... in parts else len(parts)
        parts[gap : gap + 1] = [slice(None)] * (dims - len(parts) + (... in parts))
        self.moves.append(("__getitem__", (index,), {}))
        return bool(parts[self.dim] == slice(None))

    def _reshape(self, step: Node, before: Tensor, after: Tensor) -> bool:
        if self.dim != before.dim() - 1 or not _is(after.shape[-1], self.outputs.shape[-1]):
            return False
        self.dim = after.dim() - 1
        arguments = [*step.args[1:], *step.kwargs.values()]
        if _name_of(step) == "flatten":
            self.moves.append(("flatten", step.args[1:], dict(step.kwargs)))
        else:
            self.moves.append(("reshape", tuple(arguments), {}))
        return not any(isinstance(own, torch.dtype) for own in arguments)

    def _permute(self, step: Any, dims: int) -> bool:
        if len(step.all_input_nodes) != 1 or (step.target is getattr and step.args[1] not in ("T", "mT")):
            return False
        call = getattr(Tensor, step.target) if step.op == "call_method" else step.target
        # Each size names its dim.
        order = tuple(call(torch.empty(*range(dims), device="meta"), *step.args[1:], **step.kwargs).shape)
        self.dim = order.index(self.dim)
        self.moves.append(("permute", order, {}))
        return True


def _moved(hidden: Tensor, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "reshape":
        sizes = args[0] if isinstance(args[0], Sequence) else args
        args = (*sizes[:-1], hidden.size(-1))
    return getattr(hidden, name)(*args, **kwargs)


def _loss_in_slices(
    hidden: Tensor,
    weight: Tensor,
    biases: list[Tensor],
    is_transposed: bool,
    moves: list[Move],
    dtypes: tuple[torch.dtype, torch.dtype],
    *options: Any,
) -> Tensor:
    target, shares, reduction, ignored, scale, cap = options
    for move in moves:
        hidden = _moved(hidden, *move)
    has_more_dims = hidden.dim() > 2
    rows = (hidden.movedim(1, -1).flatten(0, -2) if has_more_dims else hidden).to(dtypes[0])
    weight = (weight.t() if is_transposed else weight).to(dtypes[0])
    bias = sum(biases[1:], biases[0]).to(dtypes[0]) if biases else None
    loss = ops.linear_loss(rows, weight, bias, target.flatten(), shares, reduction, ignored, 0, scale, cap)
    return (loss.reshape(target.shape) if has_more_dims and reduction == "none" else loss).to(dtypes[1])
