"""Making plans: by searching, or from a file that gives each layer a strategy."""

import contextlib
import functools
import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.errors import PREFIX, InputError, cause_of, checking, require_type
from .._core.job import from_all_ranks
from .._core.mesh import axes_of, is_virtual, mesh_name, virtual_name
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike
from .._core.sizes import byte_count
from .._core.walker import tensors_in
from .._model.arguments import Arguments, named_arguments, positional_names
from .capture import capture_step
from .micro.packed import packed_piece, readings_of, without
from .micro.pieces import batch_size, choices_to_cut, has_packed, piece_of, tensor_names
from .spec import Plan, PlanSpec

PIPELINE_AXIS = "pp"

#: Of a search: a plan's text or else a refusal, and the bytes by which it misses the limits.
Answer = tuple[str | None, str | None, float]


def plan(
    model: nn.Module,
    mesh: DeviceMesh | int,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    memory: float | str | None = None,
    parameter_memory: float | str | None = None,
    pinned: Mapping[str, PlacementsLike] | None = None,
    hardware: str | os.PathLike[str] | None = None,
    *,
    inputs: PlacementsLike | Mapping[str, PlacementsLike] | None = None,
    micro_batches: int | None = None,
    schedule: str = "1f1b",
    recompute: bool | None = None,
    keep_gathered: bool | None = None,
    optimizer_states: int = 2,
    master_weights: bool = False,
    offload: bool = True,
) -> Plan:
    """Searches for the fastest way to run one step of a model within the memory limits.

    Call it as the step will run: in training mode, and under the same autocast. Under `torch.no_grad()` it
    plans for inference. The model is left as it was.

    Args:
        model: The model as one device would have it. It may be on the meta device.
        mesh: A mesh, on which every rank must call this and gets the first rank's plan; an axis named `pp` is
            a pipeline. Or a number of ranks: that needs no job, and the search chooses the mesh too.
        args: The positional arguments of one whole batch, which may be on the meta device.
        kwargs: Its keyword arguments.
        memory: The most that a rank may hold at its peak: bytes, or text such as `"24GB"`. By default, the
            hardware's.
        parameter_memory: The same for a rank's parameters, with the gathered copies that it keeps.
        pinned: Placements or styles that the search must keep, by glob as for `sw.parallelize`. They have no
            word for the `pp` axis.
        hardware: A file from `shardwright profile hardware`, or `"A100-40GB"`, `"A100"` or `"H100"`. By
            default, the preset nearest to the GPU; on CPUs, one core per rank and 1 Gbit/s Ethernet.
        inputs: Placements that the search must keep for all inputs, or a dict of them by argument name.
        micro_batches: By default 1; on a `pp` axis, the best of about 1, 2, 4 and 8 per stage. With a number
            of ranks, pipelines of up to this many stages are considered.
        schedule: A pipeline's: `"1f1b"`, `"gpipe"`, `"interleaved"`, `"zero_bubble"` or `"zero_bubble_v"`.
        recompute: `True` or `False` decides activation recomputation for all blocks.
        keep_gathered: `True` or `False` decides for all `F` parameters whether the gathered copy stays until
            the optimizer writes, as under ZeRO-2.
        optimizer_states: How many tensors the optimizer keeps per parameter: 2 for Adam.
        master_weights: The optimizer keeps an fp32 copy of each half-precision parameter, and its states in
            fp32, as Megatron's and DeepSpeed's do and as `shardwright search` assumes. Here that
            takes `master_dtype=` in `sw.parallelize`.
        offload: Whether a plan for GPUs may keep the optimizer's state, and then the parameters too, in host
            memory if nothing else fits.

    Returns:
        A `Plan` for `sw.parallelize`.

    Raises:
        InputError: If nothing fits, it gives the least memory that would do, and what takes it.
    """
    arguments = _arguments(model, args, kwargs)
    require_type(Mapping | None, 'a dict such as {"*.up.weight": "S0"}', pinned=pinned)
    require_type(str | os.PathLike | None, 'a path, or a preset such as "H100"', hardware=hardware)
    require_type(str, '"1f1b" or another name of a schedule', schedule=schedule)
    require_type(bool | None, "True, False or None", recompute=recompute, keep_gathered=keep_gathered)
    require_type(Integral, "a whole number, such as 2 for Adam", optimizer_states=optimizer_states)
    require_type(bool, "True or False", master_weights=master_weights, offload=offload)
    mesh = int(mesh) if isinstance(mesh, Integral) else mesh
    if isinstance(mesh, int):
        if pinned or inputs is not None:
            raise InputError("pinned= and inputs= name axes, so they need a mesh. Pass one, not a count.")
        ranks, axes, device = mesh, {}, None
    else:
        mesh_name(mesh)
        ranks, axes = mesh.size(), axes_of(mesh)
        device = mesh.device_type if mesh.device_type in ("cpu", "cuda") else None
    stages, batch = axes.get(PIPELINE_AXIS, 1), batch_size(arguments)
    stage_axes = {name: size for name, size in axes.items() if name != PIPELINE_AXIS or stages == 1}
    stage_axes = stage_axes or {"stage": 1}
    profile, preset, device_memory = _hardware(hardware, device)
    on_cpus = device == "cpu" and not (isinstance(mesh, int) or is_virtual(mesh))
    search = functools.partial(
        ops.search_plan,
        ranks=ranks,
        axes=list(axes),
        sizes=list(axes.values()),
        pipeline_axis=PIPELINE_AXIS if stages > 1 else None,
        pinned=_pinned_parameters(model, pinned or {}, stage_axes),
        inputs=_pinned_inputs(model, arguments, inputs, virtual_name(stage_axes)),
        memory=_limit("memory", memory),
        parameter_memory=_limit("parameter_memory", parameter_memory),
        schedule=schedule,
        recompute=recompute,
        keep_gathered=keep_gathered,
        optimizer_states=int(optimizer_states),
        master_weights=master_weights,
        profile=profile,
        preset=preset,
        device_memory=device_memory,
        offload=offload and bool(profile or preset) and not on_cpus,
    )
    answers: list[Answer] = []
    uncut: Answer | None = None
    try:
        for count in _micro_batch_counts(micro_batches, batch, stages):
            if captured := _capture_micro_batch(model, arguments, count, device):
                with checking():
                    answers.append(search(captured[0], cut_inputs=captured[1], micro_batches=count))
                continue
            if uncut is None:
                capture, whole = capture_step(model, arguments, device), [False] * len(tensors_in(arguments))
                with checking():
                    uncut = search(capture, cut_inputs=whole, micro_batches=1)
            answers.append(_with_count(uncut, count))
    except (
        InputError
    ) as error:  # The other ranks, which may have no such fault, are about to wait for this one.
        answers = [(None, cause_of(error), math.inf)]
    best = min(answers, key=_cost)
    if uncut and best[0] and _cost(best) == _cost(uncut):
        warnings.warn(
            f"{PREFIX}the plan is priced for an uncut batch, because the model fails on some of this batch's "
            "rows alone. sw.step runs such batches uncut, and cuts those that it can.",
            stacklevel=2,
        )
    if not isinstance(mesh, int) and not is_virtual(mesh):
        # Ranks may hold different example data or profiles, so their searches need not agree.
        for axis, group in zip(axes, mesh.get_all_groups(), strict=True):
            best = from_all_ranks(best, group, "sw.plan", axis)[0]
    text, refusal, _ = best
    if text is None:
        raise InputError(refusal)
    return Plan(json.loads(text))


