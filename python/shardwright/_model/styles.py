"""The words of a transformers tp_plan, such as "colwise", as placements of parameters."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .._compat.torch_private import Convolution
from .._core.errors import InputError
from .._core.placements import Placements, Split

#: Which side of a layer each word splits, and into how many groups. Gathers and sums need no words here.
STYLES = {
    "colwise": ("out", 1),
    "colwise_rep": ("out", 1),
    "colwise_gather_output": ("out", 1),
    "local_colwise": ("out", 1),
    "unit_colwise": ("out", 1),
    "embedding_colwise": ("out", 1),
    "packed_colwise": ("out", 2),
    "rowwise": ("in", 1),
    "unit_rowwise": ("in", 1),
    "rowwise_rep": ("in", 1),
    "rowwise_split_input": ("in", 1),
    "local_rowwise": ("in", 1),
    "embedding_rowwise": ("in", 1),
    "packed_rowwise": ("in", 2),
    "local_packed_rowwise": ("in", 2),
    "grouped_gemm": ("experts", 1),
}
#: These only tell transformers where to communicate.
NO_SPLIT = [
    "all_reduce",
    "ep_dispatch_experts",
    "ep_router",
    "gather",
    "local",
    "local_params",
    "megamoe_experts",
    "megamoe_router",
    "mla_kv_a_proj",
    "moe_identity_expert",
    "moe_tp_experts",
    "replicate",
    "replicated_with_grad_allreduce",
    "sequence_parallel",
]
#: Between these, attention runs on each rank's own heads.
BY_HEADS = ("colwise", "rowwise", "local_colwise", "local_rowwise")
#: No placement has this many letters.
WORD = re.compile(r"[a-z_]{4,}", re.IGNORECASE)


class Style(NamedTuple):
    side: str | None
    groups: int
    #: The text for the other axes.
    before: str
    after: str
    by_heads: bool

    @property
    def axis(self) -> int:
        return self.before.count(",")

    def placements(self, owner: nn.Module, name: str, parameter: Tensor) -> str | None:
        """None if the style does not split this parameter of `owner`."""
        dim = _dim(owner, name, parameter, self.side) if self.side else None
        return None if dim is None else f"{self.before}{Split(dim, (1,) * self.groups)}{self.after}"

    @property
    def lora_parts(self) -> tuple[str, str]:
        """Of a LoRA pair, the matrix on the split side is split with the layer."""
        return "base_layer.", "lora_B." if self.side == "out" else "lora_A."


def style_in(glob: str, text: str, axes: Sequence[str]) -> Style | None:
    """The style among a plan's words, if any. Alone, it acts on the axis "tp", or else on the last."""
    if (found := WORD.search(text)) is None:
        return None
    if (word := found[0].lower()) not in STYLES and word not in NO_SPLIT:
        raise InputError(
            f"the plan's {text!r} for {glob!r} is no placement and no style. Use placements such as S0, "
            f"or one of {', '.join([*STYLES, *NO_SPLIT])}."
        )
    before, after = text[: found.start()], text[found.end() :]
    if text.strip() == found[0]:
        axis = axes.index("tp") if "tp" in axes else len(axes) - 1
        before, after = "R," * axis, ",R" * (len(axes) - 1 - axis)
    side, groups = STYLES.get(word, (None, 1))
    return Style(side, groups, before, after, word in BY_HEADS)


def on_head_borders(
    attention: nn.Module, layers: Mapping[str, tuple[Style, Placements, Tensor]], ranks: Sequence[int]
) -> dict[str, Placements]:
    """New placements for the styled parameters of one module's layers, if equal pieces would cut through one
    of its heads, or part a key head from its queries. Each such cut costs exchanges at every call."""
    width = getattr(attention, "head_dim", None) or getattr(attention, "head_size", None)
    axes = {style.axis for style, _, _ in layers.values()}
    if not isinstance(width, int) or len(axes) != 1 or (axis := axes.pop()) >= len(ranks):
        return {}
    dims = {}
    for label, (style, placements, _) in layers.items():
        own, others = placements[axis], Placements(placements[:axis] + placements[axis + 1 :])
        if not (style.by_heads and isinstance(own, Split)) or others.has_split:
            return {}
        dims[label] = own.dim
    lengths = {label: layers[label][2].shape[dim] for label, dim in dims.items()}
    groups, rest = divmod(math.gcd(*lengths.values()), width)
    each, more = divmod(groups, ranks[axis])
    if rest or not each or not more:
        return {}

    def cut(label: str) -> Placements:
        runs = tuple(((each + (k < more)) * lengths[label] // groups, k) for k in range(ranks[axis]))
        words = layers[label][1]
        return Placements((*words[:axis], Split(dims[label], runs=runs), *words[axis + 1 :]))

    return {label: cut(label) for label in layers}


def _dim(owner: nn.Module, name: str, parameter: Tensor, side: str) -> int | None:
    last = parameter.dim() - 1
    if last < 0:
        return None
    if side == "experts":
        return 0
    if last == 0 or name.endswith("bias"):
        return last if side == "out" else None
    if isinstance(owner, Convolution):
        return int((side == "in") != owner.transposed)
    # Embeddings, and transformers' Conv1D with its `nf` outputs, hold their inputs along dim 0.
    inputs_first = isinstance(owner, nn.Embedding) or hasattr(owner, "nf")
    return last - 1 if (side == "out") != inputs_first else last
