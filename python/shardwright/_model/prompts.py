"""Evening out the prompts that the ranks pass to `generate`."""

from typing import Any

import torch
from torch import Tensor

from .._core.ops import ops
from .arguments import Arguments
from .inputs import InputRules

MASK = "attention_mask"
#: The arguments that have an entry for each of the prompt's tokens.
BY_TOKEN = (
    "inputs",
    "input_ids",
    "inputs_embeds",
    MASK,
    "position_ids",
    "token_type_ids",
    "mm_token_type_ids",
)


def padded_in_front(model: Any) -> tuple[str, ...]:
    """A decoder goes on from the last token, so padding must come before the first."""
    return () if getattr(getattr(model, "config", None), "is_encoder_decoder", False) else BY_TOKEN


def with_mask(model: Any, arguments: Arguments, first: str, rules: InputRules, mesh: str) -> Arguments:
    """If the prompts will be padded and have no mask, they get the one that transformers would infer."""
    args, kwargs = arguments
    prompt = args[0] if args else kwargs.get("inputs", kwargs.get(first))
    if kwargs.get(MASK) is not None or not isinstance(prompt, Tensor) or prompt.dim() != 2:
        return arguments
    if rules.pad_of(first) is None or not rules.is_piece(first, prompt):
        return arguments
    if ops.first_difference([str(prompt.size(1))], mesh) < 0:
        return arguments
    config = kwargs.get("generation_config") or getattr(model, "generation_config", None)
    pad: Any
    pad, ends = (kwargs.get(key, getattr(config, key, None)) for key in ("pad_token_id", "eos_token_id"))
    marks = pad is not None and pad not in (ends if isinstance(ends, list) else [ends])
    return args, {**kwargs, MASK: (prompt.ne(pad) if marks else torch.ones_like(prompt)).long()}
