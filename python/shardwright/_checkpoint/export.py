"""Writing a parallelized model as plain safetensors."""

import ctypes
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._core.job import Job, durable_file, new_folder, progress, refusal, sync_folder
from .._core.ops import ops
from .._core.tensors import full
from .._model.construct import is_transformers
from . import replicas
from .renames import as_stored
from .safetensors import INDEX, SINGLE, header_for, in_file_order
from .state import lacks_memory

OUR_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    max_file_bytes: int = 5_000_000_000,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Exports a model's whole weights as safetensors, one tensor at a time. Every rank must call this.

    For a `transformers` model it adds the config, so that `from_pretrained` opens the folder.

    Args:
        model: Any module, parallelized or not.
        path: The folder. An earlier export in it is replaced.
        max_file_bytes: The size at which a new file begins. A larger tensor gets a file of its own.
        group: The process group whose ranks take part. By default, all ranks do.

    Raises:
        CheckpointError: On every rank, if a tensor has no values yet or a file cannot be written.
    """
    job, folder = Job("sw.save_pretrained", group), Path(path).expanduser()
    with job.together():
        tensors = _distinct_tensors(model)
    drift = replicas.compare(job, tensors)
    tensors = as_stored(model, tensors)
    with job.together():
        header_for(tensors)  # Refuses what the format cannot hold, while all ranks can still hear of it.
    sizes = job.gather({key: tensor.nbytes for key, tensor in tensors.items()})
    files = _into_files(sizes, max_file_bytes)
    names = [f"model-{k + 1:05}-of-{len(files):05}.safetensors" for k in range(len(files))]
    names = [SINGLE] if len(files) == 1 else names
    staging = folder / job.first(lambda: new_folder(folder, ".export-"))
    try:
        failures: list[OSError] = []
        with progress(f"writing {folder}", sum(tensor.nbytes for tensor in tensors.values())) as advance:
            for name, (writer, keys) in zip(names, files, strict=True):
                own = in_file_order({key: tensors[key] for key in keys if key in tensors})
                failures += _write_file(staging / name if writer == job.rank else None, own, advance)
        with job.together():
            if failures:
                raise refusal(
                    f"cannot write to {folder}: {failures[0]}. Make room, or choose another folder."
                )
        index = {
            "metadata": {"total_size": sum({k: n for size in sizes for k, n in size.items()}.values())},
            "weight_map": {key: name for name, (_, keys) in zip(names, files, strict=True) for key in keys},
        }
        job.first(lambda: _publish(model, staging, folder, index if len(files) > 1 else None))
    finally:
        if job.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)
    replicas.warn("sw.save_pretrained", drift)


def _distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A tied tensor goes under one name: the one that transformers ties the others to, or else the first."""
    copies = getattr(model, "all_tied_weights_keys", None) or {}
    names: dict[Tensor, str] = {}
    for name, tensor in sorted(model.state_dict(keep_vars=True).items(), key=lambda item: item[0] in copies):
        if not isinstance(tensor, Tensor):
            raise refusal(f"safetensors cannot hold {name}, which is no tensor. Use sw.save.")
        if lacks_memory(tensor) or ops.is_blank(tensor):
            raise refusal(f"{name} has no values yet. Initialise or load the model first, on a real mesh.")
        names.setdefault(tensor, name)
    return {name: tensor.detach() for tensor, name in names.items()}


def _into_files(sizes: list[dict[str, int]], limit: int) -> list[tuple[int, list[str]]]:
    """The writer and the keys of each file. The first rank that has a key writes it."""
    files: list[tuple[int, list[str]]] = []
    seen: set[str] = set()
    for rank, own in enumerate(sizes):
        room = -1
        for key in [key for key in own if key not in seen]:
            if own[key] > room:
                files.append((rank, []))
                room = limit
            files[-1][1].append(key)
            room -= own[key]
        seen.update(own)
    return files or [(0, [])]


def _write_file(
    path: Path | None, tensors: dict[str, Tensor], advance: Callable[[int], None]
) -> list[OSError]:
    """Ranks that do not write, or no longer can, still take part in every gather."""
    wholes = (full(tensor) for tensor in tensors.values())
    failures = []
    try:
        if path:
            with durable_file(path) as file:
                file.write(header_for(tensors))
                for whole in wholes:
                    data = whole.resolve_conj().to("cpu").contiguous()
                    file.write(
                        (ctypes.c_char * data.nbytes).from_address(data.data_ptr()) if data.nbytes else b""
                    )
                    advance(data.nbytes)
                    del whole, data
    except OSError as error:
        failures.append(error)
    for whole in wholes:
        advance(whole.nbytes)
    return failures


def _publish(model: Any, staging: Path, folder: Path, index: dict[str, Any] | None) -> None:
    if is_transformers(model):
        model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
        model.config.save_pretrained(staging)
        if model.can_generate():
            model.generation_config.save_pretrained(staging)
    if index:
        with durable_file(staging / INDEX) as file:
            file.write(json.dumps(index, indent=2).encode())
        # An earlier index must never point at a mixture of old and new files.
        (folder / INDEX).unlink(missing_ok=True)
    fresh = sorted((path.name for path in staging.iterdir()), key=lambda name: name in (SINGLE, INDEX))
    for name in fresh:
        os.replace(staging / name, folder / name)
    for old in folder.iterdir():
        if OUR_FILE.fullmatch(old.name) and old.name not in fresh:
            old.unlink()
    sync_folder(folder)
