"""All that shardwright changes in PyTorch and in other libraries, and the making of those changes.

Importing shardwright makes none of them. Most wait for the first mesh, before which no tensor is sharded.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
import warnings
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from .._checkpoint import background
from .._core.custom import register_rule
from .._loops.patches import LOOP_PATCHES
from .._model.review import note_registration
from .._optim import low_bit, muon
from . import (
    attention_inputs,
    beams,
    compiling,
    cuda_graphs,
    dcp,
    flex,
    graph_masks,
    loaders,
    sampling,
    training,
    tuning,
    wrappers,
    writers,
)
from . import tensor_methods as methods
from .patch import Patch, around
from .torch_private import passing_our_keys

DCP, FSDP = "torch.distributed.checkpoint", "torch.distributed.fsdp"
CAPTURING = "while Dynamo captures, during a call of what `sw.compile` returned"
READS_MEMORY = "It reads the tensor's memory without asking the dispatcher"


def _with_rules_for_grouped_products(original: methods.Method) -> methods.Method:
    operator = "transformers::grouped_mm_fallback"
    register_rule(operator, "_ k, _ k n, _ -> _ n", reduces="k")
    if hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        register_rule(f"{operator}_backward", "_ k, _ k n, _, _ n -> _ k, _ k n", reduces="n")
    return original


PATCHES = (
    Patch("torch:Tensor.tolist", f"{READS_MEMORY}. A sharded tensor is gathered first.", methods.tolist),
    Patch("torch:Tensor.numpy", f"{READS_MEMORY}. A sharded tensor gives a read-only copy.", methods.numpy),
    Patch("torch:Tensor.new", "It refuses a dispatch key that it does not know.", methods.new),
    Patch("torch:Tensor.new_tensor", "It refuses a dispatch key that it does not know.", methods.new),
    Patch(
        "torch:Tensor.__reduce_ex__", f"{READS_MEMORY}. A sharded tensor is pickled whole.", methods.pickle
    ),
    Patch("torch:Tensor.__repr__", "Printing shows the layout, and never communicates.", methods.describe),
    Patch("torch:Tensor.__deepcopy__", f"{READS_MEMORY}. A copy keeps the layout.", methods.deep_copy),
    Patch("torch.nn:Parameter.__deepcopy__", "A copy keeps its dtypes for communication.", methods.deep_copy),
    Patch(
        "torch:Tensor.__setitem__",
        "Assigning a tensor without dims compares data pointers, which a sharded tensor lacks.",
        methods.Assignment,
    ),
    *(
        Patch(
            f"torch:Tensor.{name}",
            f"`{DCP}` finds a tensor's shards through it. Plain tensors do not have it.",
            functools.partial(methods.AddedMethod, function),
            adds=True,
        )
        for name, function in dcp.METHODS.items()
    ),
    Patch(
        "torch.nn:Module.to_empty",
        "A module with sharded parameters keeps its memory. New memory would pass as initialized.",
        around(training.to_empty),
    ),
    Patch(
        "torch.nn:Module.load_state_dict",
        "With `assign=True`, sharded tensors take the given values and dtypes, and keep their placements.",
        around(loaders.load_module),
    ),
    Patch(
        "torch.nn:RNNBase.flatten_parameters",
        "cuDNN cannot move sharded weights into one buffer, so they stay where they are.",
        around(training.flatten_parameters),
    ),
    Patch(
        "torch.optim:Optimizer.load_state_dict",
        "The loaded state of a sharded parameter takes that parameter's layout.",
        around(training.load_optimizer),
    ),
    Patch(
        "torch.optim:Optimizer.state_dict",
        "It notes the optimizer, so that a save knows which of its tensors are replicas.",
        around(training.note_optimizer),
    ),
    Patch(
        "torch.autograd:_make_grads",
        "The ranks compare a plain gradient that is passed to `backward` or `grad` for a model's output.",
        around(training.compare_gradients),
    ),
    Patch(
        "torch:_TorchCompileInductorWrapper.__call__",
        "Inductor's kernels take raw pointers, so a graph over sharded tensors is partitioned first.",
        around(compiling.partition_first),
    ),
    Patch(
        "torch._dynamo.eval_frame:OptimizedModule._initialize",
        "The hooks of a parallelized model run around its graph, which they would otherwise end. Its "
        "`generate` runs from graphs.",
        around(compiling.compile_forward_only),
    ),
    Patch(
        "torch._dynamo.variables.builder:VariableBuilder._wrap",
        "An attention mask that is kept as ranges enters a graph as an ordinary tensor does.",
        around(graph_masks.as_ordinary_input),
    ),
    Patch(
        "torch._functorch.autograd_function:custom_function_call",
        "An autograd function under `torch.func` passes over the dispatch keys of a sharded tensor.",
        passing_our_keys,
    ),
    Patch(
        "torch._higher_order_ops.flex_attention:FlexAttentionHOP.__call__",
        "FlexAttention is no operator of the dispatcher. Each rank runs it on its own queries.",
        around(flex.attend),
    ),
    *(
        Patch(
            f"transformers.masking_utils:{name}",
            "A mask is computed from indices that are split as the batch and the sequence are.",
            around(replacement),
        )
        for name, replacement in (
            ("_preprocess_mask_arguments", attention_inputs.note_embeddings),
            ("_non_vmap_expansion_sdpa", attention_inputs.split_indices),
            ("_vmap_expansion_sdpa", attention_inputs.split_mapped_indices),
        )
    ),
    Patch(
        "transformers.integrations.moe:_grouped_mm_fallback",
        "Under `sw.compile` this operator may stand for `grouped_mm`, so it gets a rule for split columns.",
        _with_rules_for_grouped_products,
    ),
    Patch(
        "transformers.masking_utils:AttentionMaskInterface.__getitem__",
        "The mask of a long, split sequence is kept as a range of keys for each query.",
        around(attention_inputs.choose_mask_maker),
    ),
    Patch(
        "transformers.generation.logits_process:TopPLogitsWarper.__call__",
        "Over a split vocabulary, sums of probabilities find the lowest score that stays, without a sort.",
        around(sampling.top_p),
    ),
    Patch(
        "transformers.generation.utils:GenerationMixin._beam_search",
        "A beam stays with its sample, so each rank reorders its own rows of the cache.",
        around(beams.search),
    ),
    Patch(
        "transformers.cache_utils:Cache.update",
        "A key head that several ranks share is put together first, so that the cache never travels.",
        around(attention_inputs.cache_whole_heads),
    ),
    Patch(
        "transformers.cache_utils:StaticLayer.lazy_initialization",
        "Under `sw.compile`, a static cache is made with the splits of its first keys and values.",
        around(attention_inputs.cache_like_states),
    ),
    Patch(
        "torch.nn.modules.module:register_module_module_registration_hook",
        "One hook refuses DDP and `DataParallel` around a parallelized model, and follows peft's wrappers.",
    ),
    Patch(
        "torch.nn.modules.module:register_module_parameter_registration_hook",
        "One hook tells a parallelized model that it may have a new parameter.",
    ),
    Patch(
        "torch.distributed:distributed_c10d",
        "A kernel at the key `BackendSelect` counts the program's own collectives, to tell a rank that waits "
        "in one from a rank that is slow. On a mesh's NCCL group it may first have the hosts meet.",
    ),
    Patch(
        "torch.distributed:ProcessGroup.shutdown",
        "`destroy_process_group` waits for a save that runs in the background, and compares what the last "
        "calls have read.",
        around(background.before_shutdown),
    ),
    Patch(
        "torch.autograd.graph:save_on_cpu.__init__",
        "Of a sharded tensor, only this rank's shard goes to the host.",
        around(tuning.pack_shards),
    ),
    Patch(
        "torch.optim._muon:_single_tensor_muon",
        "Each sharded matrix is orthogonalised by one rank.",
        around(muon.step),
    ),
    Patch(
        "torchao.optim.adam:_AdamBase.step",
        "Each rank steps its own blocks of a sharded parameter, and keeps only their quantized state.",
        around(low_bit.step),
    ),
    Patch(
        "peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge",
        "It compares data pointers to see whether the embeddings are still tied.",
        around(tuning.merge_adapters),
    ),
    Patch(
        "bitsandbytes.autograd._functions:matmul_4bit",
        "The products with 4-bit weights get rules, so that a split batch stays split.",
        tuning.with_rules_for_4_bits,
    ),
    Patch(
        "transformers.modeling_utils:PreTrainedModel._resize_token_embeddings",
        "The resized tables get the placements of the old ones.",
        around(tuning.keep_placements),
    ),
    Patch(
        "transformers.integrations.moe:_unsort",
        "Experts' rows go back by the order that the host has read already, also without gradients.",
        around(tuning.unsort_by_copy),
        optional=True,
    ),
    Patch(
        f"{FSDP}.fully_sharded_data_parallel:FullyShardedDataParallel.__init__",
        "It refuses a parallelized model, whose gradients are summed already.",
        around(functools.partial(wrappers.refusing, "FSDP")),
    ),
    Patch(
        f"{FSDP}._fully_shard._fsdp_param_group:FSDPParamGroup.__init__",
        "It refuses a parallelized model for `fully_shard`, which programs import by name.",
        around(functools.partial(wrappers.refusing, "fully_shard")),
    ),
    Patch(
        f"{DCP}.state_dict_saver:_save_state_dict",
        "`dcp.save` keeps the first of replicas that have drifted, and refuses those that are far apart.",
        around(writers.keep_first_replica),
    ),
    Patch(
        f"{DCP}.state_dict:_maybe_full_or_cpu_state_dict",
        "With `full_state_dict=True`, `get_model_state_dict` and its kin gather sharded tensors.",
        around(writers.gather_full_state),
    ),
    Patch(
        f"{DCP}._state_dict_stager:StateDictStager._offload_tensor",
        "`dcp.async_save` copies only this rank's shards of a sharded tensor.",
        around(writers.stage_tensor),
    ),
    Patch(
        f"{DCP}.staging:BlockingAsyncStager.stage",
        "It copies through data pointers, so a state with sharded tensors goes to `StateDictStager`.",
        around(writers.stage_state),
    ),
    Patch(
        f"{DCP}._async_thread_executor:_ThreadBasedAsyncCheckpointExecutor.execute_save",
        "The thread of `dcp.async_save` gets a copy of the default process group, which training is using.",
        around(writers.use_own_group),
    ),
    Patch(
        f"{DCP}._async_process_executor:_ProcessBasedAsyncCheckpointExecutor.execute_save",
        "Replicas are compared before the process of `dcp.async_save` gets them.",
        around(writers.compare_before_handover),
    ),
    Patch(
        f"{DCP}.filesystem:_FileSystemWriter.prepare_local_plan",
        "It refuses to write safetensors that would silently drop blocks of a sharded tensor.",
        around(writers.refuse_lost_blocks),
    ),
    Patch(
        "transformers.modeling_utils:PreTrainedModel.save_pretrained",
        "Sharded weights are gathered first, so every rank must call it.",
        around(writers.gather_model),
    ),
    Patch(
        "peft.peft_model:get_peft_model_state_dict",
        "Sharded adapters are gathered for `save_pretrained`, so every rank must call that.",
        around(writers.gather_adapters),
    ),
    *(
        Patch(
            f"torch.cuda:CUDAGraph.{method.__name__}",
            "Views of sharded tensors follow a replay's writes, and a replay draws the first rank's numbers.",
            around(method),
        )
        for method in (cuda_graphs.capture_begin, cuda_graphs.capture_end, cuda_graphs.replay)
    ),
    *LOOP_PATCHES,
    Patch(
        "torch.distributed:Backend.register_backend",
        'The backend `"shardwright"` is registered, for CPU ranks that share memory.',
        when="at import",
    ),
    Patch(
        "builtins:len",
        "A tensor's length is a number that notes how the model compares and rounds it.",
        when="during one call of the model, in the trial of `sw.step`",
    ),
    Patch("sys:meta_path", "A finder patches the modules of this table that are imported later."),
    Patch(
        "torch._C:_jit_override_can_fuse_on_gpu",
        "TorchScript's GPU fuser is turned off: its kernels take raw pointers.",
        when="from the first sharded CUDA tensor on",
    ),
    Patch(
        "torch.nn:SyncBatchNorm",
        "The model's instances become ordinary batch norms, since a sharded batch is the whole batch.",
        when="by `sw.parallelize`, on that model",
    ),
    Patch(
        "torch.nn:Module.register_forward_pre_hook",
        "Hooks on the model and its backbone, and a wrapper of `generate`, place and compare the inputs. "
        "Scripting is refused.",
        when="by `sw.parallelize`, on that model",
    ),
    Patch(
        "torch.optim.optimizer:register_optimizer_step_pre_hook",
        "Hooks have an optimizer of that model step master weights, or a state that is split or offloaded.",
        when="by `sw.parallelize`, with `master_dtype`, `split_optimizer` or `offload`",
    ),
    Patch(
        "torch.nn.modules.module:_global_forward_hooks",
        "Hooks before and after every module tell the log which one is running.",
        when="inside `sw.traffic` and `sw.explain`",
    ),
    Patch(
        "torch._dynamo.convert_frame:_compile",
        "It makes the next changes for whatever Dynamo captures during such a call, and at no other time.",
        when="from the first call of what `sw.compile` returned",
    ),
    Patch(
        "torch._dynamo:config.skip_nnmodule_hook_guards",
        "It is turned off, so that a hook that is added after the first call takes effect.",
        when=CAPTURING,
    ),
    Patch(
        "torch._dynamo:config.use_numpy_random_stream",
        "It is turned on, so that `numpy.random` ends the graph, and draws what it draws in eager code.",
        when=CAPTURING,
    ),
    Patch(
        "torch._dynamo:config.specialize_float",
        "It is turned on, so that a Python float stays a constant where sizes become symbols.",
        when=CAPTURING,
    ),
    Patch(
        "torch._dynamo:config.skip_fwd_side_effects_in_bwd_under_checkpoint",
        "It is turned on, so that a checkpointed block may change Python's state, in forward only.",
        when=CAPTURING,
    ),
    Patch(
        "torch._dynamo:config.suppress_errors",
        "It is turned on for a model in several graphs, so that a part which Dynamo fails on runs eagerly.",
        when="during a call of what `sw.compile` returned",
    ),
    Patch(
        "torch._dynamo:config.recompile_limit",
        "It is at least 32, since prompts, further tokens and a batch of one row each need a capture.",
        when="during `generate` of a compiled model",
    ),
    Patch(
        "torch.compiler:config.dynamic_sources",
        "A static cache's length is added, so that one capture serves all lengths.",
        when="during `generate` of a compiled model",
    ),
    Patch(
        "torch._dynamo.variables.misc:LoggingLoggerVariable.call_method",
        "A logger's notices do not end the graph. They are logged once it has run.",
        when=CAPTURING,
    ),
    *(
        Patch(
            f"torch.cuda:CUDAGraph.{name}",
            "A graph that leaves memory unfreed is refused a second launch.",
            when="by the allocator, with `auto_free_on_launch=False`",
        )
        for name in ("capture_begin", "replay")
    ),
)

#: The new attributes, by target.
applied: dict[str, Any] = {}


def _patches_of(module: str) -> list[Patch]:
    return [patch for patch in PATCHES if patch.replace and patch.target.startswith(f"{module}:")]


def _patch(module: ModuleType) -> None:
    """A release that has renamed something must still import, and work with plain tensors."""
    for patch in _patches_of(module.__name__):
        *owners, name = patch.target.partition(":")[2].split(".")
        try:
            owner = functools.reduce(getattr, owners, module)
            original = None if patch.adds else getattr(owner, name)
        except AttributeError as error:
            if not patch.optional:
                warnings.warn(
                    f"[shardwright] this release of {module.__name__} may not take sharded tensors: {error}",
                    stacklevel=1,
                )
            continue
        assert patch.replace
        applied[patch.target] = patch.replace(original)
        setattr(owner, name, applied[patch.target])


class _PatchingLoader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _patch(module)


class _Finder(importlib.abc.MetaPathFinder):
    """Importing the patched libraries takes seconds, which programs that never use them are spared."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if _patches_of(name) else []
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and not isinstance(spec.loader, _PatchingLoader):
            spec.loader = _PatchingLoader(spec.loader)
        return spec or None


@functools.cache
def apply() -> None:
    """Makes the changes that are due at the first mesh."""
    for name in {patch.target.partition(":")[0] for patch in PATCHES}:
        if module := sys.modules.get(name):
            _patch(module)
    sys.meta_path.insert(0, _Finder())
    register_module_module_registration_hook(wrappers.on_wrapping)
    register_module_parameter_registration_hook(note_registration)


def _define_mesh(*args: Any) -> Any:
    apply()
    return torch.ops.shardwright.define_mesh.default.decompose(*args)


# Every mesh comes from this operator, whether Python, TorchScript or C++ calls it. It has no tensor argument,
# so the dispatcher runs a kernel at this key before the plugin's.
_library = torch.library.Library("shardwright", "IMPL")
_library.impl("define_mesh", _define_mesh, "BackendSelect")
