"""The sharded step, which puts all that crosses a module's border on a shelf."""

import collections
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.torch_private import schema_of
from ..._core.closeness import Precision, coarsest
from ..._core.ops import ops
from ..._core.tensors import is_sharded, local
from ..._core.walker import map_tensors, tensors_in
from ..._model.arguments import find_loss
from .borders import Borders, Function, Key, Point, is_dense, namespace_of
from .ranks import Ranks
from .shelf import Kept, Shelf
from .step import Step

COLLECTIVES = {"all_to_all", "all_reduce", "all_gather", "reduce_scatter", "sum_gradient"}
WRITERS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "mod"))}


@dataclasses.dataclass
class Trace:
    """What the sharded step did. Only the tensors differ between ranks."""

    values: dict[Key, Kept] = dataclasses.field(default_factory=dict)
    gradients: dict[Key, Kept] = dataclasses.field(default_factory=dict)
    #: The results of each local_map, with a Result for each tensor, and the generators' states after it.
    results: dict[Key, Any] = dataclasses.field(default_factory=dict)
    generators: dict[Key, list[Tensor]] = dataclasses.field(default_factory=dict)
    #: By module, that of its own code.
    precision: dict[str, Precision] = dataclasses.field(default_factory=dict)
    #: By parameter: the modules that use it, the last one last, and how its gradient is summed.
    users: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    summed: dict[str, Precision] = dataclasses.field(default_factory=dict)
    #: The parameters that forward writes to.
    written: set[str] = dataclasses.field(default_factory=set)
    #: The calls of local_map, and the modules, that run collectives of their own.
    talkers: set[Key | str] = dataclasses.field(default_factory=set)
    #: The modules whose attention ran without its dropout.
    undropped: set[str] = dataclasses.field(default_factory=set)
    has_loss: bool = False
    #: Whether it drew random numbers, which micro-batches do for themselves.
    draws: bool = False

    def precision_of(self, module: str) -> Precision:
        return self.precision.get(module, Precision())


class Result:
    def __init__(self, kept: Kept) -> None:
        self.kept = kept


def _communicates(name: str, function: Function) -> bool:
    place = namespace_of(function)
    return "c10d" in place or (place.endswith(".shardwright") and name in COLLECTIVES)


