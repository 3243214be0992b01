"""Replacements for what fine-tuning does to a model. Each is handed the original."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core.custom import register_rule
from .._core.placements import Placements
from .._core.tensors import is_ours
from .._model import late
from .._model.state import STATE, parallelized_models
from .tensor_methods import Method


def keep_placements(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For resizing the embeddings, which makes plain tensors of the new size."""

    def tables() -> dict[tuple[int, str], Tensor]:
        modules = model.get_input_embeddings(), model.get_output_embeddings()
        found = [(k, module) for k, module in enumerate(modules) if isinstance(module, nn.Module)]
        return {(k, name): p for k, module in found for name, p in module.named_parameters()}

    owners = [owner for owner in [model, *parallelized_models] if STATE in vars(owner)]
    owner = next((owner for owner in owners if model in owner.modules()), None)
    before = {key: (Placements.of(p), p.shape) for key, p in tables().items() if is_ours(p)} if owner else {}
    result = original(model, *args, **kwargs)
    if owner and before:
        state, now = vars(owner)[STATE], tables()
        resized = {now[key]: words for key, (words, shape) in before.items() if now[key].shape != shape}
        late.place(resized, state.mesh, state.storage)
        state.take_stock(owner)
    return result


def with_rules_for_4_bits(original: Any) -> Any:
    """The packed weights stay whole, and each rank multiplies its own rows."""
    for name, terms in (("gemm_4bit", 6), ("gemv_4bit", 3)):
        if hasattr(torch.ops.bitsandbytes, name):
            register_rule(f"bitsandbytes::{name}", f"... _{',' * terms} -> ... _")
    return original


def pack_shards(original: Method, hooks: Any, pin_memory: bool = False, *args: Any, **kwargs: Any) -> None:
    original(hooks, pin_memory, *args, **kwargs)
    whole = hooks.pack_hook

    def pack(tensor: Tensor) -> Any:
        if not is_ours(tensor):
            return whole(tensor)
        return tensor.device, tensor.detach().to("cpu", non_blocking=pin_memory)

    hooks.pack_hook = pack


def unsort_by_copy(original: Method, rows: Tensor, order: Tensor) -> Any:
    """Without gradients it inverts the order on the GPU, which the host would then have to read again."""
    if is_ours(rows) and is_ours(order):
        return torch.empty_like(rows).index_copy_(0, order, rows)
    return original(rows, order)


class _AddressesOfEmbeddings(TorchFunctionMode):
    """Numbers that are equal for tied weights. No other tensor gets one, since a kernel might follow it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.data_ptr and is_ours(args[0]):
            tables = self.model.get_input_embeddings(), self.model.get_output_embeddings()
            if any(getattr(table, "weight", None) is args[0] for table in tables):
                return id(args[0].untyped_storage())
        return function(*args, **(kwargs or {}))


def merge_adapters(original: Method, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _AddressesOfEmbeddings(tuner.model):
        return original(tuner, *args, **kwargs)
