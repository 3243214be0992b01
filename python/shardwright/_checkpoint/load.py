"""sw.load. It reads all that it needs twice: first to check it, and only then into the state."""

import io
import json
import os
import pickle
import types
import zipfile
import zlib
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.dcp import blocks, chunk
from .._core.job import CheckpointError, Job, progress, refusal, some
from .._core.ops import ops
from .._model.blank import finish_buffers
from . import tree
from .save import MANIFEST, METADATA, PER_RANK, SAVE_FOLDER, VERSION, is_dense
from .state import State, StoredObjects

FIRST_GROUP = ".param_groups.0.params"
RESTORE = "Restore it from a copy, or load an earlier checkpoint."
#: A checkpoint may hold our own reports, pickled under the modules that release 0.1.0 had them in.
MOVED = {
    "shardwright._explain": "shardwright._inspect.explain",
    "shardwright._plan": "shardwright._plan.spec",
    "shardwright._traffic": "shardwright._inspect.traffic",
}


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a save to this folder has ever finished. One rank may call it alone.

    Args:
        path: The folder that was given to `sw.save` or `dcp.save`. It need not exist.
    """
    return (Path(path).expanduser() / METADATA).is_file()


def load(
    state: MutableMapping[str, Any],
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    as_rank: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Fills `state` in place from a folder that `sw.save` or `dcp.save` wrote. Every rank must call this.

    The plan and the number of ranks may differ from those that saved, and a plain process can load too. A
    checkpoint holds pickles, so load only one that you trust.

    Args:
        state: A dict like the saved one. Modules, optimizers, generators and tensors are filled, and
            other values are replaced in the dict. Stored entries that it does not name are skipped.
        path: The checkpoint's folder.
        strict: Whether it is an error if, within an entry, only one side has a key.
        as_rank: Whose copy this rank gets of values that differed between the saving ranks, such as a
            data loader's position. By default its own, which needs the same number of ranks.
        group: The process group whose ranks take part. By default, all ranks do.

    Raises:
        CheckpointError: On every rank, if a file is missing or damaged or does not fit. `state` is unchanged.
    """
    job, folder = Job("sw.load", group), Path(path).expanduser()
    with job.together():
        checkpoint = _Checkpoint(folder)
        opened = State(state, checkpoint.forms())
    crcs, listed = zip(*job.gather((checkpoint.crc, list(opened.values))), strict=True)
    if others := [rank for rank, crc in enumerate(crcs) if crc != crcs[0]]:
        raise refusal(
            f"ranks 0 and {others[0]} find different checkpoints, and this one looked in {folder}. Give all "
            "the same folder, or pass group= for those that belong together."
        )
    held = {key for own in listed for key in own}
    with job.together():
        plan = _Reading(opened, checkpoint, job, held, strict, as_rank)
    keys = job.gather((list(plan.sources), plan.unplaced))
    placed = {key for own, _ in keys for key in own}
    if strict and (unused := sorted({key for _, own in keys for key in own} - placed)):
        raise refusal(
            f"{path} holds {some(unused)}, which no rank's state has. Build the model that was saved, "
            "or pass strict=False."
        )
    for tensor in plan.tensors.values():
        ops.settle(tensor)
        ops.local(tensor)  # A view that reads from a copy may have to fetch it again, which is a collective.
    with job.together():
        plan.verify()
    with job.together(), torch.no_grad():
        plan.each_overlap("loading", lambda _, part, values: part.copy_(values))
    for tensor in plan.tensors.values():
        ops.mark_written(tensor)
    opened.commit(plan.loaded | plan.tensors)
    for module in opened.modules.values():
        finish_buffers(module)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(MOVED.get(module, module), name)


_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)


