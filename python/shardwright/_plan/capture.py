"""Runs one step on tensors without data, and reports each operator to the planner."""

import contextlib
import logging
import time
import warnings
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.torch_private import (
    NEEDS_VALUES,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    convert_by_assignment,
    schema_of,
)
from .._core.errors import InputError
from .._core.ops import ops
from .._core.tensors import is_sharded
from .._core.walker import tensors_in
from .._model.arguments import Arguments, backward_roots, map_arguments
from .._model.blocks import find_blocks
from .._model.dry_run import dry_run
from .taps import Tap, watching_taps

#: What no weight has touched is computed up to this size, since models branch on masks and positions.
REAL_ELEMENTS = 1 << 22


class _Recorder(TorchDispatchMode):
    def __init__(self, capture: Any, fake: FakeTensorMode | None, seconds: list[float] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.capture, self.fake, self.seconds = capture, fake, seconds
        #: The tensors that might be taps, and those taps that forward has read outside the blocks.
        self.tapped = WeakIdKeyDictionary()
        self.read: set[Tap] = set()
        self.between_blocks = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if self.between_blocks and self.tapped:
            self.read |= {self.tapped[t] for t in tensors_in((args, kwargs)) if t in self.tapped}
        result = self.run(func, args, kwargs)
        schema = schema_of(func)
        values = [*args, *(kwargs.get(a.name, a.default_value) for a in schema.arguments[len(args) :])]
        results = [
            item if isinstance(item, Tensor) else None
            for part in (result if isinstance(result, tuple) else [result])
            for item in (part if isinstance(part, list) else [part])
        ]
        self.capture.record(schema.name, schema.overload_name, as_value(values), results)
        return result

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_real = not any(isinstance(t, FakeTensor) for t in tensors_in((args, kwargs)))
        if self.fake is not None and is_real and not func.is_view and not schema_of(func).is_mutable:
            with contextlib.suppress(*NEEDS_VALUES), self.fake:
                result = func(*args, **kwargs)
                if any(t.numel() > REAL_ELEMENTS for t in tensors_in(result)):
                    return result
        began = time.perf_counter()
        result = func(*args, **kwargs)
        if self.seconds is not None:
            self.seconds.append(time.perf_counter() - began)
        return result


class _AsOnShardedTensors(TorchFunctionMode):
    """The plugin pads circularly by other steps than PyTorch, whose own would build a whole tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.pad and (kwargs or {}).get("mode") == "circular":
            return ops.pad_circular(*args)
        return func(*args, **kwargs or {})


def as_value(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(as_value, value))
    return (
        value
        if isinstance(value, Tensor | int | float | complex | str | torch.dtype | torch.device)
        else None
    )


def _run(
    model: nn.Module,
    arguments: Arguments,
    device: torch.device,
    without_data: bool,
    taps: frozenset[Tap] = frozenset(),
    seconds: list[float] | None = None,
) -> torch.ScriptObject:
    """It runs again if it finds taps, to report their values among the outputs of every later block."""
    capture = torch.classes.shardwright.Capture()
    fake = FakeTensorMode(allow_non_fake_inputs=True) if without_data else None

    def stand_in(tensor: Tensor, is_weight: bool = False) -> Tensor:
        if fake is None or not (is_weight or tensor.is_meta or tensor.numel() > REAL_ELEMENTS):
            return tensor.detach().to(device, copy=not is_weight)
        with fake:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    def as_input(name: str, tensor: Tensor) -> Tensor:
        capture.add_input(name, own := stand_in(tensor))
        return own

    stand_ins = {buffer: stand_in(buffer) for buffer in model.buffers()}
    for name, parameter in model.named_parameters():
        stand_ins[parameter] = stand_in(parameter, is_weight=True).requires_grad_(parameter.requires_grad)
        capture.add_parameter(name, stand_ins[parameter])
    args, kwargs = map_arguments(model, arguments, as_input)

    names = {module: name for name, module in model.named_modules()}
    blocks = {names[block]: block for block in find_blocks(model) if block is not model}
    recorder, carried = _Recorder(capture, fake, seconds), []

    def note_tap(tap: Tap, value: object) -> None:
        for tensor in tensors_in(value):
            if tensor.is_floating_point():
                recorder.tapped[tensor] = tap
            if tap in taps:
                carried.append(tensor)

    def enter(block: nn.Module, _: object) -> None:
        recorder.between_blocks = False
        capture.enter_block(names[block])

    def leave(_: nn.Module, __: object, output: object) -> None:
        recorder.between_blocks = True
        own = tensors_in(output)
        for tensor in own:
            recorder.tapped.pop(tensor, None)
        capture.leave_block([*own, *(t for t in carried if not any(t is other for other in own))])

    with contextlib.ExitStack() as scopes:
        scopes.enter_context(dry_run(model, stand_ins))
        scopes.enter_context(watching_taps(blocks, note_tap))
        # Fake tensors log each error that they raise, and the caller may well expect one.
        log = logging.getLogger(FakeTensorMode.__module__)
        scopes.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        for module in names if fake else ():
            convert_by_assignment(module)  # The dry run undoes this.
        for block in blocks.values():
            scopes.enter_context(block.register_forward_pre_hook(enter))
            scopes.enter_context(block.register_forward_hook(leave))
        with recorder, _AsOnShardedTensors():
            losses = [t if t.numel() == 1 else t.sum() for t in backward_roots(model(*args, **kwargs))]
            recorder.between_blocks = False
            carried.clear()
            if losses and (taps or not recorder.read):
                sum(losses[1:], losses[0]).backward()
    if recorder.read and not taps:
        return _run(model, arguments, device, without_data, frozenset(recorder.read))
    return cast(torch.ScriptObject, capture)


def timed_step(model: nn.Module, arguments: Arguments) -> tuple[torch.ScriptObject, list[float]]:
    """A real step on the CPU of a model without taps, and the time of each call in its record."""
    seconds: list[float] = []
    return _run(model, arguments, torch.device("cpu"), without_data=False, seconds=seconds), seconds


def capture_step(model: nn.Module, arguments: Arguments, device_type: str | None) -> torch.ScriptObject:
    tensors = [*model.parameters(), *model.buffers(), *tensors_in(arguments)]
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise InputError("the model has lazy parameters, with no shape yet. Call it once first.")
    if any(map(is_sharded, tensors)):
        raise InputError(
            "planning needs the model and a batch as one device would have them, but some "
            "are sharded. Plan before sw.parallelize; a copy on the meta device will do."
        )
    device = torch.device(device_type or next((t.device.type for t in tensors if not t.is_meta), "cpu"))
    try:
        return _run(model, arguments, device, without_data=True)
    except NEEDS_VALUES as error:
        cause = f"the step cannot be followed without its values ({error.func})"
        if any(tensor.is_meta for tensor in tensors):
            raise InputError(f"{cause}. Plan with real weights and inputs, not on the meta device.") from None
        warnings.warn(f"[shardwright] {cause}, so planning runs it once, whole, on each rank.", stacklevel=4)
    return _run(model, arguments, device, without_data=False)
