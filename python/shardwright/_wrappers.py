"""When another library wraps a parallelized model: DDP and FSDP are refused, and peft is followed."""

import functools
import importlib.abc
import importlib.machinery
import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ._inputs import ModelCalls
from ._tensors import is_sharded

FSDP = "torch.distributed.fsdp"


def _is_parallelized(value: Any) -> bool:
    tensors = value.parameters() if isinstance(value, nn.Module) else value if isinstance(value, list) else ()
    return any(type(tensor) in (Tensor, nn.Parameter) and is_sharded(tensor) for tensor in tensors)


def _guard(owner: Any, name: str) -> None:
    original = owner.__init__

    @functools.wraps(original)
    def refuse_or_init(self: Any, *args: Any, **kwargs: Any) -> None:
        if _is_parallelized(args[0] if args else kwargs.get("module")):
            raise RuntimeError(
                f"[shardwright] this model is parallelized already, so {name} cannot wrap it, as Trainer and "
                'Lightning try to. Give sw.parallelize a data-parallel axis instead, with inputs="S0" (and '
                "F0 placements for what FSDP does), and train in a plain loop: python_examples/finetune.py "
                "in shardwright's repository is a complete one, with evaluation and resume."
            )
        original(self, *args, **kwargs)

    owner.__init__ = refuse_or_init


def _guard_fsdp() -> None:
    _guard(sys.modules[FSDP].FullyShardedDataParallel, "FSDP")
    # fully_shard is a function that callers import by name, but it hands all parameters to this class.
    if groups := sys.modules.get(f"{FSDP}._fully_shard._fsdp_param_group"):
        _guard(groups.FSDPParamGroup, "fully_shard")


class _WhenFsdpLoads(importlib.abc.MetaPathFinder):
    """Importing FSDP takes a second, which programs that do not use it are spared."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == FSDP else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_guard(module: Any) -> None:
                execute(module)
                _guard_fsdp()

            spec.loader.exec_module = execute_and_guard  # type: ignore[method-assign]
        return spec


def _follow_tuner(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """peft's tuners call the model's forward directly, past the hooks that join and check its inputs."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    if child is not None and isinstance(parent, getattr(tuners, "BaseTuner", ())):
        for calls in ModelCalls.of(child):
            calls.checked = False
            calls.attach(parent)


def install() -> None:
    _guard(nn.parallel.DistributedDataParallel, "DistributedDataParallel")
    _guard(nn.DataParallel, "DataParallel")
    if FSDP in sys.modules:
        _guard_fsdp()
    else:
        sys.meta_path.insert(0, _WhenFsdpLoads())
    register_module_module_registration_hook(_follow_tuner)
