"""Replacements for the calls that make transformers' masks and caches. Each is handed the original.

Both are made of sizes alone, so no operator would learn how they should be split.
"""

import dataclasses
import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from .._core.custom import watchers
from .._core.ops import ops
from .._core.placements import Placements, Replicate, Split
from .._core.tensors import full, is_ours
from .._model.entries import Scopes
from .._model.state import STATE, parallelized_models
from . import range_masks
from .tensor_methods import Method
from .torch_private import is_compiled, is_under_dispatch_mode, without_transforms

#: Its `embeddings` refers to those of the mask that this thread is making.
_making = threading.local()
#: In a graph, a thin tensor that lies as they do. It costs little if no mask follows.
_captured: dict[str, Tensor | None] = {"embeddings": None}
#: The plugin splits the rows of no shorter mask.
FEWEST_TOKENS = 128
#: Over a split sequence, a longer mask is kept as ranges.
MOST_DENSE_TOKENS = 4096


def note_embeddings(original: Method, config: Any, inputs_embeds: Tensor, *args: Any, **kwargs: Any) -> Any:
    results = original(config, inputs_embeds, *args, **kwargs)
    if torch.compiler.is_compiling():
        if _is_captured() and inputs_embeds.size(1) >= max(FEWEST_TOKENS, inputs_embeds.size(2)):
            _captured["embeddings"] = inputs_embeds.detach().new_empty((*inputs_embeds.shape[:2], 1))
        return results
    _making.embeddings = weakref.ref(inputs_embeds) if is_ours(inputs_embeds) else None
    # Models make their kinds of mask in the order of a set, which differs between processes. With the padding
    # gathered first, each kind takes the same collectives.
    early_exit, padding, *rest = results
    if not early_exit and is_ours(padding) and len(set(getattr(config, "layer_types", None) or ())) > 1:
        padding = ops.reshard(padding, str(Placements.whole(len(Placements.of(padding)))))
    return early_exit, padding, *rest


def split_indices(original: Method, samples: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Any:
    if torch.compiler.is_compiling():
        is_long = _is_captured() and len(queries) >= FEWEST_TOKENS
        embeddings = _captured["embeddings"] if is_long else None
        if is_long:
            _captured["embeddings"] = None
    else:
        embeddings = (noted := vars(_making).pop("embeddings", None)) and noted()
    if embeddings is not None:
        samples, queries = (
            ops.split_mask_indices(t, embeddings, dim) for dim, t in enumerate((samples, queries))
        )
    return original(samples, heads, queries, keys)


def choose_mask_maker(original: Method, makers: Any, name: str) -> Any:
    make = original(makers, name)
    return make if name != "sdpa" or torch.compiler.is_compiling() else functools.partial(_as_ranges, make)


def _as_ranges(make: Method, *args: Any, **options: Any) -> Any:
    noted = getattr(_making, "embeddings", None)
    if args or (embeddings := noted and noted()) is None or not _takes_ranges(embeddings, options):
        return make(*args, **options)

    def made(**changes: Any) -> Any:
        _making.embeddings = weakref.ref(embeddings)
        return make(**options | changes)

    def strip(first: int) -> Tensor:
        width = min(range_masks.STRIP, embeddings.size(1) - first)
        skips = [key for key in options if key.startswith("allow_is_")]
        never = dict.fromkeys([*skips, "allow_is_causal_skip"], False)
        columns: Tensor = made(kv_offset=first, kv_length=width, attention_mask=None, **never)
        return columns[:, 0]

    if made(mask_function=lambda samples, *_: samples >= 0) is None:  # The kernel's own mask will do.
        return None
    ranges = range_masks.ranges_in(map(strip, range(0, embeddings.size(1), range_masks.STRIP)))
    if ranges is None:
        return made()
    padding = options.get("attention_mask")
    padding = None if padding is None else full(padding).to(torch.bool, copy=True)
    words = Placements(
        dataclasses.replace(word, dim=2 * word.dim)
        if isinstance(word, Split) and word.dim < 2
        else Replicate()
        for word in Placements.of(embeddings)
    )
    return range_masks.Ranges(
        ranges, padding, embeddings.device, ops.mesh_of(embeddings), str(words)
    ).as_mask()


def _takes_ranges(embeddings: Tensor, options: dict[str, Any]) -> bool:
    if without_transforms(embeddings) is not embeddings or embeddings.dim() != 3:
        return False
    if (length := embeddings.size(1)) <= MOST_DENSE_TOKENS:
        return False
    sizes = [options.get(key) for key in ("q_offset", "kv_offset", "q_length", "kv_length")]
    padding = options.get("attention_mask")
    if any(type(size) is not int for size in sizes) or sizes != [0, 0, length, length]:
        return False
    if options.get("use_vmap") or (padding is not None and padding.shape != embeddings.shape[:2]):
        return False
    if not any(isinstance(word, Split) and word.dim == 1 for word in Placements.of(embeddings)):
        return False
    # torch.compile, a pipeline, the planner and sw.verify take a block's arguments for ordinary tensors.
    if embeddings.is_meta or ops.is_virtual(ops.mesh_of(embeddings)) or watchers or is_under_dispatch_mode():
        return False
    return not any(
        vars(model)[STATE].pipeline or any(map(is_compiled, model.modules()))
        for model in parallelized_models
        if vars(model)[STATE].scopes.open
    )


def split_mapped_indices(original: Method, mask_function: Method) -> Method:
    mapped = original(mask_function)
    return lambda *indices: split_indices(mapped, *indices)


def _is_captured() -> bool:
    """Whether Dynamo is tracing a parallelized model, whose stand-ins do not say that they are sharded."""
    return torch.compiler.is_dynamo_compiling() and Scopes.anywhere > 0


def cache_like_states(original: Method, layer: Any, key_states: Tensor, value_states: Tensor) -> None:
    """In eager code a plain cache becomes sharded at its first write, which a graph cannot do."""
    original(layer, key_states, value_states)
    if _is_captured():
        layer.keys = key_states.new_zeros(layer.keys.shape)
        layer.values = value_states.new_zeros(layer.values.shape)


def cache_whole_heads(
    original: Method, cache: Any, key_states: Any, value_states: Any, *args: Any, **kwargs: Any
) -> Any:
    if _is_captured() if torch.compiler.is_compiling() else is_ours(key_states) and is_ours(value_states):
        key_states, value_states = ops.with_whole_heads(key_states), ops.with_whole_heads(value_states)
    return original(cache, key_states, value_states, *args, **kwargs)
