"""When another library wraps a parallelized model: DDP and FSDP are refused, and peft is followed."""

import sys
from typing import Any

import torch
from torch import nn

from .._checkpoint.adapters import is_peft
from .._core.errors import InputError
from .._core.tensors import is_ours
from .._model.review import note_registration
from .._model.state import ParallelState
from .tensor_methods import Method

FSDP = "torch.distributed.fsdp"
DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
INSTEAD = (
    'Give sw.parallelize a data-parallel axis instead, with inputs="S0" (and F0 placements for what FSDP '
    "does). Lightning and Fabric take the strategies in shardwright.lightning."
)


def refuse_wrapped(model: nn.Module) -> None:
    kinds: tuple[type, ...] = DATA_PARALLEL
    if fsdp := sys.modules.get(FSDP):
        kinds += (fsdp.FullyShardedDataParallel, fsdp.FSDPModule)
    for module in model.modules():
        if isinstance(module, kinds):
            raise InputError(
                f"{type(module).__name__} would sum the gradients too, so sw.parallelize needs "
                f"the model without it. {INSTEAD}"
            )


def _refuse_parallelized(value: Any, wrapper: str) -> None:
    tensors = value.parameters() if isinstance(value, nn.Module) else value if isinstance(value, list) else ()
    if any(map(is_ours, tensors)):
        raise InputError(f"this model is parallelized already, so {wrapper} cannot wrap it. {INSTEAD}")


def refusing(wrapper: str, original: Method, /, self: Any, *args: Any, **kwargs: Any) -> None:
    """For a constructor whose first argument is a module or a list of parameters."""
    _refuse_parallelized(args[0] if args else kwargs.get("module"), wrapper)
    original(self, *args, **kwargs)


def on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Runs whenever a module gets a submodule. DDP takes its own before it sends anything."""
    if child is None or torch.compiler.is_dynamo_compiling():
        return
    note_registration(parent)
    for kind in DATA_PARALLEL:
        if isinstance(parent, kind):
            _refuse_parallelized(child, kind.__name__)
    # peft's tuners call the model's forward directly, past the hooks that join and check its inputs.
    # A learned prompt is made for the batch before the model is called, and so needs the whole batch.
    tuner = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", ())
    follows = isinstance(parent, tuner) or (is_peft(parent) and not isinstance(child, tuner))
    if follows and (state := ParallelState.of(child)):
        state.called = False
        state.attach(parent)
