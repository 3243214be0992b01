"""A replacement for the one step of transformers' sampling that would gather a split vocabulary."""

from typing import Any

import torch
from torch import Tensor

from .._core.placements import Placements, Split
from .._core.tensors import is_ours
from .tensor_methods import Method

#: Each round finds so many bits of the lowest score that stays, and sums one number for each of their values.
BITS = 8
#: Below this, the rounds would send more than the scores are.
FEWEST_WORDS = 4096


def top_p(original: Method, warper: Any, input_ids: Tensor, scores: Tensor) -> Any:
    """The original sorts the scores, and drops the lowest as long as their probabilities add up to little."""
    is_split = is_ours(scores) and any(isinstance(w, Split) and w.dim == 1 for w in Placements.of(scores))
    if not is_split or scores.dtype != torch.float32 or scores.dim() != 2 or scores.size(1) < FEWEST_WORDS:
        return original(warper, input_ids, scores)
    shares = scores.softmax(1).double()
    bits = (scores + 0).view(torch.int32).long()  # The sum turns -0 into 0.
    keys = torch.where(bits < 0, ~bits, bits + 2**31)  # They are in the order of the scores.
    prefix: Any = 0
    room = 1 - warper.top_p
    for shift in range(32 - BITS, -1, -BITS):
        leading = keys >> shift
        inside = shares * (leading >> BITS == prefix)
        masses = shares.new_zeros(len(scores), 2**BITS).scatter_add(1, leading & 2**BITS - 1, inside)
        fits = masses.cumsum(1) <= room
        fits[:, -1] = False
        room = room - (masses * fits).sum(1, keepdim=True)
        prefix = (prefix << BITS) + fits.sum(1, keepdim=True)
    # Of equal scores, a sort puts the first ones lowest.
    ties = keys == prefix
    dropped = (keys < prefix) | (ties & ((shares * ties).cumsum(1) <= room))
    kept = scores.topk(warper.min_tokens_to_keep).indices
    return scores.masked_fill(dropped.scatter(1, kept, False), warper.filter_value)
