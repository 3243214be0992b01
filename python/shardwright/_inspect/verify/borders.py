"""A step in which every value and gradient that enters or leaves a module passes through a subclass."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat.torch_private import keeping_version, own_parameters, versions
from ..._core import custom
from ..._core.walker import MAX_NESTING, map_leaves
from ..._model.blocks import forward_replaced
from ..._model.state import ParallelState, uncompiled
from .step import Step, backward_from

Function = Callable[..., Any]
#: Names a call by the calls around it, so that two steps that differ in one place still pair up elsewhere.
Key = tuple[Any, ...]

#: What they choose may jump with the last bit of their input, so both steps give them the same input.
CHOICES = {"topk", "argmax", "argmin", "sort", "argsort", "max", "min", "kthvalue"}
#: The place and the name of their dropout rate.
ATTENTIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


class Point(NamedTuple):
    """A value on its way from one module's own code to another's. The gradient goes the other way."""

    key: Key
    what: str
    maker: str
    user: str
    exact: bool = False


class Call(NamedTuple):
    """Of a module or a local_map."""

    key: Key
    label: str
    caller: str
    callee: str
    #: Whether the plain tensors among its inputs, and among its results, may be a rank's own.
    pieces_in: bool
    pieces_out: bool

    def point(self, side: str, path: str) -> Point:
        ends = (self.caller, self.callee) if side == "input" else (self.callee, self.caller)
        return Point(
            (self.key, side, path), f"{side.replace('number', 'output')}{path} of {self.label}", *ends
        )


class _Crossed(NamedTuple):
    """A tensor, what took its place, and the state in which that was handed over."""

    old: Tensor
    new: Tensor
    node: object
    versions: list[int]


@dataclasses.dataclass
class Frame:
    key: Key
    module: str
    #: Whether plain tensors may be a rank's own here: before inputs are joined, or after sw.local.
    by_hand: bool
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def next_key(self, callee: str) -> Key:
        self.calls[callee] += 1
        return self.key, callee, self.calls[callee]


class _Tap(torch.autograd.Function):
    """Its result shares the input's memory but is no view to autograd, so a write to it keeps this node."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, back: Callable[[Tensor | None], Tensor | None]) -> Tensor:
        context.back = back
        context.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        return context.back(gradient), None


