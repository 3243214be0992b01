"""From the name of a transformers model to that model, parallelized and filled."""

import importlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.job import Job, refusal
from .._core.mesh import axes_of
from .._core.placements import PlacementsLike
from .._core.sizes import byte_count
from .._model import host_memory
from .._model.construct import initialize, meta_parameters
from .._model.globs import resolve
from .._model.parallelize import parallelize
from .._model.storage import OPTIMIZER, PARAMETERS
from .pretrained import load_pretrained

TENSOR_AXIS = "tp"
#: The share of a rank's memory that weights, gradients and Adam's state may take. Activations need the rest.
STATE_SHARE = 0.6


def from_pretrained(
    source: str | os.PathLike[str],
    mesh: DeviceMesh,
    plan: Mapping[str, PlacementsLike] | None = None,
    *,
    model_class: Any = None,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
    keep: Sequence[str] = (),
    revision: str | None = None,
    config: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Builds a `transformers` model on a mesh, and reads each rank's own shards. Every rank must call this.

    Without a plan, an axis named `tp` follows the model's `tp_plan`, and the other axes split the batch. The
    weights are replicated over those if they fit with their gradients and Adam's state in 60% of `memory`.
    Otherwise they are split as `F0`, and if need be the optimizer's state and then they are offloaded.

    Args:
        source: A model's name on the Hugging Face hub, or a folder with its config and safetensors.
        mesh: The ranks to run on.
        plan: As for `sw.parallelize`. With one, nothing is chosen, so pass `inputs=` too.
        model_class: Such as `AutoModelForSequenceClassification`. By default, the one that the config names.
        dtype: Of the parameters. By default, the config's.
        memory: What a rank has: bytes, or text such as `"24GB"`. By default, its GPU's.
        keep: Globs for tensors that the files lack, such as a new head. They get their first values.
        revision: The hub's branch, tag or commit.
        config: Entries of the config to change, such as `{"num_labels": 3}`.
        **options: Further arguments of `sw.parallelize`, which take the place of any that are chosen.

    Returns:
        The model, in evaluation mode.

    Raises:
        CheckpointError: On every rank, if a file is missing or damaged, or the weights are quantized.
    """
    job, limit = (
        Job("sw.from_pretrained"),
        _memory_of(mesh) if memory is None else byte_count("memory", memory),
    )
    with job.together():
        model = _built(os.path.expanduser(source), model_class, dtype, revision, config or {})
    if plan is None:
        plan, chosen = _fitting_plan(
            model, mesh, STATE_SHARE * min(job.gather(math.inf if limit is None else limit))
        )
        options = chosen | options
    parallelize(model, mesh, plan, **options)
    if keep:
        initialize(model)
    load_pretrained(model, source, keep=keep, revision=revision)
    return model.eval()


def _built(source: str, kind: Any, dtype: Any, revision: str | None, changes: Mapping[str, Any]) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(
        source, revision=revision, trust_remote_code=False, **changes
    )
    if getattr(config, "quantization_config", None):
        raise refusal(f"{source} is quantized. Load it with transformers, and pass it to sw.parallelize.")
    name = next(iter(config.architectures or ()), "")
    if (kind := kind or getattr(transformers, name, None)) is None:
        raise refusal(f"the config of {source} names no class that transformers has. Pass model_class=.")
    build = getattr(kind, "from_config", None) or kind._from_config
    with meta_parameters():
        model = build(config, dtype=dtype or config.dtype)
    found = transformers.utils.cached_file(
        source, "generation_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
    )
    if found and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(os.path.dirname(found))
    return model


def _memory_of(mesh: DeviceMesh) -> float:
    if mesh.device_type == "cuda":
        return float(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)
    return host_memory.available() / int(os.environ.get("LOCAL_WORLD_SIZE", mesh.size()))


def _fitting_plan(model: nn.Module, mesh: DeviceMesh, room: float) -> tuple[dict[str, str], dict[str, Any]]:
    """The plan that moves least among those that fit, and the other arguments of sw.parallelize."""
    axes = axes_of(mesh)
    styles = getattr(model, "tp_plan", None) if TENSOR_AXIS in axes else None
    by_tensor = {p: words for p, words in resolve(model, axes, styles or {}).items() if words.has_split}
    weights = sum(p.nbytes / (axes[TENSOR_AXIS] if p in by_tensor else 1) for p in model.parameters())
    share = weights / math.prod(size for name, size in axes.items() if name != TENSOR_AXIS)
    stores = 4 * weights > room
    offload = [OPTIMIZER] * (4 * share > room) + [PARAMETERS] * (2 * share > room)

    def words(parameter: nn.Parameter) -> str:
        split = by_tensor.get(parameter, ["R"] * len(axes))
        others = "F0" if stores and parameter.dim() else "R"
        return ",".join(
            str(w) if name == TENSOR_AXIS else others for name, w in zip(axes, split, strict=True)
        )

    plan = {name: words(parameter) for name, parameter in model.named_parameters()}
    inputs = ",".join("R" if name == TENSOR_AXIS else "S0" for name in axes)
    return plan, {"offload": offload, "inputs": inputs if "S0" in inputs else None}
