"""Every private name of PyTorch that the Python source uses, apart from those of dynamo_private.py and those
that patches.py replaces.

Importing this loads nothing that `import torch` has not: torch.distributed.checkpoint takes seconds, so the
functions that need it import it.
"""

# Other modules import these names from here.
# mypy: implicit-reexport
# ruff: noqa: F401

import datetime
import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass as without_torch_function
from torch._C import ScriptModule as CppModule
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _dispatch_key_parse, _dispatch_keys
from torch._C._distributed_c10d import FileStore, HashStore, PrefixStore, ProcessGroupGloo, Store, TCPStore
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch._compile import _disable_dynamo as disable_dynamo
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _get_default_store as default_store
from torch.jit._fuser import optimized_execution
from torch.jit._recursive import wrap_cpp_module as wrap_script_object
from torch.jit._script import script as script_module
from torch.jit._serialization import save as save_script
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_dispatch_mode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

#: What an operator on fake tensors raises if it cannot do without values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException)

# Tensors

#: The plugin's kShardedKey.
_SHARDED_KEY = _dispatch_key_parse("CustomRNGKeyId")
#: The plugin's kFirstUseKey.
_FIRST_USE_KEY = _dispatch_key_parse("TESTING_ONLY_GenericWrapper")
#: The plugin's kRecordKey.
_RECORD_KEY = _dispatch_key_parse("DeferredInit")


def plugin_above_autograd(is_on: bool) -> Any:
    """A scope with or without it. It is off in a dispatch mode, where new operators would go unnoticed."""
    return torch._C._SetExcludeDispatchKeyGuard(_FIRST_USE_KEY, not is_on)


def plugins_recorder(is_on: bool) -> Any:
    """The same for the recorder of graphs, which lies above dispatch modes too."""
    return torch._C._SetExcludeDispatchKeyGuard(_RECORD_KEY, not is_on)


def passing_our_keys(operator: HigherOrderOperator) -> HigherOrderOperator:
    """Such an operator dispatches in Python, and knows no kernel for the plugin's keys."""
    for key in (_FIRST_USE_KEY, _SHARDED_KEY):
        operator.fallthrough(key)
    return operator


def outside_transforms() -> Any:
    """A scope in which torch.func wraps no new tensor, so that the plugin can read its own bookkeeping."""
    return torch._C._DisableFuncTorch()


def without_transforms(tensor: Tensor) -> Tensor | None:
    """The tensor inside torch.func's wrappers, or None if a transform may differentiate or map over it."""
    while is_functorch_wrapped_tensor(tensor):
        is_constant = torch._C._functorch.is_gradtrackingtensor(tensor) and not tensor.requires_grad
        if not is_constant or (tensor.is_floating_point() and torch.autograd.forward_ad._current_level >= 0):
            return None
        tensor = get_unwrapped(tensor)
    return tensor


def has_sharded_key(tensor: Tensor) -> bool:
    """Runs no operator, so no transform, mode or tracer sees the question."""
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return _dispatch_keys(tensor).has(_SHARDED_KEY)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Numbers that change with every write in place. Inference tensors keep no count."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The tables of register_hook and of register_post_accumulate_grad_hook."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [{} if table is None else table for table in tables]


#: A context at whose end the tensor counts as many writes as before.
keeping_version: Callable[[Tensor], Any] = torch.autograd.grad_mode._unsafe_preserve_version_counter


def swap_tensor_impl(first: Tensor, second: Tensor) -> None:
    """Unlike torch.utils.swap_tensors, this allows weak references, which an RNN keeps to its weights."""
    torch._C._swap_tensor_impl(first, second)


def tensor_without_data(
    kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu"
) -> Any:
    """An instance of a subclass that has __torch_dispatch__."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device(device))


# Operators


#: The schema of an operator's overload.
schema_of: Callable[[Any], Any] = attrgetter("_schema")


def operator_name(op: Any) -> Any:
    """Such as "mylib::op", for an overload, a packet or a custom_op. Anything else stays as it is."""
    if isinstance(op, OpOverload):
        return op.name()
    return getattr(op, "_qualified_op_name", None) or getattr(op, "_qualname", op)


#: The name of the call with which `vmap` begins in a graph of Dynamo's.
VMAP_ENTRY = torch._C._functorch._vmap_increment_nesting.__name__
#: Adds to many tensors with few kernels.
foreach_add = torch._foreach_add
#: Copies to many tensors. Sources that must be gathered first travel together.
foreach_copy = torch._foreach_copy_
#: The operator that attention becomes on the CPU. It takes meta tensors too.
fused_cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu


def eager_grouped_product(rows: Tensor, weight: Tensor, offs: Tensor) -> Any:
    """As the experts of transformers make it outside Dynamo."""
    from transformers.integrations import moe

    return moe._grouped_mm(rows, weight, offs)


# What is in force on this thread


def is_under_dispatch_mode() -> bool:
    """Such as FlopCounterMode, or a selective checkpoint."""
    return bool(torch._C._len_torch_dispatch_stack())


def is_in_autograd_function() -> bool:
    """Whether this is inside the forward of a torch.autograd.Function."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def saved_tensors_packer() -> object:
    """The first function of the innermost torch.autograd.graph.saved_tensors_hooks, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]


def is_tracing() -> bool:
    """Whether torch.jit.trace is recording. Unlike torch.jit.is_tracing, Dynamo does not answer for it."""
    return bool(torch._C._get_tracing_state())


#: A number of its own for each backward pass, or -1 outside one.
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def has_saved_tensors_hooks() -> bool:
    """Whether this is inside torch.autograd.graph.saved_tensors_hooks, as under a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


# Modules


