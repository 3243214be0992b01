"""Running a model's constructor again, for the values that the meta device did not keep."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .._core.errors import InputError
from .._core.job import progress, some
from .._core.ops import ops
from .._core.placements import Placements, Replicate, Split
from .._core.tensors import is_sharded
from .blank import become, finish_buffers, mark_filled, mesh_of_model, named_tensors


def is_transformers(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


@contextlib.contextmanager
def _each_new_parameter(change: Callable[[nn.Parameter], None]) -> Iterator[None]:
    def hook(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not (
            nn.parameter.is_lazy(parameter) or parameter.is_meta or is_sharded(parameter)
        ):
            change(parameter)

    with register_module_parameter_registration_hook(hook):
        yield


def meta_parameters() -> contextlib.AbstractContextManager[None]:
    """A context in which new modules get their parameters on the meta device, but real buffers.

    Unlike `torch.device("meta")`, it keeps buffers that no checkpoint holds, such as rotary frequencies.
    """
    return _each_new_parameter(lambda parameter: become(parameter, parameter.to("meta")))


def _built_again(model: Any) -> nn.Module:
    before = torch.get_default_dtype()
    if getattr(model.config, "dtype", None) == model.dtype:
        torch.set_default_dtype(model.dtype)
    try:
        built: nn.Module = type(model)(copy.deepcopy(model.config))
        return built
    finally:
        torch.set_default_dtype(before)


def rebuild_buffers(model: nn.Module) -> None:
    """Gives values to the meta buffers of the transformers models in `model`, such as rotary frequencies."""
    if not any(buffer.is_meta for buffer in model.buffers()):
        return
    built = None
    # A subclass may want more than a config. Its buffers then stay blank, and the first call names them.
    with torch.random.fork_rng([]), torch.device("cpu"), meta_parameters(), contextlib.suppress(TypeError):
        built = _built_again(model) if is_transformers(model) else None
    values = dict(built.named_buffers(remove_duplicate=False)) if built else {}
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name in values and values[name].shape == buffer.shape:
            become(buffer, values[name].to(buffer.dtype, copy=True))
    for child in model.children():
        rebuild_buffers(child)


def initialize(model: nn.Module, build: Callable[[], nn.Module] | None = None) -> None:
    """Gives a parallelized model the first values that it has on one device. Every rank must call this.

    The constructor runs again with its parameters spread over the ranks, and with rank 0's random numbers.

    Args:
        model: A model that was built on the meta device, after `sw.parallelize`.
        build: Builds the same model, as in `lambda: Net(config)`. A transformers model needs none.
    """
    mesh = mesh_of_model(model)
    if mesh is None or ops.is_virtual(mesh):
        raise InputError("this model is on no real mesh. Call sw.parallelize on it first.")
    if build is None and not is_transformers(model):
        raise InputError(
            f"only the constructor of {type(model).__name__} knows its first values. "
            f"Pass it, as in sw.initialize(model, lambda: {type(model).__name__}(...))."
        )
    axes = len(Placements.of(next(filter(is_sharded, model.parameters()))))
    tensors = named_tensors(model)
    with progress("initialising", 2 * sum(tensor.numel() for _, tensor in tensors)) as advance:

        def spread(parameter: nn.Parameter) -> None:
            placements = Placements([Split(0) if parameter.dim() else Replicate()] * axes)
            parameter.data = ops.shard(parameter.detach(), mesh, str(placements))
            advance(parameter.numel())

        ops.enter_shared_random(mesh, True)
        try:
            with _each_new_parameter(spread):
                built = build() if build else _built_again(model)
        finally:
            ops.leave_shared_random()
        values = {
            **dict(built.named_parameters(remove_duplicate=False)),
            **dict(built.named_buffers(remove_duplicate=False)),
        }
        del built
        if lacking := [
            n for n, t in tensors if n not in values or values[n].shape != t.shape or values[n].is_meta
        ]:
            raise InputError(
                f"the constructor gives no values of the right shape for {some(lacking)}. "
                "Pass a function that builds this same model, and not on the meta device."
            )
        with torch.no_grad():
            for name, tensor in tensors:
                tensor.copy_(values.pop(name))
                mark_filled(tensor)
                advance(tensor.numel())
    finish_buffers(model)