class _Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not has_checkpoint(folder):
            raise refusal(
                f"{folder / METADATA} is missing, so no save to that folder has finished. Check the path; "
                "for safetensors files, use sw.load_pretrained."
            )
        data = (folder / METADATA).read_bytes()
        try:
            metadata = pickle.loads(data)
            self.kinds: dict[str, Any] = dict(metadata.state_dict_metadata)
            self.places: dict[Any, Any] = dict(metadata.storage_data)
            paths = metadata.planner_data or {}
            self.paths: dict[str, tree.Path] = {key: paths.get(key, (key,)) for key in self.kinds}
            name = str(getattr(metadata.storage_meta, "save_id", ""))
        except Exception:
            raise refusal(f"{folder / METADATA} is damaged. {RESTORE}") from None
        self.crc = zlib.crc32(data)
        self.ranks = 0  #: stays 0 for what dcp.save wrote
        self.checksums: dict[str, dict[str, int]] = {}
        if SAVE_FOLDER.fullmatch(name):
            self._read_manifest(folder / name / MANIFEST)

    def _read_manifest(self, path: Path) -> None:
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["version"] > VERSION:
                raise refusal(
                    f"{path} has version {manifest['version']}, but this release reads up to {VERSION}. "
                    "Upgrade shardwright."
                )
            self.ranks, self.checksums = int(manifest["ranks"]), dict(manifest["crc32"])
            names = {key: int(key.rpartition(".")[2]) for key in manifest["int_keys"]}
            names |= {k: pickle.loads(bytes.fromhex(v)) for k, v in manifest["other_keys"].items()}
            matches = manifest["metadata_crc32"] == self.crc
        except CheckpointError:
            raise
        except Exception:
            raise refusal(f"{path} is missing or damaged. {RESTORE}") from None
        if not matches:
            raise refusal(f"{self.folder / METADATA} is damaged, or does not belong with {path}. {RESTORE}")
        for key, steps in self.paths.items():
            self.paths[key] = tuple(
                tree.Key.of(names[part]) if (part := tree.key_of(steps[: depth + 1])) in names else step
                for depth, step in enumerate(steps)
            )

    def forms(self) -> StoredObjects:
        keys = {
            tree.key_of(path[2:]) if self.ranks and path[0] == PER_RANK else key
            for key, path in self.paths.items()
            if not hasattr(self.kinds[key], "chunks")
        }
        numbered = {key.removesuffix(FIRST_GROUP) for key in keys if key.endswith(FIRST_GROUP)}
        return StoredObjects(numbered, () if self.ranks else keys)

    def check_sizes(self, job: Job) -> None:
        ends: dict[str, int] = {}
        for place in self.places.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
        for name, end in sorted(ends.items())[job.rank :: job.size]:
            path = self.folder / name
            if not path.is_file():
                raise refusal(f"{path} is missing. {RESTORE}")
            if (size := path.stat().st_size) < end:
                raise refusal(f"{path} is truncated: it has {size} of {end} bytes. {RESTORE}")

    def read(self, index: Any, weights_only: bool) -> Any:
        place = self.places[index]
        path = self.folder / place.relative_path
        if getattr(place, "transform_descriptors", None):
            raise refusal(f"{path} is compressed or otherwise transformed. Load it with dcp.load.")
        with path.open("rb") as file:
            file.seek(place.offset)
            data = file.read(place.length)
        if self.checksums and self.checksums[place.relative_path][str(place.offset)] != zlib.crc32(data):
            raise refusal(
                f"{path} is damaged or from another save: {index.fqn} fails its checksum. {RESTORE}"
            )
        try:
            if not self.checksums:
                _check_archive(data)
            reader = None if weights_only else _PICKLE
            return torch.load(io.BytesIO(data), "cpu", reader, weights_only=weights_only)
        except Exception as error:
            raise refusal(f"{index.fqn} cannot be read from {path}: {error}. {RESTORE}") from None


