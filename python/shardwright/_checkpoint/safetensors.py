"""The safetensors format: 8 bytes that give the header's length, the header in JSON, and then raw data.

The format's own library maps the file, and mapped pages count towards each rank's memory; so the plugin reads
pieces by their position, which this file finds.
"""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.job import refusal

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_JSON_BYTES = 100_000_000
SLAB_BYTES = 1 << 20
AGAIN = "Copy or download it again."
CONVERT = "Convert it to safetensors, or pass torch.load(file, mmap=True) to load_state_dict."
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def read_header(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise refusal(f"{path} is missing. {AGAIN}")
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start.startswith(b"PK\x03\x04") and length > MAX_JSON_BYTES:
            raise refusal(f"{path} is an archive, as from torch.save. {CONVERT}")
        if length > min(MAX_JSON_BYTES, size - 8):
            raise refusal(
                f"{path} is truncated, or no safetensors file (a Git LFS pointer, perhaps). {AGAIN}"
            )
        text = file.read(length)
    tensors = {}
    try:
        for key, entry in json.loads(text).items():
            if key == "__metadata__":
                continue
            if entry["dtype"] not in DTYPES:
                raise refusal(f"{key} in {path} is {entry['dtype']}. Use a file of {', '.join(DTYPES)}.")
            dtype, shape, (begin, end) = DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
            counts = all(type(n) is int and n >= 0 for n in (*shape, begin, end))
            if not counts or end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(key)
            if 8 + length + end > size:
                raise refusal(
                    f"{path} is truncated: {key} ends at byte {8 + length + end} of {size}. {AGAIN}"
                )
            tensors[key] = Stored(path, 8 + length + begin, dtype, shape)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise refusal(f"{path} has a damaged header. {AGAIN}") from None
    return tensors


def read_index(path: Path) -> dict[str, str]:
    """The file of each key."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise refusal(f"{path} is over {MAX_JSON_BYTES} bytes long, so it is no index. {AGAIN}")
        files: dict[str, str] = json.loads(path.read_bytes())["weight_map"]
        outside = [name for name in files.values() if os.path.isabs(name) or ".." in Path(name).parts]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise refusal(f'{path} is no JSON with a "weight_map" from keys to file names. {AGAIN}') from None
    if outside:
        raise refusal(f"{path} names {outside[0]}, which is outside its folder. Put the files beside it.")
    return files


def _in_any_case(folder: Path, name: str) -> Path:
    exact = folder / name
    return (
        exact
        if exact.exists()
        else next((p for p in folder.iterdir() if p.name.lower() == name.lower()), exact)
    )


def read_headers(source: Path) -> dict[str, Stored]:
    """`source` is a safetensors file, an index, or a folder with either."""
    if source.is_dir():
        found = [path for name in (SINGLE, INDEX) if (path := _in_any_case(source, name)).exists()]
        for suffix in (".safetensors.index.json", ".safetensors"):
            found = found[:1] or sorted(p for p in source.iterdir() if p.name.lower().endswith(suffix))
        if len(found) != 1:
            raise refusal(
                f"{source} has neither {SINGLE} nor {INDEX}. Name the safetensors file to read; "
                f"for a folder from sw.save, use sw.load. Is it from torch.save? {CONVERT}"
            )
        source = found[0]
    if source.suffix.lower() != ".json":
        return read_header(source)
    files = read_index(source)
    headers = {name: read_header(_in_any_case(source.parent, name)) for name in dict.fromkeys(files.values())}
    for key, name in files.items():
        if key not in headers[name]:
            raise refusal(f"{source.parent / name} lacks {key}, which {source.name} says it has. {AGAIN}")
    return {key: headers[name][key] for key, name in files.items()}


def same_share(first: Stored, second: Stored, rank: int, ranks: int) -> bool:
    """Whether two stored tensors agree in the slabs that are this rank's to compare."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    size = math.prod(first.shape) * first.dtype.itemsize
    with first.path.open("rb") as one, second.path.open("rb") as other:
        for begin in range(rank * SLAB_BYTES, size, ranks * SLAB_BYTES):
            one.seek(first.offset + begin)
            other.seek(second.offset + begin)
            count = min(SLAB_BYTES, size - begin)
            if one.read(count) != other.read(count):
                return False
    return True


def in_file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The format allows no gaps, so only with the widest dtype first does every tensor start aligned."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))


def header_for(tensors: Mapping[str, Tensor]) -> bytes:
    """What precedes the data of these tensors, written in this order."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in names:
            raise refusal(f"safetensors cannot hold {key}, which is {tensor.dtype}. Cast it, or use sw.save.")
        span = [end, end := end + tensor.nbytes]
        entries[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries).encode()
    return (len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8)
