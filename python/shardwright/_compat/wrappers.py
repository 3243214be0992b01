"""When another library wraps a parallelized model: DDP and FSDP are refused, and peft is followed."""

import functools
import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._core.tensors import is_sharded
from .._model.state import ParallelState
from .imports import when_loaded

FSDP = "torch.distributed.fsdp"
INSTEAD = (
    'Give sw.parallelize a data-parallel axis instead, with inputs="S0" (and F0 placements for what FSDP '
    "does), and train in a plain loop: python_examples/finetune.py in shardwright's repository is a complete "
    "one, with evaluation and resume."
)


def _is_parallelized(value: Any) -> bool:
    tensors = value.parameters() if isinstance(value, nn.Module) else value if isinstance(value, list) else ()
    return any(type(tensor) in (Tensor, nn.Parameter) and is_sharded(tensor) for tensor in tensors)


def refuse_wrapped(model: nn.Module) -> None:
    kinds: tuple[type, ...] = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    if fsdp := sys.modules.get(FSDP):
        kinds += (fsdp.FullyShardedDataParallel, fsdp.FSDPModule)
    for module in model.modules():
        if isinstance(module, kinds):
            raise RuntimeError(
                f"[shardwright] {type(module).__name__} would sum the gradients too, so sw.parallelize needs "
                f"the model without it. {INSTEAD}"
            )


def _guard(owner: Any, name: str) -> None:
    original = owner.__init__

    @functools.wraps(original)
    def refuse_or_init(self: Any, *args: Any, **kwargs: Any) -> None:
        if _is_parallelized(args[0] if args else kwargs.get("module")):
            raise RuntimeError(
                f"[shardwright] this model is parallelized already, so {name} cannot wrap it, as Trainer and "
                f"Lightning try to. {INSTEAD}"
            )
        original(self, *args, **kwargs)

    owner.__init__ = refuse_or_init


def _guard_fsdp(fsdp: Any) -> None:
    _guard(fsdp.FullyShardedDataParallel, "FSDP")
    # fully_shard is a function that callers import by name, but it hands all parameters to this class.
    if groups := sys.modules.get(f"{FSDP}._fully_shard._fsdp_param_group"):
        _guard(groups.FSDPParamGroup, "fully_shard")


def _follow_tuner(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """peft's tuners call the model's forward directly, past the hooks that join and check its inputs."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    state = None if child is None else ParallelState.of(child)
    if state and isinstance(parent, getattr(tuners, "BaseTuner", ())):
        state.checked = False
        state.attach(parent)


def install() -> None:
    _guard(nn.parallel.DistributedDataParallel, "DistributedDataParallel")
    _guard(nn.DataParallel, "DataParallel")
    when_loaded(FSDP, _guard_fsdp)
    register_module_module_registration_hook(_follow_tuner)
