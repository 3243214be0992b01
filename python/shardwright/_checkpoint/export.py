"""Writing a parallelized model as plain safetensors."""

import ctypes
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .._core.job import Job, progress, refusal
from .._core.sizes import byte_count
from .._model.construct import is_transformers
from . import replicas
from .adapters import export_adapters, is_peft
from .contents import Contents
from .export_folder import Exports, file_name
from .safetensors import INDEX, SINGLE, header_for, in_file_order, index_for, summed_header, sums_of


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    max_file_bytes: float | str = 5_000_000_000,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Exports a model's whole weights as safetensors, one tensor at a time. Every rank must call this.

    A `transformers` model gets the keys, shapes and config that its own `save_pretrained` would write, so
    stacked experts are written one by one, and `from_pretrained` opens the folder. Of a peft model, only
    the adapters and their config are written, as peft does.

    Args:
        model: Any module, parallelized or not.
        path: The folder. An earlier export in it stays whole until the new one replaces it.
        max_file_bytes: The size at which a new file begins: bytes, or text such as `"5GB"`. A larger
            tensor gets a file of its own.
        group: The process group whose ranks take part. By default, all ranks do.

    Raises:
        CheckpointError: On every rank, if a tensor has no values yet, replicas are far apart, or a file
            cannot be written.
    """
    job, folder = Job("sw.save_pretrained", group), Path(path).expanduser()
    limit = byte_count("max_file_bytes", max_file_bytes)
    if is_peft(model):
        export_adapters(model, folder, job)
        return
    with job.together():
        contents = Contents(model)
        tensors = contents.forms
        header_for(tensors)  # Refuses what the format cannot hold, while all ranks can still hear of it.
    drift = replicas.compare(job, contents.tensors)
    sizes = job.gather({key: tensor.nbytes for key, tensor in tensors.items()})
    files = _into_files(sizes, min(math.inf if own is None else own for own in job.gather(limit)))
    exports = Exports(folder)
    with exports.new(job) as export:
        names = [file_name(export, k + 1, len(files)) for k in range(len(files))]
        results: dict[str, str | OSError | None] = {}
        with progress(f"writing {folder}", sum(tensor.nbytes for tensor in tensors.values())) as advance:
            for name, (writer, keys) in zip(names, files, strict=True):
                own = in_file_order({key: tensors[key] for key in keys if key in tensors})
                # A revoked draft must not get its pending file back, so that file is never created here.
                place = (exports.staging(export) / name, "wb") if files[1:] else (exports.mark(export), "r+b")
                results[name] = _write_file(
                    place if writer == job.rank else None, own, contents.gather, advance
                )
        with job.together():
            for failure in results.values():
                if isinstance(failure, OSError):
                    raise refusal(
                        f"cannot write to {folder}: {failure}. Make room, or choose another folder."
                    )
        sums = {name: str(text) for own in job.gather(results) for name, text in own.items() if text}
        index = index_for(
            {key: name for name, (_, keys) in zip(names, files, strict=True) for key in keys},
            sums,
            sum({key: count for own in sizes for key, count in own.items()}.values()),
        )
        job.first(lambda: _publish(model, exports, export, index if files[1:] else None))
    replicas.warn("sw.save_pretrained", drift)


def _into_files(sizes: list[dict[str, int]], limit: float) -> list[tuple[int, list[str]]]:
    """The writer and the keys of each file. The first rank that has a key writes it."""
    files: list[tuple[int, list[str]]] = []
    seen: set[str] = set()
    for rank, own in enumerate(sizes):
        room: float = -1
        for key in [key for key in own if key not in seen]:
            if own[key] > room:
                files.append((rank, []))
                room = limit
            files[-1][1].append(key)
            room -= own[key]
        seen.update(own)
    return files or [(0, [])]


def _write_file(
    place: tuple[Path, str] | None,
    tensors: dict[str, Tensor],
    gather: Callable[[str], Tensor],
    advance: Callable[[int], None],
) -> str | OSError | None:
    """Returns the header's checksum, or the failure. `place` is a path and the mode to open it in.

    Ranks that do not write, or no longer can, still take part in every gather.
    """
    wholes = map(gather, tensors)
    result: str | OSError | None = None
    try:
        if place:
            with open(*place) as file:
                file.seek(len(summed_header(tensors)[0]))
                sums = []
                for whole in wholes:
                    data = whole.resolve_conj().resolve_neg().to("cpu").contiguous()
                    view = memoryview((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
                    sums.append(sums_of(view))
                    file.write(view if data.nbytes else b"")
                    advance(data.nbytes)
                    del whole, data, view
                header, result = summed_header(tensors, "".join(sums))
                file.seek(0)
                file.write(header)
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        result = error
    for whole in wholes:
        advance(whole.nbytes)
    return result


def _publish(model: Any, exports: Exports, export: str, index: bytes | None) -> None:
    if is_transformers(model):
        model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
        model.config.save_pretrained(exports.staging(export))
        if model.can_generate():
            model.generation_config.save_pretrained(exports.staging(export))
    if index:
        exports.fill(export, index)
    exports.publish(export, INDEX if index else SINGLE)