#: The module's own tables, by name or by a hook's handle. A write to one changes the module, unchecked.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
#: Those that the next call will use, which a parametrization may have computed.
rnn_weights: Callable[[nn.RNNBase], Sequence[Tensor | None]] = attrgetter("_flat_weights")


#: The attribute in which Module.compile keeps what it calls in place of the hooks and forward.
COMPILED_CALL = "_compiled_call_impl"


#: The method that runs a module's hooks around its forward. An entry in the module's own dict comes first.
CALL_WITH_HOOKS = "_call_impl"


def hooks_of(module: nn.Module) -> list[Any]:
    """All that run around its forward and its backward."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for table in tables for hook in table.values()]


def global_forward_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of hooks for all modules: before forward, after it, and which run after an exception too."""
    return (
        nn.modules.module._global_forward_pre_hooks,
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_forward_hooks_always_called,
    )


def set_forward_hooks(module: nn.Module, before: dict[int, Any], after: dict[int, Any]) -> None:
    """Gives the module other tables, so that one that shared them keeps its hooks."""
    vars(module).update(_forward_pre_hooks=before, _forward_hooks=after)


def convert_by_assignment(module: nn.Module) -> None:
    """Has `to` and its kin put new tensors into the module's tables. PyTorch cannot swap fake ones."""

    def convert(change: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        for part in module.modules() if recurse else [module]:
            for table in (own_parameters(part), own_buffers(part)):
                table.update({name: change(own) for name, own in table.items() if own is not None})
        return module

    vars(module)["_apply"] = convert


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> Any:
    """What Module.to does to each parameter, gradient and buffer."""
    return module._apply(convert, recurse=recurse)


def is_state_dict(value: object) -> bool:
    """Whether a module's state_dict() made this."""
    return hasattr(value, "_metadata")


def keeps_state_plainly(module: nn.Module) -> bool:
    """Whether its state_dict is just its own tensors and its children's entries, and loading just copies."""
    methods = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict")
    hooks = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
    return not any(getattr(module, name) for name in hooks) and all(
        getattr(getattr(module, name), "__func__", None) is getattr(nn.Module, name)
        for name in (*methods, "get_extra_state", "set_extra_state")
    )


# Optimizers


#: How often a scheduler has been stepped.
steps_taken: Callable[[Any], int] = attrgetter("_step_count")


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
    """The ordered tables of its hooks before and after a step."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def muon_parts() -> tuple[Callable[..., Tensor], Callable[..., float]]:
    """Muon's orthogonalisation of one matrix, and its learning rate for a shape."""
    from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz

    return _zeropower_via_newtonschulz, _adjust_lr


# Serialization


def tensor_globals() -> dict[str, Any]:
    """What torch.load(weights_only=True) lets a pickle use, by name."""
    from torch._weights_only_unpickler import _get_allowed_globals

    return dict(_get_allowed_globals())


def load_archive(file: Any, unpickler: type, **options: Any) -> Any:
    """Unlike torch.load, this takes no TorchScript or older format, and no variable changes its unpickler."""
    with torch.serialization._open_zipfile_reader(file) as archive:
        return torch.serialization._load(archive, "cpu", SimpleNamespace(Unpickler=unpickler), **options)


# Process groups


def set_group_timeout(timeout: datetime.timedelta, group: Any) -> None:
    """torch 2.11 has no public name for it."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def gloo_group(store: Store, rank: int, ranks: int, timeout: datetime.timedelta) -> Any:
    """A process group that has no name yet."""
    group, gloo = dist.ProcessGroup(store, rank, ranks), ProcessGroupGloo(store, rank, ranks, timeout)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


def mesh_without_groups(members: Tensor, names: tuple[str, ...], rank: int) -> DeviceMesh:
    """A CPU mesh as `rank` sees it, which needs no job."""
    return DeviceMesh("cpu", members, mesh_dim_names=names, _init_backend=False, _rank=rank)


# torch.distributed.checkpoint


def storage_info(path: str, offset: int, length: int) -> Any:
    """Where a block lies, as a checkpoint's metadata has it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(path, offset, length)


def flat_state(state: Any) -> dict[str, Any]:
    """The values under the keys that dcp.save gives them. Raises ValueError if two keys collide."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return flatten_state_dict(state)[0]


def state_dict_stager() -> Any:
    """What dcp.async_save copies a state with by default."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    return StateDictStager()


# TorchScript


#: The C++ module behind a ScriptModule.
script_object: Callable[[Any], Any] = attrgetter("_c")
#: Makes a callable of a name and a graph.
function_from_graph: Callable[[str, Any], Any] = torch._C._create_function_from_graph

# Pipelines


def pipeline_order(schedule: str, ranks: int, stages: int, batches: int) -> list[list[tuple[str, int]]]:
    """Per rank, what the class of that name in torch.distributed.pipelining has it do, in order: the name of
    each action, such as "FORWARD", and its stage."""
    from torch.distributed import pipelining

    kind = getattr(pipelining, schedule)
    own = [
        SimpleNamespace(num_stages=stages, group_size=ranks, group_rank=0, submod=None)
        for _ in range(stages // ranks)
    ]
    is_single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    order = kind(own[0] if is_single else own, batches).pipeline_order
    return [[(a.computation_type.name, a.stage_index) for a in order[rank] if a] for rank in range(ranks)]


def saves_through_hooks(node: Any) -> bool:
    """Whether an autograd node has its saved tensors from a hook, as under a checkpoint."""
    kind: type = type(node)
    for name in _saved_names(kind):
        saved = getattr(node, name)
        if any(own.unpack_hook for own in (saved if isinstance(saved, tuple) else [saved])):
            return True
    return False


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


#: The tensor of which it is a view, or None.
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
