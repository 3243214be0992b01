"""The safetensors format: 8 bytes that give the header's length, the header in JSON, and then raw data.

The format's own library maps the file, and mapped pages count towards each rank's memory; so the plugin reads
pieces by their position, which this file finds.

Our own files have two more entries in the header's metadata: a CRC-32 of the header, and one for each 4 MiB
of each tensor.
"""

import contextlib
import itertools
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.job import refusal, some
from .seals import is_intact, sealed

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
#: A transformers config, and its field that names the weights' file.
CONFIG, PINNED = "config.json", "transformers_weights"
HEADER_SUM, DATA_SUMS, FILE_SUMS = "shardwright_header", "shardwright_data", "shardwright_files"
SUMMED_BYTES = 4 << 20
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
    header_sum: str  #: of its file; like the next, empty unless shardwright wrote that
    sums: str  #: eight digits for each SUMMED_BYTES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _digits(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def sums_of(data: memoryview) -> str:
    return "".join(_digits(data[at : at + SUMMED_BYTES]) for at in range(0, len(data), SUMMED_BYTES))


def _count_digits(nbytes: int) -> int:
    return 8 * -(-nbytes // SUMMED_BYTES)


def _spelled(key: str, value: str = "") -> bytes:
    """With the blank that the format's library leaves out. A tool that changes a file through that library
    may carry our metadata over, and the file is then the tool's."""
    return f'"{key}": "{value}'.encode()


def _header_sum(text: bytes) -> str:
    return _digits(re.sub(_spelled(HEADER_SUM, "[0-9a-f]{8}"), b"", text, count=1))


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
    tensors, spans, used = {}, [], 0
    try:
        entries = json.loads(text)
        metadata, header_sum, sums = entries.pop("__metadata__", None), "", ""
        if _spelled(HEADER_SUM) in text or _spelled(DATA_SUMS) in text:
            header_sum, sums = metadata[HEADER_SUM], metadata[DATA_SUMS]
            if header_sum != _header_sum(text):
                raise ValueError
        for key, entry in entries.items():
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
            own = sums[used : (used := used + _count_digits(end - begin))]
            tensors[key] = Stored(path, 8 + length + begin, dtype, shape, header_sum, own)
            spans += [(begin, end)] if end > begin else []
        if any(first[1] > second[0] for first, second in itertools.pairwise(sorted(spans))):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise refusal(f"{path} has a damaged header. {AGAIN}") from None
    if header_sum and size > 8 + length + max((end for _, end in spans), default=0):
        raise refusal(f"{path} is damaged: it goes on after its last tensor. {AGAIN}")
    return tensors


def check_sums(key: str, stored: Stored, spans: Iterable[range]) -> None:
    """Reads the parts of a tensor that hold these ranges of its bytes."""
    parts = {k for span in spans for k in range(span.start // SUMMED_BYTES, -(-span.stop // SUMMED_BYTES))}
    with stored.path.open("rb") as file:
        for k in sorted(parts):
            file.seek(stored.offset + k * SUMMED_BYTES)
            data = file.read(min(SUMMED_BYTES, stored.nbytes - k * SUMMED_BYTES))
            if _digits(data) != stored.sums[8 * k : 8 * k + 8]:
                raise refusal(f"{stored.path} is damaged: {key} fails its checksum. {AGAIN}")


def read_index(path: Path) -> dict[str, str]:
    """The file of each key."""
    return _read_index(path)[0]


def _read_index(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Also the header's checksum for each file, if shardwright wrote the index."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise refusal(f"{path} is over {MAX_JSON_BYTES} bytes long, so it is no index. {AGAIN}")
        index = json.loads(path.read_bytes())
        files, sums = index["weight_map"], dict(index.get(FILE_SUMS, {}))
        outside = [name for name in files.values() if os.path.isabs(name) or ".." in Path(name).parts]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise refusal(f'{path} is no JSON with a "weight_map" from keys to file names. {AGAIN}') from None
    if outside:
        raise refusal(f"{path} names {outside[0]}, which is outside its folder. Put the files beside it.")
    if not is_intact(index, FILE_SUMS):
        raise refusal(
            f'{path} fails its checksum. {AGAIN} If you edited it, remove its "shardwright_" fields.'
        )
    return files, sums


def index_for(files: dict[str, str], sums: dict[str, str], total: int) -> bytes:
    index = {"metadata": {"total_size": total}, "weight_map": files, FILE_SUMS: sums}
    return json.dumps(sealed(index), indent=2).encode()


def pinned_file(folder: Path) -> str | None:
    """The file that the folder's config names for its weights, if it does."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if (folder / CONFIG).is_file() and (folder / CONFIG).stat().st_size <= MAX_JSON_BYTES:
            name = json.loads((folder / CONFIG).read_bytes())[PINNED]
            if name and not os.path.isabs(name) and ".." not in Path(name).parts:
                return str(name)
    return None


def _in_any_case(folder: Path, name: str) -> Path:
    exact = folder / name
    return (
        exact
        if exact.exists()
        else next((p for p in folder.iterdir() if p.name.lower() == name.lower()), exact)
    )


def entry_point(source: Path) -> Path:
    """The file or the index to read. In a folder it may be a variant's, as model.fp16.safetensors is."""
    if not source.is_dir():
        return source
    if pinned := pinned_file(source):
        return source / pinned
    found = [path for name in (SINGLE, INDEX) if (path := _in_any_case(source, name)).exists()][:1]
    for pattern in (r"[^.].*\.safetensors\.index(\..+)?\.json", r"[^.].*\.safetensors"):
        found = found or sorted(p for p in source.iterdir() if re.fullmatch(pattern, p.name.lower()))
    if len(found) > 1:
        raise refusal(f"{source} has {some([path.name for path in found])}. Name the one to read.")
    if not found:
        raise refusal(
            f"{source} has neither {SINGLE} nor {INDEX}. Name the safetensors file to read; "
            f"for a folder from sw.save, use sw.load. Is it from torch.save? {CONVERT}"
        )
    return found[0]


def read_headers(source: Path) -> dict[str, Stored]:
    """`source` is a safetensors file, an index, or a folder with either."""
    source = entry_point(source)
    if source.suffix.lower() != ".json":
        return read_header(source)
    if not source.is_file():
        raise refusal(f"{source} is missing. {AGAIN}")
    files, sums = _read_index(source)
    headers = {name: read_header(_in_any_case(source.parent, name)) for name in dict.fromkeys(files.values())}
    for key, name in files.items():
        if key not in headers[name]:
            raise refusal(f"{source.parent / name} lacks {key}, which {source.name} says it has. {AGAIN}")
        if (own := headers[name][key].header_sum) and own != sums.get(name, own):
            raise refusal(f"{source.parent / name} is from another export than {source.name}. {AGAIN}")
    return {key: headers[name][key] for key, name in files.items()}


def same_share(first: Stored, second: Stored, rank: int, ranks: int) -> bool:
    """Whether two stored tensors agree in the slabs that are this rank's to compare."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    size = first.nbytes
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


def summed_header(tensors: Mapping[str, Tensor], sums: str | None = None) -> tuple[bytes, str]:
    """A header with checksums, and its own. Without `sums` it only has the right length."""
    sums = sums or "0" * sum(_count_digits(tensor.nbytes) for tensor in tensors.values())
    header = header_for(tensors, {HEADER_SUM: "0" * 8, DATA_SUMS: sums})
    own = _header_sum(header[8:])
    return header.replace(_spelled(HEADER_SUM, "0" * 8), _spelled(HEADER_SUM, own), 1), own


def header_for(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """What precedes the data of these tensors, written in this order."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in names:
            raise refusal(f"safetensors cannot hold {key}, which is {tensor.dtype}. Cast it, or use sw.save.")
        span = [end, end := end + tensor.nbytes]
        entries[key] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(entries).encode()
    return (len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8)
