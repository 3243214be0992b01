"""Replacements for the calls that make transformers' masks and caches. Each is handed the original.

Both are made of sizes alone, so no operator would learn how they should be split.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_ours
from .._model.entries import Scopes
from .._plan.micro.watch import unwatched
from . import graph_masks, range_masks
from .tensor_methods import Method

#: Its `embeddings` refers to those of the mask that this thread is making.
_making = threading.local()
#: In a graph, a thin tensor that lies as they do. It costs little if no mask follows. It is kept for
#: subgraphs, which may not change this.
_captured: dict[str, Tensor | None] = {"embeddings": None, "kept": None}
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
        if is_long and _captured["kept"] is None:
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
    if name != "sdpa" or (torch.compiler.is_compiling() and not _is_captured()):
        return make
    return functools.partial(_in_graph if torch.compiler.is_compiling() else _as_ranges, make)


def _is_long_square(embeddings: Tensor, options: dict[str, Any]) -> bool:
    if embeddings.dim() != 3 or options.get("use_vmap"):
        return False
    sizes = [options.get(key) for key in ("q_offset", "kv_offset", "q_length", "kv_length")]
    padding, length = options.get("attention_mask"), embeddings.size(1)
    if length <= MOST_DENSE_TOKENS or any(isinstance(size, Tensor) for size in sizes):
        return False
    return sizes == [0, 0, length, length] and (padding is None or padding.shape == embeddings.shape[:2])


def _for_strip(options: dict[str, Any], first: int | Tensor) -> dict[str, Any]:
    never = {key: False for key in (*options, "allow_is_causal_skip") if key.startswith("allow_is_")}
    return {**options, **never, "kv_offset": first, "kv_length": range_masks.STRIP, "attention_mask": None}


def _as_ranges(make: Method, *args: Any, **options: Any) -> Any:
    noted = getattr(_making, "embeddings", None)
    if args or (embeddings := noted and noted()) is None or not _is_long_square(embeddings, options):
        return make(*args, **options)
    if not range_masks.suits(embeddings):
        return make(**options)

    def made(own: dict[str, Any]) -> Any:
        _making.embeddings = weakref.ref(embeddings)
        return make(**own)

    # The kernel's own mask will do.
    if made(options | {"mask_function": lambda samples, *_: samples >= 0}) is None:
        return None
    with unwatched() as watcher:
        mask = range_masks.as_ranges(
            lambda first: made(_for_strip(options, first)), embeddings, options.get("attention_mask")
        )
    if mask is not None and watcher:
        watcher.note_rows(mask)
    return made(options) if mask is None else mask


def _in_graph(make: Method, *args: Any, **options: Any) -> Any:
    embeddings = _captured["embeddings"] if options.get("q_length", 0) >= FEWEST_TOKENS else None
    if args or embeddings is None or not _is_long_square(embeddings, options):
        return make(*args, **options)
    _captured["kept"], padding = embeddings, options.get("attention_mask")
    mask = graph_masks.traced_mask(
        lambda: make(
            **{**_for_strip(options, 0), "kv_length": options["kv_length"], "attention_mask": padding}
        ),
        lambda first: make(**_for_strip(options, first)),
        embeddings,
        padding,
    )
    _captured["kept"] = _captured["embeddings"] = None
    return mask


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
