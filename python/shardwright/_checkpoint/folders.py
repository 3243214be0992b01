"""Replacing what a folder holds, while this job may be killed and other jobs may do the same.

A draft has a name that no other has had, and one hidden file says where it stands:

.<name>.pending     It is being written. Renaming this file to the folder's entry point commits the draft.
.<name>.revoked     The file above after another rename, so the draft can never be committed.
.<name>.replaced    It was committed once, and a later draft set out to replace it.

Only what has one of the last two marks, and is not current, is ever deleted. That rests on atomic renames
alone. Locks only tell that a job is still at work: where they do not reach other hosts, such a job is taken
for dead, and fails before its commit.
"""

import abc
import contextlib
import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .._core.job import CheckpointError, Job, refusal, sync_folder


def try_lock(file: IO[Any], kind: int = fcntl.LOCK_EX) -> bool:
    """False if another holds the lock. It lasts until the file is closed, which a kill does too."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


class Drafts(abc.ABC):
    """The drafts of one kind in a folder. Only rank 0 changes their marks."""

    kind: str
    #: Whether a folder with no current draft may only have lost its entry point on the way.
    has_hidden_entry = True

    def __init__(self, folder: Path) -> None:
        self.folder, self.committed = folder, ""

    @abc.abstractmethod
    def current(self) -> set[str]:
        """The drafts that a reader would open now."""

    @abc.abstractmethod
    def staging(self, name: str) -> Path:
        """The folder for a draft's files."""

    @abc.abstractmethod
    def discard(self, name: str) -> bool:
        """Deletes a draft's files, and says whether it could."""

    def mark(self, name: str, standing: str = "pending") -> Path:
        return self.folder / f".{name}.{standing}"

    @contextlib.contextmanager
    def new(self, job: Job) -> Iterator[str]:
        """Yields the name of a new draft on all ranks. What is not committed by the end is deleted."""
        with contextlib.ExitStack() as stack:
            name = job.first(lambda: self._begin(stack))
            try:
                yield name
            except CheckpointError:
                job.first(lambda: self._blame_other_job(name))
                raise

    def _blame_other_job(self, name: str) -> None:
        """Whatever a rank has met in a draft that was revoked, that is the cause."""
        if self.folder.is_dir() and not self.mark(name).exists() and name != self.committed:
            raise refusal(
                f"another job began to write to {self.folder}, and this {self.kind} gave way to it. "
                "Stop that job, or give each a folder of its own."
            )

    def _begin(self, stack: contextlib.ExitStack) -> str:
        name = f"{self.kind}-{uuid.uuid4().hex}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.sweep()
            try_lock(stack.enter_context(self.mark(name).open("xb")))
            stack.callback(self._end, name)
            self.staging(name).mkdir()
        except OSError as error:
            raise refusal(
                f"cannot save to {self.folder}: {error.strerror}. Choose a writable folder."
            ) from None
        return name

    def _end(self, name: str) -> None:
        if name != self.committed:
            with contextlib.suppress(OSError):
                os.replace(self.mark(name), self.mark(name, "revoked"))
            with contextlib.suppress(OSError):
                self.mark(name, "revoked").touch()  # Another job may have swept before our last write.
                self.sweep()

    def fill(self, name: str, data: bytes) -> None:
        """Writes the file that will be the entry point. A revoked draft must not get that file back."""
        with self.mark(name).open("r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def retire_current(self) -> None:
        for old in self.current():
            self.mark(old, "replaced").touch()

    def commit(self, name: str, entry: str) -> None:
        sync_folder(self.folder)
        os.replace(self.mark(name), self.folder / entry)
        self.committed = name
        sync_folder(self.folder)

    def marks(self, standings: str) -> list[tuple[str, str]]:
        pattern = re.compile(rf"\.({self.kind}-[0-9a-f]{{32}})\.({standings})")
        return [(found[1], found[2]) for found in map(pattern.fullmatch, os.listdir(self.folder)) if found]

    def sweep(self) -> None:
        """Deletes the drafts of dead jobs, and those that have been replaced."""
        for name, _ in self.marks("pending"):
            with contextlib.suppress(OSError), self.mark(name).open("r+b") as file:
                if try_lock(file):
                    os.replace(self.mark(name), self.mark(name, "revoked"))
        if not (marked := self.marks("revoked|replaced")):
            return
        current = self.current()  # Read after the marks, since a marked draft never becomes current.
        unsure = self.has_hidden_entry and not current
        for name, standing in marked:
            with contextlib.suppress(OSError):
                if name not in current and not (unsure and standing == "replaced") and self.discard(name):
                    self.mark(name, standing).unlink()
