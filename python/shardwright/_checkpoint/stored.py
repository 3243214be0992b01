"""A checkpoint on disk. It is a folder in torch.distributed.checkpoint's format:

.metadata           where each block of each key lies; replacing this file is what commits a save
save-<id>/          one data file for each rank, and manifest.json with the version, the checksums and a copy
                    of .metadata
"""

import base64
import contextlib
import fcntl
import io
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Container
from pathlib import Path
from typing import Any

from .._core.job import CheckpointError, Job, refusal, some
from . import tree
from .folders import Drafts, try_lock
from .pickles import Reader, Untrusted
from .seals import is_intact
from .state import StoredObjects

VERSION = 1
METADATA, MANIFEST = ".metadata", "manifest.json"
#: The first part of the keys of values that differ between ranks. The second is the rank.
PER_RANK = "per_rank"
SAVE_FOLDER = re.compile("save-[0-9a-f]{32}")
FIRST_GROUP = ".param_groups.0.params"
RESTORE = "Restore it from a copy, or load an earlier checkpoint."


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a save to this folder has ever finished. One rank may call it alone.

    Args:
        path: The folder that was given to `sw.save` or `dcp.save`. It need not exist.
    """
    folder = Path(path).expanduser()
    return os.path.lexists(folder / METADATA) or (folder.is_dir() and bool(Saves(folder).finished()))


def _saves_named(metadata: bytes) -> list[str]:
    return [name.decode() for name in dict.fromkeys(re.findall(SAVE_FOLDER.pattern.encode(), metadata))]


class Saves(Drafts):
    kind = "save"

    def current(self) -> set[str]:
        try:
            return set(_saves_named((self.folder / METADATA).read_bytes()))
        except FileNotFoundError:
            return set()

    def staging(self, name: str) -> Path:
        return self.folder / name

    def discard(self, name: str) -> bool:
        manifest = self.folder / name / MANIFEST
        with contextlib.suppress(FileNotFoundError), manifest.open("r+b") as file:
            if not try_lock(file):  # A job is loading it.
                return False
            manifest.unlink()
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return not (self.folder / name).exists()

    def finished(self) -> list[str]:
        """The saves that were committed, as far as a folder tells that has lost its hidden files."""
        names = sorted(filter(SAVE_FOLDER.fullmatch, os.listdir(self.folder)))
        drafts = {name for name, _ in self.marks("pending|revoked")}
        # Release 0.1.0 kept a draft's .metadata beside its manifest.
        return [
            name
            for name in names
            if name not in drafts
            and (self.folder / name / MANIFEST).is_file()
            and not (self.folder / name / METADATA).exists()
        ]


def distrust(what: str, error: Untrusted) -> CheckpointError:
    return refusal(
        f"{what} needs {error}, which could run code. If you trust this checkpoint, give the state a value "
        f"of that kind in that place, or import it and call torch.serialization.add_safe_globals([{error}])."
    )


class Checkpoint:
    """Until `stack` closes, a save by another job leaves this one's files where they are."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self.stack, self.reader = folder, stack, Reader()
        self.manifest: dict[str, Any] = {}  #: stays empty for what dcp.save wrote
        data = self._metadata()
        self.crc = zlib.crc32(data)
        try:
            metadata = self.reader.loads(data)
            self.kinds: dict[str, Any] = dict(metadata.state_dict_metadata)
            self.places: dict[Any, Any] = dict(metadata.storage_data)
            paths = metadata.planner_data or {}
            self.paths: dict[str, tree.Path] = {key: tuple(paths.get(key, (key,))) for key in self.kinds}
            self.ends: dict[str, int] = {}
            for place in self.places.values():
                name = place.relative_path
                self.ends[name] = max(self.ends.get(name, 0), place.offset + place.length)
            outside = [name for name in self.ends if os.path.isabs(name) or ".." in Path(name).parts]
            ours = [found[0] for found in map(SAVE_FOLDER.match, self.ends) if found]
        except Untrusted as error:
            raise refusal(
                f"{folder / METADATA} is damaged, or needs {error}, which could run code. {RESTORE} If you "
                f"trust it, call torch.serialization.add_safe_globals([{error}])."
            ) from None
        except Exception:
            raise refusal(f"{folder / METADATA} is damaged. {RESTORE}") from None
        if outside:
            raise refusal(f"{folder / METADATA} names {outside[0]}, which is outside its folder. {RESTORE}")
        if ours and not self.manifest:
            raise refusal(f"{folder / ours[0] / MANIFEST}, which {METADATA} needs, is missing. {RESTORE}")
        self.ranks: int = self.manifest.get("ranks", 0)

    def _metadata(self) -> bytes:
        """Its checksum is compared before anything unpickles it."""
        path = self.folder / METADATA
        if not has_checkpoint(self.folder):
            raise refusal(
                f"{path} is missing, so no save to that folder has finished. Check the path, and that hidden "
                "files were copied too; for safetensors files, use sw.load_pretrained."
            )
        if not os.path.lexists(path):
            return self._copy_of_metadata()
        if not path.is_file():
            raise refusal(f"{path} is no file. {RESTORE}")
        while True:
            data = path.read_bytes()
            names = [name for name in _saves_named(data) if (self.folder / name).is_dir()]
            try:
                for name in names:
                    self.manifest = self._manifest(name)
                    if self.manifest["metadata_crc32"] == zlib.crc32(data):
                        return data
                if names:
                    manifest = self.folder / names[0] / MANIFEST
                    raise refusal(f"{path} is damaged, or does not belong with {manifest}. {RESTORE}")
            except CheckpointError:
                if path.read_bytes() == data:
                    raise
            if path.read_bytes() == data:  # Or else another job has just replaced the checkpoint.
                return data

    def _copy_of_metadata(self) -> bytes:
        """For a folder that was copied without hidden files, as by `cp -r run/* copy/`."""
        names = Saves(self.folder).finished()
        self.manifest = self._manifest(names[0]) if len(names) == 1 else {}
        if "metadata" not in self.manifest:
            raise refusal(
                f"{self.folder} holds {some(names)}, but {METADATA} is missing. It is a hidden file, which "
                "`cp -r run/*` leaves out: copy it too" + ", or keep only one of those." * (len(names) > 1)
            )
        return base64.b64decode(self.manifest["metadata"])

    def _manifest(self, name: str) -> dict[str, Any]:
        path = self.folder / name / MANIFEST
        try:
            if not path.is_file():
                raise FileNotFoundError
            file = self.stack.enter_context(path.open("rb"))
            if not (try_lock(file, fcntl.LOCK_SH) and path.exists()):
                raise FileNotFoundError
            manifest: dict[str, Any] = json.loads(file.read())
            if not is_intact(manifest, "metadata"):
                raise ValueError
            if manifest["version"] > VERSION:
                raise refusal(
                    f"{path} has version {manifest['version']}, but this release reads up to {VERSION}. "
                    "Upgrade shardwright."
                )
            complete = manifest.keys() >= {"int_keys", "other_keys", "metadata_crc32"}
            if not complete or manifest["ranks"] != len(manifest["crc32"]):
                raise ValueError
        except CheckpointError:
            raise
        except Exception:
            raise refusal(f"{path} is missing or damaged. {RESTORE}") from None
        return manifest

    def own_path(self, key: str) -> tree.Path:
        """As in the state that was saved, so without the rank."""
        path = self.paths[key]
        return path[2:] if self.ranks and path[0] == PER_RANK else path

    def forms(self) -> StoredObjects:
        keys = {
            key if self.own_path(key) == self.paths[key] else tree.key_of(self.own_path(key))
            for key, kind in self.kinds.items()
            if not hasattr(kind, "chunks")
        }
        numbered = {key.removesuffix(FIRST_GROUP) for key in keys if key.endswith(FIRST_GROUP)}
        return StoredObjects(numbered, () if self.ranks else keys)

    def restore_keys(self, entries: Container[str]) -> None:
        """Gives the paths under these entries the dicts' keys that are no text."""
        numbers, others = set(self.manifest.get("int_keys", ())), self.manifest.get("other_keys", {})

        def restored(steps: tree.Path) -> str | int:
            if (key := tree.key_of(steps)) in numbers:
                return tree.Key.of(int(steps[-1]))
            try:
                return (
                    tree.Key.of(self.reader.loads(bytes.fromhex(others[key]))) if key in others else steps[-1]
                )
            except Untrusted as error:
                raise distrust(f"the key {key} in {self.folder}", error) from None

        for key, steps in self.paths.items() if numbers or others else ():
            if self.own_path(key)[0] in entries:
                self.paths[key] = tuple(map(restored, tree.prefixes(steps)))

    def _file(self, name: str) -> Path:
        path, end = self.folder / name, self.ends[name]
        if not path.is_file():
            raise refusal(f"{path} is missing. {RESTORE}")
        if (size := path.stat().st_size) < end:
            raise refusal(f"{path} is truncated: it has {size} of {end} bytes. {RESTORE}")
        if size > end and self.manifest:
            raise refusal(f"{path} is damaged: it has {size} bytes, and not {end}. {RESTORE}")
        return path

    def check_sizes(self, job: Job) -> None:
        for name in sorted(self.ends)[job.rank :: job.size]:
            self._file(name)

    def read(self, index: Any) -> Any:
        place = self.places[index]
        path = self._file(place.relative_path)
        if getattr(place, "transform_descriptors", None):
            raise refusal(f"{path} is compressed or otherwise transformed. Load it with dcp.load.")
        with path.open("rb") as file:
            file.seek(place.offset)
            data = file.read(place.length)
        checksums = self.manifest.get("crc32", {}).get(place.relative_path, {})
        if self.manifest and checksums.get(str(place.offset)) != zlib.crc32(data):
            raise refusal(
                f"{path} is damaged or from another save: {index.fqn} fails its checksum. {RESTORE}"
            )
        try:
            if not self.manifest:
                _check_archive(data)
            return self.reader.load_archive(data)
        except Untrusted as error:
            raise distrust(f"{index.fqn} in {path}", error) from None
        except Exception as error:
            raise refusal(f"{index.fqn} cannot be read from {path}: {error}. {RESTORE}") from None


def _check_archive(data: bytes) -> None:
    """dcp.save keeps no checksums, but torch.save's archives have their own, which torch.load passes over."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise ValueError("it fails its checksum")