def _written_by(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if hasattr(function, "overloads"):
        overloads = [getattr(function, overload) for overload in function.overloads()]
    else:
        overloads = [function] if hasattr(function, "overloadpacket") else []
    if any(schema_of(overload).is_mutable for overload in overloads) or kwargs.get("max_norm") is not None:
        return tensors_in((args, kwargs))
    if name in WRITERS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return tensors_in(args[0] if args else kwargs)
    return tensors_in([kwargs.get("out"), args[1:3] if name == "batch_norm" else ()])


class Recording(Borders):
    def __init__(self, step: Step, ranks: Ranks, shelf: Shelf) -> None:
        super().__init__(step)
        self.ranks, self.shelf, self.trace = ranks, shelf, Trace()
        self.map_key: Key = ()
        #: The modules that are handed pending sums, which may travel in any dtype that the step has.
        self.adders: set[str] = set()
        #: Stand-ins share the real parameters' memory, so a write to it is undone.
        self.memory: dict[torch.UntypedStorage, list[nn.Parameter]] = collections.defaultdict(list)
        self.originals: list[tuple[Tensor, Tensor]] = []

    def run(self) -> Trace:
        trace = self.trace
        with self.step.rehearsed() as parameters:
            for name, parameter in parameters.items():
                for tensor in (parameter, local(parameter.detach())) if is_dense(parameter) else ():
                    self.memory[tensor.untyped_storage()].append(parameter)
                types = ops.travel_types(parameter) if is_sharded(parameter) else [parameter]
                trace.summed[name] = coarsest(types)
                for hook in self.step.hooks[name] if parameter.requires_grad else ():
                    parameter.register_hook(hook)
            before = self._generators()
            try:
                with self.watching(parameters):
                    output = self.forward()
                    with self.unseen():
                        trace.has_loss = find_loss(output) is not None
                        for name, buffer in dense_buffers(self.step.model):
                            trace.values["buffer", name] = self.shelf.keep(buffer)
                    self.backward(output)
                trace.draws = bool(trace.undropped) or not all(map(torch.equal, before, self._generators()))
            finally:
                for piece, original in self.originals:
                    piece.data.copy_(original)
            for name, parameter in parameters.items():
                if parameter.grad is not None:
                    ops.settle(parameter.grad)
                    trace.gradients["parameter", name] = self.shelf.keep(parameter.grad)
                    parameter.grad = None
        self.ranks.require_room(self.shelf)
        self._agree()
        return trace

    def _generators(self) -> list[Tensor]:
        on_gpu = self.ranks.grid.device_type == "cuda"
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_gpu else [])]

    def _agree(self) -> None:
        """Ranks may run other code on their pieces, but the next step must be the same on all."""
        trace = self.trace
        trace.precision |= dict.fromkeys(self.adders, max(trace.precision.values(), default=Precision()))
        trace.precision = self.ranks.merged(
            trace.precision, lambda a, b: a | {name: max(own, a.get(name, own)) for name, own in b.items()}
        )
        trace.written = self.ranks.merged(trace.written, operator.or_)
        trace.talkers = self.ranks.merged(trace.talkers, operator.or_)
        trace.undropped = self.ranks.merged(trace.undropped, operator.or_)
        trace.draws = self.ranks.merged(trace.draws, max)
        trace.values, trace.gradients = map(self.ranks.survey, (trace.values, trace.gradients))

    def _note(self, module: str, precision: Precision) -> None:
        self.trace.precision[module] = max(self.trace.precision_of(module), precision)

    def _keep(self, table: dict[Key, Kept], key: Key, tensor: Tensor, maker: str, user: str) -> None:
        table[key] = self.shelf.keep(tensor)
        if table[key].is_pending:
            self.adders.add(user)
        if key[1] != "number":
            for module in (maker, user):
                self._note(module, coarsest([tensor]))

    def value(self, point: Point, tensor: Tensor, by_hand: bool) -> Tensor | None:
        if by_hand and not is_sharded(tensor):
            return None
        if id(tensor) in self.names:
            self.lent(tensor)
        self._keep(self.trace.values, point.key, tensor, point.maker, point.user)
        return tensor

    def gradient(self, point: Point, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None:
            self._keep(self.trace.gradients, point.key, gradient, point.user, point.maker)
        return gradient

    def lent(self, parameter: Tensor) -> Tensor:
        users = self.trace.users.setdefault(self.names[id(parameter)], [])
        if self.module not in users and not self.in_backward:
            users.append(self.module)
            gathered = ops.travel_types(parameter)[:1] if is_sharded(parameter) else []
            self._note(self.module, coarsest([parameter, *gathered]))
        return parameter

    def function(self, name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("__get__", "size", "dim"):
            return function(*args, **kwargs)
        for tensor in _written_by(name, function, args, kwargs):
            for parameter in self.memory.pop(tensor.untyped_storage(), []) if is_dense(tensor) else ():
                if self.names[id(parameter)] not in self.trace.written:
                    self.trace.written.add(self.names[id(parameter)])
                    piece = local(parameter.detach())
                    self.originals.append((piece, piece.clone()))
        if _communicates(name, function):
            self.trace.talkers.add(self.map_key if self.in_map else self.module)
        ours = namespace_of(function).endswith(".shardwright")
        if ours and name == "local" and not self.in_map:
            self.frames[-1].by_hand = True
        result = function(*args, **kwargs)
        if not ours:
            for tensor in (*args, *kwargs.values()):
                if id(tensor) in self.names:
                    self.lent(tensor)
            results = [
                t for t in (result if isinstance(result, tuple) else [result]) if isinstance(t, Tensor)
            ]
            self._note(self.module, coarsest(results))
            kind = "conv" if name.startswith("conv") else "rnn" if name[:3] in ("lst", "gru", "rnn") else None
            if kind and results and results[0].dtype == torch.float32:
                self._note(self.module, Precision.of_products(results[0].device, kind))
        return result

    def mapped(self, key: Key, whole: Function, sharded: Function, args: Any, kwargs: Any) -> Any:
        self.map_key = key
        output = sharded(*args, **kwargs)
        with self.unseen():
            self.trace.results[key] = map_tensors(lambda tensor: Result(self.shelf.keep(tensor)), output)
            self.trace.generators[key] = self._generators()
        return output

    def chosen(self, key: Key, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        self.trace.values[key, "indices"] = self.shelf.keep(result[1])
        return result

    def without_dropout(self) -> None:
        self.trace.undropped.add(self.module)


def dense_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, buffer) for name, buffer in model.named_buffers() if is_dense(buffer))
