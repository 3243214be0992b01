"""The words of a transformers tp_plan, such as "colwise", as placements of parameters."""

import re
from collections.abc import Iterator

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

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
WORD = re.compile(r"[a-z_]{4,}")


def expand_styles(model: nn.Module, mesh: DeviceMesh, plan: dict[str, str]) -> dict[str, str]:
    """A word's key names modules or parameters. Alone, it acts on the axis "tp", or else on the last."""
    axes = mesh.mesh_dim_names or ()
    default_axis = axes.index("tp") if "tp" in axes else mesh.ndim - 1
    targets = {
        **dict(model.named_modules(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }
    expanded: dict[str, str] = {}
    styled, found = [], False
    for key, text in plan.items():
        words = [word.strip() for word in text.split(",")]
        axis = next((a for a, word in enumerate(words) if WORD.fullmatch(word.lower())), None)
        if axis is None:
            expanded.setdefault(key, text)
            continue
        style = words[axis].lower()
        if len(words) == 1:
            words, axis = ["R"] * mesh.ndim, default_axis
        if style not in STYLES and style not in NO_SPLIT:
            raise ValueError(
                f"[shardwright] the plan's {text!r} for {key!r} is no placement and no style. Use placements "
                f"such as S0, or one of {', '.join([*STYLES, *NO_SPLIT])}."
            )
        styled.append(key)
        # A wrapper such as peft's puts its own names in front.
        pattern = re.compile(r"(.*\.)?" + "[^.]+".join(map(re.escape, re.sub(r"\*+", "*", key).split("*"))))
        for name in filter(pattern.fullmatch, targets):
            found = True
            for label, word in _splits(model, name, targets[name], *STYLES[style]) if style in STYLES else ():
                expanded.setdefault(label, ",".join([*words[:axis], word, *words[axis + 1 :]]))
    # A model's own plan may name layers that this configuration leaves out.
    if styled and not found:
        raise ValueError(
            f"[shardwright] the plan's {styled[0]!r} matches no module. Pass this model's own tp_plan."
        )
    return expanded


def _splits(model: nn.Module, name: str, target: object, side: str, groups: int) -> Iterator[tuple[str, str]]:
    if isinstance(target, Tensor):
        owner = model.get_submodule(name.rpartition(".")[0])
        if (dim := _dim(owner, name, target, side)) is not None:
            yield name, f"S{dim}" + (f"/{groups}" if groups > 1 else "")
    elif isinstance(target, nn.Module):
        parts = [""]
        if hasattr(target, "base_layer"):
            # Of a LoRA pair, the matrix on the split side is split with the layer.
            parts = ["base_layer.", "lora_B." if side == "out" else "lora_A."]
        for label, parameter in target.named_parameters(recurse=parts != [""]):
            if label.startswith(tuple(parts)):
                yield from _splits(model, f"{name}.{label}", parameter, side, groups)


def _dim(owner: nn.Module, name: str, parameter: Tensor, side: str) -> int | None:
    last = parameter.dim() - 1
    if last < 0:
        return None
    if side == "experts":
        return 0
    if last == 0 or name.endswith("bias"):
        return last if side == "out" else None
    if isinstance(owner, nn.modules.conv._ConvNd):
        return int((side == "in") != owner.transposed)
    # Embeddings, and transformers' Conv1D with its `nf` outputs, hold their inputs along dim 0.
    inputs_first = isinstance(owner, nn.Embedding) or hasattr(owner, "nf")
    return last - 1 if (side == "out") != inputs_first else last
