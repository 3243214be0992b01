"""`shardwright verify`: sw.verify for a model and a plan that are given by name."""

import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardwright as sw
from shardwright._core.errors import cause_of
from shardwright._core.ops import ops
from shardwright._core.walker import map_tensors
from shardwright._model.construct import is_transformers
from shardwright._model.state import ParallelState

from . import sources
from .launch import become_torchrun
from .messages import Refusal, plugin_refusals

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LARGEST_PLAN = 2**26
MOST_RANKS = 256
SEQUENCE = 128
DIFFERS = "the model differs from one device."


def _read_plan(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            text = file.read(LARGEST_PLAN + 1)
        if len(text) > LARGEST_PLAN:
            raise ValueError("it is over 64 MiB")
        if not isinstance(document := json.loads(text), dict):
            raise ValueError("it is no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(
            f"cannot read the plan {path}: {error}. Pass a plan file, or a dict of globs."
        ) from None
    return document


def _is_globs(document: dict[str, Any]) -> bool:
    """Every other plan file has a number or a list in it."""
    return all(isinstance(value, str) for value in document.values())


def _ranks(options: Namespace, document: dict[str, Any]) -> int:
    """How many to start, where no launcher has."""
    if options.ranks:
        return int(options.ranks)
    if options.mesh and -1 not in options.mesh.values():
        return math.prod(options.mesh.values())
    if document.get("format") == "shardwright-model-plan":
        return math.prod(sw.Plan.load(options.plan).axes.values())
    named = document.get("ranks", document.get("world_size"))
    return named if type(named) is int else 2 * abs(math.prod((options.mesh or {}).values()))


def _subject(options: Namespace, rows: int) -> tuple[sources.Subject, Path | None]:
    """The model and one whole batch, and the folder that has its weights."""
    source = options.source
    if ":" in source and not (source.lower().endswith(".json") or os.path.isdir(source)):
        if options.sequence or options.batch:
            raise Refusal("--sequence and --batch have no effect on a function's inputs. Leave them out.")
        return sources.from_function(source), None
    with plugin_refusals():
        path, config, model_type = ops.read_config(source)
    fields = json.loads(config)
    subject = sources.from_config(path, fields, model_type, options.sequence)
    shape = options.batch or rows, options.sequence or min(subject.sequence or 0, SEQUENCE)
    if "input_ids" in subject.kwargs:
        model: Any = subject.module
        tokens = torch.randint(model.config.get_text_config().vocab_size, shape)
        subject.kwargs = dict.fromkeys(subject.kwargs, tokens)
    else:
        subject.kwargs = map_tensors(lambda one: torch.randn(shape[0], *one.shape[1:]), subject.kwargs)
    folder = Path(source)
    return subject, folder if folder.is_dir() and any(folder.glob("*.safetensors")) else None


def _rows(document: dict[str, Any]) -> int:
    """Of a config's batch: enough for each rank to have one in each micro-batch."""
    pieces = document.get("micro_batches", document.get("chunks"))
    return int(os.environ.get("WORLD_SIZE", 1)) * (pieces if type(pieces) is int and pieces > 0 else 1)


def _parallelize(subject: sources.Subject, options: Namespace, document: dict[str, Any]) -> None:
    model, inputs = subject.module, options.inputs
    plan: Any = document
    if not _is_globs(document):
        if options.mesh or inputs:
            raise Refusal("this plan has its own mesh and inputs. Leave out --mesh and --inputs.")
        plan = sw.import_plan(options.plan, model, subject.args, subject.kwargs)
        mesh = plan.make_mesh(options.device)
    elif options.plan or (plan := getattr(model, "tp_plan", None)):
        mesh = _mesh(options, "tp")
    else:
        mesh = _mesh(options, "dp")
        others = ",R" * (mesh.ndim - 1)
        plan = {name: "F0" + others for name, parameter in model.named_parameters() if parameter.dim()}
        inputs = inputs or "S0" + others
    sw.parallelize(model, mesh, plan)

    def cut(tensor: Tensor) -> Tensor:
        return sw.shard(tensor.to(mesh.device_type), mesh, inputs) if inputs and tensor.dim() else tensor

    subject.args, subject.kwargs = map_tensors(cut, (subject.args, subject.kwargs))


def _mesh(options: Namespace, axis: str) -> DeviceMesh:
    return sw.mesh(device=options.device, timeout=None, **options.mesh or {axis: -1})


def _verify(options: Namespace, document: dict[str, Any]) -> sw.Verification:
    torch.manual_seed(0)
    subject, weights = _subject(options, _rows(document))
    model: nn.Module = subject.module
    precision = options.precision or ""
    if dtype := DTYPES.get(precision):
        model.to(dtype)
        subject.args, subject.kwargs = map_tensors(
            lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor,
            (subject.args, subject.kwargs),
        )
    if not any(map(ParallelState.of, model.modules())):
        hollow = any(parameter.is_meta for parameter in model.parameters())
        _parallelize(subject, options, document)
        if weights:
            sw.load_pretrained(model, weights)
        elif hollow and is_transformers(model):
            sw.initialize(model)
    elif options.plan or options.mesh or options.inputs or options.device:
        raise Refusal(
            "the function has parallelized its model. Leave out --plan, --mesh, --inputs and --device."
        )
    device = next((parameter.device.type for parameter in model.parameters()), "cpu")
    mixed = DTYPES[precision.removeprefix("amp_")] if precision.startswith("amp_") else None
    with torch.autocast(device, mixed, enabled=mixed is not None):
        return sw.verify(sw.compile(model) if options.compile else model, *subject.args, **subject.kwargs)


def _verdict(options: Namespace, document: dict[str, Any]) -> str:
    """Why the command fails, if it does. The first rank prints the report."""
    try:
        report = _verify(options, document)
    except (Refusal, sw.InputError, sw.CheckpointError) as error:
        return cause_of(error)
    if dist.get_rank() == 0:
        print(report, flush=True)
    # torchrun ends all ranks as soon as one fails.
    dist.barrier()
    dist.destroy_process_group()
    return "" if report.ok else DIFFERS


def _launch(ranks: int) -> str:
    """The ranks leave their verdict in a file, since torchrun answers an exit status with a traceback."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.argv[1], f"--verdicts={folder}", *sys.argv[2:]]
        launcher = multiprocessing.get_context("fork").Process(
            target=become_torchrun, args=(ranks, "shardwright_cli", arguments)
        )
        launcher.start()
        signal.signal(signal.SIGTERM, lambda *_: launcher.terminate())
        launcher.join()
        verdicts = [path.read_text() for path in sorted(Path(folder).iterdir())]
    return next(filter(None, verdicts), "a rank failed; see above." if launcher.exitcode else "")


def main(options: Namespace) -> None:
    document = _read_plan(options.plan) if options.plan else {}
    started = os.environ.get("WORLD_SIZE")
    if started is not None and options.ranks is not None and str(options.ranks) != started:
        raise Refusal(
            f"--ranks is {options.ranks}, but the launcher started {started!r}. Leave it out under torchrun."
        )
    with plugin_refusals():
        ranks = 1 if started else _ranks(options, document)
    if not 1 <= ranks <= MOST_RANKS:
        raise Refusal(f"cannot start {ranks} ranks on one machine. Launch this command with torchrun.")
    verdict = _launch(ranks) if ranks > 1 else _verdict(options, document)
    if options.verdicts:
        Path(options.verdicts, os.environ["RANK"]).write_text(verdict)
    elif verdict:
        raise Refusal(verdict)
