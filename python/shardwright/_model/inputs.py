"""What happens around each call of a parallelized model: its inputs are moved to the mesh's device and
joined or checked, and its ranks draw the same random numbers."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._core.mesh import meshes
from .._core.ops import ops
from .._core.tensors import Placements, as_text, is_sharded
from .blank import require_filled
from .bundles import Bundles
from .sync_norms import unsynchronize

ANY_NAME = "*"
ANY_DIMS = [0] * 16
MAX_NESTING = 32


class ModelCalls:
    def __init__(
        self,
        model: nn.Module,
        mesh: str,
        device: str,
        inputs: Placements | Mapping[str, Placements] | None,
        pad: float | Mapping[str, float] | None,
    ) -> None:
        self.mesh = mesh
        self.on_accelerator = device != "cpu"
        self.bundles: Bundles | None = None
        named = inputs if isinstance(inputs, Mapping) else {} if inputs is None else {ANY_NAME: inputs}
        self.placements = {name: as_text(placements) for name, placements in named.items()}
        self.pad = dict(pad) if isinstance(pad, Mapping) else {} if pad is None else {ANY_NAME: pad}
        if self.pad and not self.placements:
            raise ValueError(
                "[shardwright] pad= evens out the pieces that inputs= describes. Pass inputs= too."
            )
        for placements in self.placements.values():
            ops.local_ranges(ANY_DIMS, mesh, placements)

        parameters = _parameters_of(model.forward)
        self.positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        known = [p.name for p in parameters]
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            for name in sorted({*self.placements, *self.pad} - {ANY_NAME, *known}):
                raise ValueError(
                    f"[shardwright] forward has no argument {name!r}. Use one of {', '.join(known)}."
                )
        self.checked = False
        self.blank = False
        self.generating = False
        self.drew = True
        self.open_scopes = 0

    @staticmethod
    def of(model: nn.Module) -> "list[ModelCalls]":
        owners = (getattr(hook, "__self__", None) for hook in model._forward_pre_hooks.values())
        return [owner for owner in owners if isinstance(owner, ModelCalls)]

    def attach(self, model: nn.Module) -> None:
        for hooks in (model._forward_pre_hooks, model._forward_hooks):
            for key in [
                k for k, hook in hooks.items() if isinstance(getattr(hook, "__self__", 0), ModelCalls)
            ]:
                del hooks[key]
        # TorchScript modules hide these methods, but run the hooks.
        nn.Module.register_forward_pre_hook(model, self.before, with_kwargs=True, prepend=True)
        nn.Module.register_forward_hook(model, self.after, always_call=True)
        if not isinstance(model, torch.jit.ScriptModule):
            vars(model)["__prepare_scriptable__"] = _refuse_capture
        if callable(getattr(type(model), "generate", None)):
            vars(model)["generate"] = functools.partial(self.generate, model)

    def generate(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The prompt is joined once. What the loop makes of it for each call is then nobody's piece."""
        if not self.generating:
            first = getattr(model, "main_input_name", "input_ids")
            # The prompt's mask has the prompt's rows, whether or not inputs= names it.
            names = {"inputs": first, "attention_mask": first}
            args = (*(self.joined(first, value, pads=False) for value in args[:1]), *args[1:])
            kwargs = {n: self.joined(names.get(n, n), value, pads=False) for n, value in kwargs.items()}
            self.check_replicas([*((first, value) for value in args), *kwargs.items()])
        outer, self.generating = self.generating, True
        try:
            return type(model).generate(model, *args, **kwargs)
        finally:
            self.generating = outer

    @_disable_dynamo
    def before(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if torch.compiler.is_exporting() or torch._C._get_tracing_state():
            _refuse_capture()
        args, kwargs = self.prepare(model, args, kwargs)
        if self.bundles:
            self.bundles.declare()
        # Comparing generators is a collective, which inference can do without unless it draws numbers.
        ops.enter_shared_random(self.mesh, model.training or self.drew)
        self.open_scopes += 1
        if self.on_accelerator:
            ops.begin_call()
        return args, kwargs

    def prepare(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = [
            self.positional[k] if k < len(self.positional) else f"argument {k}" for k in range(len(args))
        ]
        args = tuple(map(self.joined, names, args))
        kwargs = {name: self.joined(name, value) for name, value in kwargs.items()}
        if self.blank:
            require_filled(model, self.mesh)
            self.blank = False
        if not self.checked:
            self.check_replicas([*zip(names, args, strict=True), *kwargs.items()])
            self.check_late_parameters(model)
            if self.mesh in meshes:
                unsynchronize(model, meshes[self.mesh])
            self.checked = True
        return args, kwargs

    @_disable_dynamo
    def after(self, *_: object) -> None:
        if self.open_scopes:
            self.open_scopes -= 1
            self.drew = ops.leave_shared_random()
            if self.on_accelerator:
                ops.end_call()

    def joined(self, name: str, value: Any, pads: bool = True) -> Any:
        placements = self.placements.get(name, self.placements.get(ANY_NAME))
        if self.generating:
            return value
        if placements is None:
            return _mapped(self.moved, value) if self.on_accelerator else value

        def join(piece: Tensor) -> Any:
            if is_sharded(piece) or (piece.dim() == 0 and name not in self.placements):
                return self.moved(piece)
            pad = self.pad.get(name, self.pad.get(ANY_NAME)) if pads else None
            return ops.join_input(piece, self.mesh, placements, pad, name, not self.checked)

        if isinstance(value, PackedSequence):
            raise ValueError(
                f"[shardwright] {name} is a PackedSequence, whose pieces form no tensor. "
                "Pass the padded batch and its lengths, and pack them inside the model."
            )
        return _mapped(join, value)

    def moved(self, tensor: Tensor) -> Any:
        return ops.move_input(tensor, self.mesh) if self.on_accelerator else tensor

    def check_replicas(self, arguments: list[tuple[str, Any]]) -> None:
        tensors = [(name, tensor) for name, value in arguments for tensor in _plain_tensors(value)]
        k = ops.first_difference([ops.fingerprint(tensor) for _, tensor in tensors], self.mesh)
        if k >= 0:
            name = tensors[k][0] if k < len(tensors) else "an input"
            raise ValueError(
                f"[shardwright] {name} differs between ranks, but a "
                "plain tensor counts as replicated. If each rank has its own batch, pass inputs= to "
                'sw.parallelize, such as inputs="S0"; otherwise give all ranks the same data.'
            )

    def check_late_parameters(self, model: nn.Module) -> None:
        """Parameters added after parallelize, such as LoRA's, are plain and so count as replicated."""
        late = [(name, p) for name, p in model.named_parameters() if not is_sharded(p)]
        if late and (k := ops.first_difference([ops.fingerprint(p) for _, p in late], self.mesh)) >= 0:
            raise ValueError(
                f"[shardwright] {late[min(k, len(late) - 1)][0]} was added after sw.parallelize and differs "
                "between ranks. Seed all ranks alike before adding it, or call sw.parallelize again."
            )


def _refuse_capture() -> None:
    raise RuntimeError(
        "[shardwright] a parallelized model cannot be scripted, traced or exported. Do that first, and pass "
        "the script module, or the exported program's module(), to sw.parallelize."
    )


def _parameters_of(forward: Any) -> list[inspect.Parameter]:
    if not hasattr(forward, "schema"):
        return list(inspect.signature(forward).parameters.values())
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [argument.name.replace(".", "_") for argument in forward.schema.arguments[1:]]
    return [inspect.Parameter(name, kind) for name in names]


def _plain_tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _mapped(note, value)
    return [tensor for tensor in found if not is_sharded(tensor)]


def _mapped(change: Callable[[Tensor], Any], value: Any, depth: int = 0) -> Any:
    """Changes the tensors in pytrees, mappings and dataclasses. A container in which none changes, such as a
    cache, stays the same object."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the host.
        data, order, back = _mapped(
            change, [value.data, value.sorted_indices, value.unsorted_indices], depth + 1
        )
        return value if data is value.data else PackedSequence(data, value.batch_sizes, order, back)
    if depth > MAX_NESTING:
        raise ValueError(f"[shardwright] an input is nested over {MAX_NESTING} deep. Pass a flatter one.")
    parts, structure = tree_flatten(value, is_leaf=lambda part: part is not value)
    names = []
    if structure.is_leaf():
        if isinstance(value, MutableMapping):
            names, parts = list(value), list(value.values())
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
            parts = [getattr(value, name) for name in names]
        else:
            return value
    changed = [_mapped(change, part, depth + 1) for part in parts]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return value
    if not structure.is_leaf():
        return tree_unflatten(changed, structure)
    result: Any = copy.copy(value)
    for name, part in zip(names, changed, strict=True):
        if isinstance(value, MutableMapping):
            result[name] = part
        else:
            object.__setattr__(result, name, part)
    return result