class _Reading:
    """What this rank reads, and where it goes."""

    def __init__(
        self,
        state: State,
        checkpoint: _Checkpoint,
        job: Job,
        held: set[str],
        strict: bool,
        as_rank: int | None,
    ) -> None:
        self.state, self.checkpoint, self.job = state, checkpoint, job
        stored, paths, foreign = self._own_keys(as_rank)
        self.unplaced = state.reconcile(
            paths,
            {key for key in held if stored.get(key) == key},
            lambda key, like: _placeholder(checkpoint.kinds[stored[key]], like),
        )
        entries = state.entries
        if as_rank is None and job.size != checkpoint.ranks:
            foreign |= {key for key in stored if stored[key] != key}
            if apart := sorted(key for key in foreign if key in state.values or key.split(".")[0] in entries):
                raise refusal(
                    f"{some(apart)} differed between the {checkpoint.ranks} ranks that saved "
                    f"{checkpoint.folder}, and this job has {job.size}. Pass as_rank= to say whose value "
                    "each rank gets, or leave it out of the state."
                )
        if strict and (missing := [key for key in state.values if key not in stored]):
            raise refusal(
                f"{checkpoint.folder} lacks {some(missing)}. Build the state that was saved, "
                "or pass strict=False."
            )
        self.sources = {key: stored[key] for key in state.values if key in stored}
        self.tensors: dict[str, Tensor] = {}
        self.loaded: dict[str, Any] = {}
        for key, source in self.sources.items():
            self._choose_target(key, checkpoint.kinds[source])

    def _own_keys(self, as_rank: int | None) -> tuple[dict[str, str], dict[str, tree.Path], set[str]]:
        """The stored key and the path for each key that this rank may read; and the keys of other ranks."""
        ranks = self.checkpoint.ranks
        if as_rank is not None and ranks and not 0 <= as_rank < ranks:
            raise refusal(
                f"as_rank is {as_rank}, but {ranks} ranks saved {self.checkpoint.folder}. Name one."
            )
        own = str(self.job.rank if as_rank is None else as_rank)
        stored, paths, foreign = {}, {}, set()
        for source, path in self.checkpoint.paths.items():
            apart = ranks > 0 and path[0] == PER_RANK
            key = tree.key_of(path[2:]) if apart else source
            if apart and path[1] != own:
                foreign.add(key)
            else:
                stored[key], paths[key] = source, path[2:] if apart else path
        return stored, paths, foreign

    def _choose_target(self, key: str, kind: Any) -> None:
        value = self.state.values[key]
        if not hasattr(kind, "chunks"):
            if is_dense(value):
                raise refusal(
                    f"{key} is a tensor, but {self.checkpoint.folder} holds another kind of value there."
                )
            return
        if not is_dense(value):
            value = _placeholder(kind, [])
        if value.shape != kind.size:
            raise refusal(
                f"{key} has shape {list(value.shape)}, but {list(kind.size)} in {self.checkpoint.folder}. "
                "Build the model that was saved."
            )
        if not torch.can_cast(kind.properties.dtype, value.dtype):
            raise refusal(
                f"{key} is {value.dtype}, which cannot hold the stored {kind.properties.dtype}. Cast it."
            )
        self.tensors[key] = value

    def verify(self) -> None:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        self.checkpoint.check_sizes(self.job)
        for key, source in self.sources.items():
            if key not in self.tensors:
                self.loaded[key] = self.checkpoint.read(MetadataIndex(source), weights_only=False)
        self.state.check(self.loaded)
        ties = [[key for key in keys if key in self.tensors] for keys in self.state.ties()]
        hashes: dict[str, list[str]] = {key: [] for keys in ties for key in keys}

        def note(key: str, _: Tensor, values: Tensor) -> None:
            if key in hashes:
                hashes[key].append(ops.fingerprint(values))

        self.each_overlap("checking", note)
        for keys in ties:
            if apart := [key for key in keys if sorted(hashes[key]) != sorted(hashes[keys[0]])]:
                raise refusal(
                    f"{keys[0]} and {apart[0]} are one tied parameter, but differ in "
                    f"{self.checkpoint.folder}. Build the model without that tie, as it was saved."
                )

    def each_overlap(self, verb: str, use: Callable[[str, Tensor, Tensor], object]) -> None:
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        total = sum(tensor.nbytes for tensor in self.tensors.values())
        with progress(f"{verb} {self.checkpoint.folder}", total) as advance:
            for key, tensor in self.tensors.items():
                parts, kind = blocks(tensor), self.checkpoint.kinds[self.sources[key]]
                own = [chunk(at, part.shape) for at, part in parts.items()]
                items = create_read_items_for_chunk_list(self.sources[key], kind, own)
                if sum(item.lengths.numel() for item in items) != sum(map(Tensor.numel, parts.values())):
                    raise refusal(f"{self.checkpoint.folder} holds only a part of {key}. {RESTORE}")
                index = block = None
                for item in sorted(items, key=lambda item: item.storage_index.index or 0):
                    if item.storage_index != index:
                        index, block = item.storage_index, None
                        block = self.checkpoint.read(index, weights_only=True)
                    part = parts[tuple(item.dest_index.offset or ())]
                    use(
                        key,
                        _cut(part, item.dest_offsets, item.lengths),
                        _cut(block, item.storage_offsets, item.lengths),
                    )
                advance(tensor.nbytes)


def _check_archive(data: bytes) -> None:
    """dcp.save keeps no checksums, but torch.save's archives have their own, which torch.load passes over."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                raise ValueError("it fails its checksum")


def _cut(tensor: Any, offsets: torch.Size, sizes: torch.Size) -> Any:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        tensor = tensor.narrow(dim, offset, size)
    return tensor


def _placeholder(kind: Any, like: list[Tensor]) -> Tensor | None:
    if not hasattr(kind, "chunks"):
        return None
    for tensor in like:
        if tensor.shape == kind.size and tensor.dim() > 0:
            return torch.empty_like(tensor, dtype=kind.properties.dtype, requires_grad=False)
    return torch.empty(kind.size, dtype=kind.properties.dtype, device="cpu")
