"""Putting an export in the place of an earlier one, so that readers find a whole one at every moment.

Readers take the file that config.json names under `transformers_weights`, or else model.safetensors, or else
the index. The files behind an index have their export's name in theirs, so they overwrite nothing.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from .._core.job import CheckpointError, durable_file, refusal, sync_folder
from .folders import Drafts, try_lock
from .safetensors import CONFIG, INDEX, PINNED, SINGLE, pinned_file, read_index

#: How long a job waits while another renames its files.
PATIENCE_SECONDS = 10
#: As transformers and release 0.1.0 name the files behind an index.
NUMBERED = re.compile(r"model-\d+-of-\d+\.safetensors")
OURS = re.compile(r"model-(?:\d+-of-\d+-)?([0-9a-f]{32})\.safetensors(?:\.index\.json)?")


def file_name(export: str, number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}-{export.removeprefix('export-')}.safetensors"


def _export_of(file: str) -> str | None:
    return f"export-{found[1]}" if (found := OURS.fullmatch(file)) else None


class Exports(Drafts):
    kind = "export"
    has_hidden_entry = False

    def _indexed(self) -> set[str]:
        with contextlib.suppress(FileNotFoundError, CheckpointError):
            return set(read_index(self.folder / INDEX).values())
        return set()

    def current(self) -> set[str]:
        return set(filter(None, map(_export_of, {*self._indexed(), pinned_file(self.folder) or ""})))

    def staging(self, name: str) -> Path:
        return self.folder / f".{name}"

    def discard(self, name: str) -> bool:
        shutil.rmtree(self.staging(name), ignore_errors=True)
        for file in os.listdir(self.folder):
            if _export_of(file) == name:
                (self.folder / file).unlink(missing_ok=True)
        return not self.staging(name).exists()

    def publish(self, name: str, entry: str) -> None:
        """The draft's files are complete, and its pending file is to become `entry`."""
        staging = self.staging(name)
        with self._alone():
            earlier = self._indexed()
            self.retire_current()
            for file in filter(_export_of, os.listdir(staging)):
                os.replace(staging / file, self.folder / file)
            others = {path.name: path.read_bytes() for path in staging.iterdir()}
            shutil.rmtree(staging)
            before = (self.folder / CONFIG).read_bytes() if (self.folder / CONFIG).is_file() else None
            if before and pinned_file(self.folder) and CONFIG not in others:
                others[CONFIG] = _pinning(before, None)
            config, second_name = others.pop(CONFIG, None), None
            if config and before is None:
                self._put(CONFIG, config)
            elif config and config != before:
                second_name = self._switch_with_config(name, entry, config)
            try:
                self.commit(name, entry)
            except OSError:
                if second_name and before:
                    self._put(CONFIG, before)
                raise
            if second_name and entry == SINGLE:
                self.mark(name, "replaced").touch()  # For the second name, should this job be killed.
            self._withdraw(INDEX if entry == SINGLE else SINGLE)
            for file, data in others.items():
                self._put(file, data)
            if config and second_name:
                self._put(CONFIG, config)
                second_name.unlink(missing_ok=True)
            for file in filter(NUMBERED.fullmatch, earlier - self._indexed()):
                (self.folder / file).unlink(missing_ok=True)
            self.sweep()
            sync_folder(self.folder)

    def _switch_with_config(self, name: str, entry: str, config: bytes) -> Path:
        """One rename must change both config and weights, so the config briefly names the new weights."""
        path = self.folder / entry.replace("model", name.replace("export", "model"))
        try:
            os.link(self.mark(name), path)
        except OSError:  # Not every file system has links.
            with self.mark(name).open("rb") as source, durable_file(path) as copy:
                shutil.copyfileobj(source, copy)
        self._put(CONFIG, _pinning(config, path.name))
        return path

    def _put(self, file: str, data: bytes) -> None:
        with durable_file(temporary := self.folder / f".{file}.new") as out:
            out.write(data)
        os.replace(temporary, self.folder / file)

    def _withdraw(self, entry: str) -> None:
        """Removes the other kind of entry point, unless a job on another host has just removed ours."""
        aside = self.folder / f".{entry}.old"
        with contextlib.suppress(FileNotFoundError):
            os.replace(self.folder / entry, aside)
            if not any(
                (self.folder / file).exists() for file in (INDEX if entry == SINGLE else SINGLE, entry)
            ):
                os.replace(aside, self.folder / entry)
        aside.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Keeps one job's config from ending up beside another's weights."""
        path, deadline = self.folder / ".export.lock", time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with path.open("ab") as file:
                if try_lock(file) and os.fstat(file.fileno()).st_nlink:  # Its last holder unlinks it.
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return
            time.sleep(0.02)
        raise refusal(f"another job is exporting to {self.folder}. Stop it, or choose another folder.")


def _pinning(config: bytes, file: str | None) -> bytes:
    fields = {key: value for key, value in json.loads(config).items() if key != PINNED}
    return json.dumps(fields | ({PINNED: file} if file else {}), indent=2).encode()
