"""Replacements for parts of the program's own torch.compile. Each is handed the original."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .._compile.api import generates_itself, generator, joining_first
from .._compile.compilation import Compilation
from .._compile.dynamo import partitioned
from .._compile.eager_graphs import as_in_eager
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_ours, is_sharded
from .._model.blocks import forward_replaced
from .._model.state import ParallelState, uncompiled
from . import flex
from .dynamo_private import compiled_module_of, compiles_with
from .range_masks import RangeMask
from .tensor_methods import Method
from .torch_private import VMAP_ENTRY, versions


def compile_forward_only(original: Method, optimized: Any) -> None:
    """The hooks that join and compare a model's arguments would end its graph, so they run around it."""
    original(optimized)
    model = compiled_module_of(optimized)
    if not ParallelState.within(model) or uncompiled(model) is not model:
        return
    context = optimized.dynamo_ctx
    # The program may give the model another forward later.
    compiled = functools.lru_cache(1)(lambda forward: joining_first(model, context(forward)))

    def call(*args: Any, **kwargs: Any) -> Any:
        with forward_replaced(model, compiled(model.forward)):
            return model(*args, **kwargs)

    optimized.forward = call
    backend = compiles_with(context)
    if backend and generates_itself(model) and _is_our_generate(vars(model)["generate"]):
        options = {"propagate": False} | ({} if backend == "inductor" else {"inductor": False})
        vars(optimized)["generate"] = _until_replaced(model, generator(model, Compilation(False, options)))


def _is_our_generate(method: Any) -> bool:
    return isinstance(getattr(getattr(method, "func", None), "__self__", None), ParallelState)


def _until_replaced(model: Any, compiled: Method) -> Method:
    """The wrapper hands an assignment on to the model. What is assigned may call what it has replaced."""
    is_inside = False

    def generate(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside or _is_our_generate(model.generate):
            return compiled(*args, **kwargs)
        is_inside = True
        try:
            return model.generate(*args, **kwargs)
        finally:
            is_inside = False

    return generate


def partition_first(original: Method, backend: Any, graph: Any, inputs: list[Any], **kwargs: Any) -> Any:
    """Inductor's kernels take raw pointers, so it gets the rank's graph."""
    ours = [tensor for tensor in inputs if is_ours(tensor)]
    has_ranges = any(isinstance(tensor, RangeMask) for tensor in inputs)
    if not ours and not has_ranges:
        return original(backend, graph, inputs, **kwargs)
    calls = {getattr(node.target, "__name__", "") for node in graph.graph.nodes}
    # A block mask is small, but only a fused kernel makes it without a mask of length squared.
    if (
        VMAP_ENTRY in calls
        and not has_ranges
        and all(t.dim() <= 2 and not t.is_floating_point() for t in ours)
    ):
        compiled = original(backend, graph, _whole(inputs), **kwargs)
        return functools.partial(_on_whole, compiled)
    # A recording takes all ranks, but one alone may compute a metric from replicas.
    tracks = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in ours)
    is_local = not tracks and all(is_sharded(t) and Placements.of(t).is_whole for t in ours)
    if "flex_attention" in calls or is_local:
        return flex.with_fused_kernels()(as_in_eager(graph).forward)
    compilation = Compilation(False, {"inductor": True, "propagate": False})
    # Its CUDA graphs would not hold the collectives.
    compilation.inductor_options = {**backend.config, "triton.cudagraphs": False}
    return partitioned(graph, inputs, compilation)


def _on_whole(compiled: Method, *args: Any) -> Any:
    wholes = _whole(args)
    copies = [(tensor, whole) for tensor, whole in zip(args, wholes, strict=True) if is_ours(tensor)]
    before = versions([whole for _, whole in copies])
    results = compiled(*wholes)
    for (tensor, whole), version in zip(copies, before, strict=True):
        if (tensor.is_inference() and whole.is_inference()) or versions([whole]) != [version]:
            tensor.copy_(whole)
    return results


def _whole(values: Sequence[Any]) -> list[Any]:
    return [ops.full(value) if is_ours(value) else value for value in values]