class _Rejoin(torch.autograd.Function):
    """Gives a tensor the history of a write to its tapped alias."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, _: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, gradient


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _swapped(value: Any, change: Callable[[str, Tensor], Tensor], path: str, depth: int = 0) -> Any:
    """Unlike map_leaves, this writes to containers, since a module may change one that it is given."""
    if isinstance(value, Tensor):
        return change(path, value)
    if depth > MAX_NESTING:
        return value
    if isinstance(value, tuple):
        parts = [_swapped(part, change, f"{path}[{k}]", depth + 1) for k, part in enumerate(value)]
        same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if same else getattr(type(value), "_make", type(value))(parts)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, dict | type)
    table = getattr(value, "__dict__", None) if is_record else value
    if isinstance(table, list | dict):
        for key, part in list(enumerate(table) if isinstance(table, list) else table.items()):
            if (new := _swapped(part, change, f"{path}[{key!r}]", depth + 1)) is not part:
                table[key] = new
    return value


class Borders(TorchFunctionMode):
    """A module's own code is what runs in its forward, outside its children's."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self.frames: list[Frame] = []
        self.callers: dict[str, str] = {}
        self.busy = False  #: the functions that run now are not the model's
        self.in_map = False  #: the function of a local_map is running, whose tensors may be pieces
        self.in_backward = False
        self.failed_in: str | None = None  #: the innermost module whose forward raised
        self.names: dict[int, str] = {}  #: of the parameters that stand in, by id
        self.shared: set[int] = set()

    def value(self, point: Point, tensor: Tensor, by_hand: bool) -> Tensor | None:
        """What the step goes on with, or None if the point is passed over."""
        raise NotImplementedError

    def gradient(self, point: Point, gradient: Tensor | None) -> Tensor | None:
        raise NotImplementedError

    def function(self, name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one of torch's functions for the model."""
        raise NotImplementedError

    def mapped(self, key: Key, whole: Function, sharded: Function, args: Any, kwargs: Any) -> Any:
        """Runs a local_map, either as its function or on shards."""
        raise NotImplementedError

    def chosen(self, key: Key, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """The result of a topk, which may take any of several equal elements."""
        raise NotImplementedError

    def lent(self, parameter: Tensor) -> Tensor:
        """What a module has in the place of a parameter while it runs."""
        raise NotImplementedError

    def without_dropout(self) -> None:
        """Called where attention would have drawn masks that depend on the layout."""

    @contextlib.contextmanager
    def having(self, **flags: bool) -> Iterator[None]:
        before = {name: getattr(self, name) for name in flags}
        vars(self).update(flags)
        try:
            yield
        finally:
            vars(self).update(before)

    def unseen(self) -> contextlib.AbstractContextManager[None]:
        return self.having(busy=True)

    @property
    def module(self) -> str:
        return self.frames[-1].module if self.frames else ""

    @contextlib.contextmanager
    def watching(self, parameters: dict[str, nn.Parameter]) -> Iterator[None]:
        model = self.step.model
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        held = collections.Counter(id(p) for module in model.modules() for p in module.parameters(False))
        self.shared = {key for key, count in held.items() if count > 1}
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                stack.enter_context(self._wrapped(name, module))
            custom.watchers.append(self._map)
            stack.callback(custom.watchers.pop)
            with self:
                yield

    def forward(self) -> Any:
        with self.unseen():
            args, kwargs = self.step.fresh_arguments()
        return self.step.model(*args, **kwargs)

    def backward(self, output: object) -> None:
        # Recomputed modules are called from here.
        self.frames.append(Frame(("backward",), "", False))
        self.in_backward = True
        backward_from(output, self.unseen)

    @contextlib.contextmanager
    def _wrapped(self, name: str, module: nn.Module) -> Iterator[None]:
        if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "forward"):
            yield
            return
        original = uncompiled(module)
        own = original.forward

        @functools.wraps(own, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            return own(*args, **kwargs) if self.in_map else self._call(name, module, own, args, kwargs)

        with contextlib.ExitStack() as stack:
            if original is module:
                stack.enter_context(forward_replaced(module, forward))
            else:  # What sw.compile returned keeps its forward in its class.
                stack.callback(object.__setattr__, module, "forward", module.forward)
                object.__setattr__(module, "forward", forward)
            yield

    def _call(self, name: str, module: nn.Module, forward: Function, args: Any, kwargs: Any) -> Any:
        outer = self.frames[-1] if self.frames else Frame((), "", True)
        recomputed = self.in_backward and len(self.frames) == 1
        caller = self.callers.get(name, "") if recomputed else outer.module
        self.callers.setdefault(name, caller)
        joins = ParallelState.of(module) is not None
        frame = Frame(outer.next_key(name), name, outer.by_hand and not joins)
        call = Call(frame.key, name or "the model", caller, name, outer.by_hand, frame.by_hand)
        self.frames.append(frame)
        try:
            with self._parameters_lent(module, frame):
                output = self._crossing(call, lambda args, kwargs: forward(*args, **kwargs), args, kwargs)
        except Exception:
            if self.failed_in is None and not self.in_backward:
                self.failed_in = name
            raise
        finally:
            self.frames.pop()
        with self.unseen():
            map_leaves(Real, functools.partial(self._number, call), output)  # type: ignore[type-abstract]
        return output

    @contextlib.contextmanager
    def _parameters_lent(self, module: nn.Module, frame: Frame) -> Iterator[None]:
        """TorchScript shows nothing of what it runs, so its children's parameters count as its own."""
        holders = module.modules() if isinstance(module, torch.jit.ScriptModule) else [module]
        tables = [own_parameters(holder) for holder in holders]
        places = [(t, name, own) for t in tables for name, own in t.items() if id(own) in self.names]
        try:
            with self.unseen():
                for k, (table, name, own) in enumerate(places):
                    table[name] = self.lent(own)
                    # Each holder of a tied weight answers for its own share of the gradient.
                    if id(own) in self.shared and own.requires_grad:
                        point = Point((frame.key, "tied", k), name, frame.module, frame.module)
                        table[name] = self._cross(point, table[name], False)
            yield
        finally:
            for table, name, own in places:
                table[name] = own

    def _map(self, whole: Function, sharded: Function, args: Any, kwargs: Any) -> Any:
        if self.in_map or not self.frames:
            return sharded(*args, **kwargs)
        frame, label = self.frames[-1], f"local_map({getattr(whole, '__name__', type(whole).__name__)})"
        key = frame.next_key("local_map")

        def run(args: Any, kwargs: Any) -> Any:
            with self.having(in_map=True):
                return self.mapped(key, whole, sharded, args, kwargs)

        if self.in_backward and len(self.frames) == 1 and not torch.is_grad_enabled():
            return run(args, kwargs)  # It is part of a formula, whose gradients are compared.
        call = Call(key, label, frame.module, frame.module, frame.by_hand, frame.by_hand)
        return self._crossing(call, run, args, kwargs)

    def _crossing(self, call: Call, run: Function, args: Any, kwargs: Any) -> Any:
        crossed: dict[int, _Crossed] = {}

        def cross(side: str, path: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in crossed:  # Attention asks whether its query is its key.
                by_hand = call.pieces_in if side == "input" else call.pieces_out
                new = self._cross(call.point(side, path), tensor, by_hand)
                crossed[id(tensor)] = _Crossed(tensor, new, new.grad_fn, versions([new]))
            return crossed[id(tensor)].new

        with self.unseen():
            args, kwargs = (_swapped(part, functools.partial(cross, "input"), "") for part in (args, kwargs))
        output = run(args, kwargs)
        given = {id(own.new): own for own in crossed.values()}

        def give_back(path: str, tensor: Tensor) -> Tensor:
            own = given.get(id(tensor))
            if is_dense(tensor) and (own is None or versions([tensor]) != own.versions):
                self.value(call.point("changed input", path), tensor, call.pieces_in)
            return tensor if own is None else own.old

        with self.unseen():
            for part in (args, kwargs):
                _swapped(part, give_back, "")
            for old, new, node, _ in given.values():
                if new is not old and new.grad_fn is not node and not old.is_leaf:
                    with keeping_version(old):
                        _Rejoin.apply(old, new)
            crossed.clear()
            return map_leaves(Tensor, functools.partial(cross, "output"), output)

    def _number(self, call: Call, path: str, number: Any) -> Any:
        exact = isinstance(number, int) and abs(number) < 2**63
        tensor = torch.tensor(number) if exact else torch.tensor(float(number), dtype=torch.float64)
        self.value(call.point("number", path), tensor, call.pieces_out)
        return number

    def _cross(self, point: Point, tensor: Tensor, by_hand: bool) -> Tensor:
        result = self.value(point, tensor, by_hand) if is_dense(tensor) else None
        if result is None:
            return tensor
        if not (result.requires_grad and torch.is_grad_enabled()):
            return result

        def back(gradient: Tensor | None) -> Tensor | None:
            # Backward goes on in the code that made the value.
            if self.in_backward:
                self.frames[0].module = point.maker
            with self.unseen():
                return self.gradient(point, gradient)

        tapped: Tensor = _Tap.apply(result, back)
        return tapped

    def __torch_function__(
        self, function: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.busy or not self.frames:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if name in ATTENTIONS and (kwargs.get("query") if first is None else first).is_cuda:
            place = ATTENTIONS[name]
            if args[place] if place < len(args) else kwargs.get("dropout_p"):
                self.without_dropout()
                if place < len(args):
                    args = (*args[:place], 0.0, *args[place + 1 :])
                else:
                    kwargs = kwargs | {"dropout_p": 0.0}
        if name not in CHOICES or self.in_map or first is None or not first.is_floating_point():
            return self.function(name, function, args, kwargs)
        frame = self.frames[-1]
        point = Point(frame.next_key(f" {name}"), f"input of {name}", frame.module, frame.module, exact=True)
        with self.unseen():
            given = self.value(point, first, frame.by_hand) if is_dense(first) else None
        args = args if given is None else (given, *args[1:])
        result = self.function(name, function, args, kwargs)
        return (
            self.chosen(point.key, args, kwargs, result) if name == "topk" and given is not None else result
        )