def import_plan(
    path: str | os.PathLike[str],
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    ranks: int | None = None,
    sequence_parallel: bool = True,
) -> Plan:
    """Turns a strategy for each layer, from `shardwright search` or Galvatron, into a plan for a model.

    It warns of what a plan cannot express, such as selective recomputation. It also opens a file from
    `Plan.save`, after checking it against the model.

    Args:
        path: The file. Layer k's strategy goes to the model's k-th block, and the embedding's to the rest.
        model: The model as one device would have it. It may be on the meta device.
        args: The positional arguments of one whole batch.
        kwargs: Its keyword arguments.
        ranks: How many there are, which Galvatron's older files do not tell. By default, those of this job.
        sequence_parallel: Whether that was on, which Galvatron's files do not tell.

    Returns:
        A `Plan` without predictions. Its `make_mesh` builds the mesh that it needs.
    """
    require_type(Integral | None, "a whole number", ranks=ranks)
    require_type(bool, "True or False", sequence_parallel=sequence_parallel)
    capture = capture_step(model, _arguments(model, args, kwargs), None)
    job = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 0))
    with checking():
        return Plan(
            json.loads(ops.import_plan(capture, os.fspath(path), ranks or job or None, sequence_parallel))
        )


def _capture_micro_batch(
    model: nn.Module, arguments: Arguments, count: int, device: str | None
) -> tuple[torch.ScriptObject, list[bool]] | None:
    """With the first choice of arguments to cut that the model runs on. None if sw.step would not cut it."""
    choices, errors = list(choices_to_cut(arguments)), []
    if (batch := batch_size(arguments)) % count:
        raise InputError(
            f"a batch of {batch} cannot be cut into {count} equal micro-batches. "
            f"Plan with a multiple of {count} samples, or with other micro_batches."
        )
    if count > 1 and (packed := _capture_packed(model, arguments, count, device)):
        return packed
    for cut in choices:
        try:
            return capture_step(model, piece_of(arguments, cut, 0, count), device), cut
        except Exception as error:
            if count == 1 or isinstance(error, InputError):
                raise
            errors.append(error)
    if any(has_packed(arguments, cut) for cut in choices):
        return None
    capture_step(model, arguments, device)  # An error that the whole batch has too is the model's own.
    tensors = zip(tensor_names(model, arguments), tensors_in(arguments), choices[0], strict=True)
    named = named_arguments(positional_names(model), arguments)
    lists = [name for name, value in named if isinstance(value, list | tuple) and not tensors_in(value)]
    whole = ", ".join([*(name for name, tensor, cut in tensors if tensor.dim() and not cut), *lists])
    raise InputError(
        f"the model fails on a micro-batch of {batch // count} rows{whole and f', with {whole} left uncut'}: "
        f"{str(errors[0]).rstrip('.')}. Make each argument that describes the rows a tensor with the rows "
        "along dim 0, or pass micro_batches=1."
    )


