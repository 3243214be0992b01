"""Making plans: by searching, or from a file that gives each layer a strategy."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.mesh import is_virtual, mesh_name, virtual_mesh
from .._core.ops import ops
from .._core.tensors import Placements, as_text
from .._model.arguments import Arguments, batch_size, map_arguments, micro_batch
from .._model.parallelize import _match
from .spec import Plan, axes_of, planner_errors

PIPELINE_AXIS = "pp"


class Options(NamedTuple):
    """What the search in C++ reads. The lists have an entry per tensor; "" leaves the choice open."""

    ranks: int
    mesh: list[dict[str, Any]] | None
    pinned: list[str]
    inputs: list[str]
    #: Whether micro-batches cut the input.
    cut_inputs: list[bool]
    pipeline_axis: str | None = None
    micro_batches: int = 1
    memory: float | str | None = None
    parameter_memory: float | str | None = None
    schedule: str = "1f1b"
    recompute: bool | None = None
    keep_gathered: bool | None = None
    optimizer_states: int = 2
    profile: str | None = None
    preset: str | None = None
    device_memory: int | None = None
    #: Without this, even a small space is searched as a large one is.
    enumerate: bool = True


def plan(
    model: nn.Module,
    mesh: DeviceMesh | int,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    memory: float | str | None = None,
    parameter_memory: float | str | None = None,
    pinned: Mapping[str, Placements] | None = None,
    hardware: str | os.PathLike[str] | None = None,
    *,
    inputs: Placements | Mapping[str, Placements] | None = None,
    micro_batches: int | None = None,
    schedule: str = "1f1b",
    recompute: bool | None = None,
    keep_gathered: bool | None = None,
    optimizer_states: int = 2,
) -> Plan:
    """The fastest plan found for a step on `args` and `kwargs`, a whole batch, within the memory limits.

    With a mesh, every rank must call this, and an axis named "pp" becomes a pipeline. With a number of
    ranks, it chooses the mesh and needs no job. docs/plans.md describes the other arguments.
    """
    arguments = _arguments(model, args, kwargs)
    device = None if isinstance(mesh, int) else _device_of(mesh)
    axes = {} if isinstance(mesh, int) else axes_of(mesh)
    if isinstance(mesh, int) and (pinned or inputs is not None):
        raise ValueError(
            "[shardwright] pinned= and inputs= name axes, so they need a mesh. Pass one, not a count."
        )
    stages = axes.get(PIPELINE_AXIS, 1)
    stage_axes = {name: size for name, size in axes.items() if name != PIPELINE_AXIS or stages == 1}
    input_words, cut_inputs = _pinned_inputs(model, arguments, inputs, stage_axes)
    options = Options(
        mesh if isinstance(mesh, int) else mesh.size(),
        [{"name": name, "size": size} for name, size in axes.items()] or None,
        _pinned_parameters(model, pinned or {}, stage_axes),
        input_words,
        cut_inputs,
        pipeline_axis=PIPELINE_AXIS if stages > 1 else None,
        memory=None if memory == math.inf else memory,
        parameter_memory=None if parameter_memory == math.inf else parameter_memory,
        schedule=schedule,
        recompute=recompute,
        keep_gathered=keep_gathered,
        optimizer_states=optimizer_states,
        **_hardware(hardware, device),
    )
    answers = [
        search(
            _capture(model, micro_batch(model, arguments, 0, count), device),
            options._replace(micro_batches=count),
        )
        for count in _micro_batch_counts(micro_batches, batch_size(arguments), stages)
    ]
    best = min(
        answers,
        key=lambda a: (a.get("excess", 0), a["plan"]["predicted"]["step_seconds"] if "plan" in a else 0),
    )
    if not isinstance(mesh, int) and not is_virtual(mesh):
        best = _from_first_rank(best, mesh)
    if "refusal" in best:
        raise ValueError(f"[shardwright] {best['refusal']}")
    return Plan(best["plan"])


def import_plan(
    path: str | os.PathLike[str],
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ranks: int | None = None,
    sequence_parallel: bool = True,
) -> Plan:
    """Applies a file from `shardwright search` or Galvatron to the model's repeated blocks.

    Galvatron's files do not tell whether `sequence_parallel` was on, nor the older ones how many `ranks`
    there are; by default, those of this job.
    """
    capture = _capture(model, _arguments(model, args, kwargs), None)
    job = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 0))
    with planner_errors():
        return Plan(json.loads(capture.import_plan(os.fspath(path), ranks or job, sequence_parallel)))


def search(capture: Any, options: Options) -> dict[str, Any]:
    """Returns {"plan"}, or {"refusal", "excess"} if nothing fits."""
    with planner_errors():
        return dict(json.loads(capture.plan(json.dumps(options._asdict()))))


def _capture(model: nn.Module, arguments: Arguments, device: str | None) -> Any:
    # Fake tensors take a second to import, which a program that only runs plans need not pay.
    with planner_errors():
        from .capture import capture_step
    return capture_step(model, arguments, device)


def _arguments(model: nn.Module, args: Sequence[Any] | Tensor, kwargs: Mapping[str, Any] | None) -> Arguments:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"[shardwright] expected an nn.Module, not {type(model).__name__}. Pass the model first."
        )
    if isinstance(args, Mapping):
        raise TypeError("[shardwright] args is a dict. Pass keyword inputs as kwargs=.")
    arguments = ((args,) if isinstance(args, Tensor) else tuple(args)), dict(kwargs or {})
    if not any(arguments):
        raise ValueError("[shardwright] planning needs one example batch. Pass it as args= or kwargs=.")
    return arguments


def _device_of(mesh: DeviceMesh) -> str | None:
    axes_of(mesh)
    return mesh.device_type if mesh.device_type in ("cpu", "cuda") else None


def _checked(name: str, tensor: Tensor, placements: Placements, axes: dict[str, int], allowed: str) -> str:
    words = as_text(placements)
    try:
        ops.local_ranges(tensor.shape, mesh_name(virtual_mesh(rank=0, **axes or {"stage": 1})), words)
    except RuntimeError as error:
        raise ValueError(f"[shardwright] {name}: {str(error).removeprefix('[shardwright] ')}") from None
    if set(words.upper()) & (set("FP") - set(allowed)):
        raise ValueError(f"[shardwright] {name} cannot be placed as {words}. Use only {', '.join(allowed)}.")
    return words


def _pinned_parameters(model: nn.Module, pinned: Mapping[str, Placements], axes: dict[str, int]) -> list[str]:
    chosen = _match(model, {glob: as_text(words) for glob, words in pinned.items()})
    return [
        _checked(name, parameter, chosen[parameter], axes, "RSF") if parameter in chosen else ""
        for name, parameter in model.named_parameters()
    ]


def _pinned_inputs(
    model: nn.Module,
    arguments: Arguments,
    inputs: Placements | Mapping[str, Placements] | None,
    axes: dict[str, int],
) -> tuple[list[str], list[bool]]:
    words, cut, names = [], [], set()

    def note(name: str, tensor: Tensor) -> Tensor:
        names.add(name := name.partition("[")[0])
        own = inputs.get(name) if isinstance(inputs, Mapping) else inputs if tensor.dim() else None
        words.append("" if own is None else _checked(name, tensor, own, axes, "RS"))
        cut.append(tensor.dim() > 0 and len(tensor) == batch_size(arguments))
        return tensor

    map_arguments(model, arguments, note)
    for name in sorted(set(inputs) - names) if isinstance(inputs, Mapping) else ():
        raise ValueError(
            f"[shardwright] inputs= names {name!r}, which is no input. Use one of {sorted(names)}."
        )
    return words, cut


def _hardware(hardware: str | os.PathLike[str] | None, device: str | None) -> dict[str, Any]:
    if hardware is not None:
        is_file = (
            not isinstance(hardware, str) or os.path.exists(hardware) or hardware.lower().endswith(".json")
        )
        return {"profile" if is_file else "preset": os.fspath(hardware)}
    if device == "cpu" or not torch.cuda.is_available():
        return {}
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {"preset": "H100" if gpu.major >= 9 else "A100", "device_memory": gpu.total_memory}


def _micro_batch_counts(given: int | None, batch: int, stages: int) -> list[int]:
    if given is not None:
        if type(given) is not int or given < 1:
            raise ValueError(f"[shardwright] micro_batches is {given!r}. Pass a positive whole number.")
        return [given]
    if stages == 1:
        return [1]
    # Each count costs a capture. Past 8 per stage, the pipeline idles for less than an eighth of a step.
    return sorted({max(n for n in range(1, k * stages + 1) if batch % n == 0) for k in (1, 2, 4, 8)})


def _from_first_rank(answer: dict[str, Any], mesh: DeviceMesh) -> dict[str, Any]:
    """Ranks may hold different example data or profiles, so their searches need not agree."""
    holder = [answer]
    for group in mesh.get_all_groups():
        dist.broadcast_object_list(holder, dist.get_global_rank(group, 0), group)
    return holder[0]