def _capture_packed(
    model: nn.Module, arguments: Arguments, count: int, device: str | None
) -> tuple[torch.ScriptObject, list[bool]] | None:
    """The micro-batch that has the most of the images."""
    for tokens, bounds in readings_of(model, arguments):
        cut = next(choices_to_cut(without(arguments, tokens)))
        pieces = (packed_piece(arguments, cut, bounds, index, count) for index in range(count))
        fullest = max(pieces, key=lambda piece: sum(tensor.numel() for tensor in tensors_in(piece)))
        with contextlib.suppress(ValueError, RuntimeError):  # Also if it lacks an argument.
            pairs = zip(tensors_in(fullest), tensors_in(arguments), strict=True)
            flags = [own is not whole for own, whole in pairs]
            return capture_step(model, fullest, device), flags
    return None


def _with_count(answer: Answer, micro_batches: int) -> Answer:
    text, refusal, excess = answer
    return text and json.dumps(json.loads(text) | {"micro_batches": micro_batches}), refusal, excess


def _cost(answer: Answer) -> tuple[float, float]:
    """By how much it misses the limits, and then the time of a step."""
    text, _, excess = answer
    return excess, json.loads(text)["predicted"]["step_seconds"] if text else math.inf


def _limit(name: str, size: float | str | None) -> float | None:
    return None if size is None else byte_count(name, size)


def _arguments(model: nn.Module, args: Sequence[Any] | Tensor, kwargs: Mapping[str, Any] | None) -> Arguments:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"[shardwright] expected an nn.Module, not {type(model).__name__}. Pass the model first."
        )
    if isinstance(args, Mapping):
        raise TypeError("[shardwright] args is a dict. Pass keyword inputs as kwargs=.")
    arguments = ((args,) if isinstance(args, Tensor) else tuple(args)), dict(kwargs or {})
    if not any(arguments):
        raise InputError("planning needs one example batch. Pass it as args= or kwargs=.")
    return arguments


def _pinned_parameters(
    model: nn.Module, pinned: Mapping[str, PlacementsLike], axes: dict[str, int]
) -> list[str | None]:
    entries = PlanSpec.from_globs(model, axes, pinned).parameters
    stage = virtual_name(axes)
    for name, entry in entries.items():
        entry.placements.check(name, entry.shape, stage)
    return [
        str(entries[name].placements) if name in entries else None for name, _ in model.named_parameters()
    ]


def _pinned_inputs(
    model: nn.Module,
    arguments: Arguments,
    inputs: PlacementsLike | Mapping[str, PlacementsLike] | None,
    mesh: str,
) -> list[str | None]:
    named = named_arguments(positional_names(model), arguments)
    tensors = [(name, tensor) for name, value in named for tensor in tensors_in(value)]
    names = sorted({name for name, _ in tensors})
    for name in sorted(set(inputs) - set(names)) if isinstance(inputs, Mapping) else ():
        raise InputError(f"inputs= names {name!r}, which is no input. Use one of {names}.")

    def pinned(name: str, tensor: Tensor) -> str | None:
        given = inputs.get(name) if isinstance(inputs, Mapping) else inputs if tensor.dim() else None
        if given is None:
            return None
        with checking(name):
            placements = Placements.parse(given)
        placements.check(name, tensor.shape, mesh)
        if placements.has_pending or placements.has_stored:
            raise InputError(f"{name} cannot be placed as {placements}. Use only R, S.")
        return str(placements)

    return [pinned(name, tensor) for name, tensor in tensors]


def _hardware(
    hardware: str | os.PathLike[str] | None, device: str | None
) -> tuple[str | None, str | None, int | None]:
    """A profile's path, a preset's name and the GPU's memory, as far as each applies."""
    if isinstance(hardware, str) and not (os.path.exists(hardware) or hardware.lower().endswith(".json")):
        return None, hardware, None
    if hardware is not None:
        return os.fspath(hardware), None, None
    if device == "cpu" or not torch.cuda.is_available():
        return None, None, None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return None, "H100" if gpu.major >= 9 else "A100", gpu.total_memory


def _micro_batch_counts(given: int | None, batch: int, stages: int) -> list[int]:
    if given is not None:
        if not isinstance(given, Integral) or isinstance(given, bool) or given < 1:
            raise InputError(f"micro_batches is {given!r}. Pass a positive whole number.")
        return [int(given)]
    if stages == 1:
        return [1]
    # Each count costs a capture. Past 8 per stage, the pipeline idles for less than an eighth of a step.
    return sorted({max(n for n in range(1, k * stages + 1) if batch % n == 0) for k in (1, 2, 4, 8)})
