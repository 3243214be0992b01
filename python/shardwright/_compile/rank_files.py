"""Replacing one file on each rank, so that a kill at any moment leaves all the old ones or all the new ones.

Each rank writes its file into a hidden folder beside the path. The first rank's folder also holds a switch:

switch/old/<rank>, switch/new/<rank>    Links to that rank's earlier file and to its new one.
switch/current                          A link to `old`, until one rename makes it a link to `new`.

Each path first becomes a link to switch/current/<rank>. Once the switch is thrown, the file takes its place.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from .._checkpoint.folders import try_lock
from .._core.job import sync_folder

NEW, OLD, LOCK = "module", "earlier", "lock"
BYTES_IN_NUMBER = 7


class RankFiles:
    def __init__(self, path: Path, save_id: int, from_all_ranks: Callable[[int], list[int]]) -> None:
        self.path, self.from_all_ranks = path, from_all_ranks
        self.tag = f"{zlib.crc32(os.fsencode(path.name)):x}"
        # Ranks that name one file meet in this folder. The others have a name or a place of their own.
        self.folder = Path(os.path.realpath(path.parent)) / f".{save_id:x}-{self.tag}"
        self.switch = self.folder / "switch"
        tokens = from_all_ranks(token := secrets.randbits(62))
        self.rank, self.ranks = tokens.index(token), len(tokens)

    def replace(self, write: Callable[[Path], object]) -> None:
        """If this fails once the paths may be links, what they lead to stays until the next save."""
        with contextlib.ExitStack() as stack:
            try:
                self._stage(write, stack)
            except BaseException:
                shutil.rmtree(self.folder, ignore_errors=True)
                raise
            if self.ranks > 1 and self._joins_switch():
                with self._together():
                    self._link(self.path, self.switch / "current" / str(self.rank))
                with self._together():
                    if self.rank == 0:
                        self._link(self.switch / "current", self.switch / "new")
            with self._together():
                os.replace(self.folder / NEW, self.path)
                sync_folder(self.path.parent)
        self._sweep()

    def _stage(self, write: Callable[[Path], object], stack: contextlib.ExitStack) -> None:
        with self._together():
            if self.path.is_dir():
                raise OSError(errno.EISDIR, "")
            self.folder.mkdir()
            try_lock(stack.enter_context((self.folder / LOCK).open("xb")))
        with self._together():
            write(self.folder / NEW)
            with (self.folder / NEW).open("rb") as file:
                os.fsync(file.fileno())
            sync_folder(self.folder)
            for side in ("old", "new") if self.rank == 0 else ():
                (self.switch / side).mkdir(parents=True)

    def _joins_switch(self) -> bool:
        """False on all ranks if one does not see the first rank's folder, or its file system has no links."""
        self.switch = Path(os.fsdecode(self._of_first_rank(os.fsencode(self.switch))))
        earlier, failed = Path(os.path.realpath(self.path)), 0
        try:
            if self.path.exists() and not self.path.is_symlink():
                os.link(self.path, earlier := self.folder / OLD)
            elif not self.path.exists():
                earlier = self.folder / OLD
            for side, target in (("old", earlier), ("new", self.folder / NEW)):
                # Not by a rename, since the switch may be on another file system.
                os.symlink(os.path.relpath(target, self.switch / side), self.switch / side / str(self.rank))
                sync_folder(self.switch / side)
            if self.rank == 0:
                self._link(self.switch / "current", self.switch / "old")
            os.symlink(NEW, self.folder / "probe")
            sync_folder(self.folder)
        except OSError:
            failed = 1
        return not any(self.from_all_ranks(failed))

    def _of_first_rank(self, data: bytes) -> bytes:
        length = self.from_all_ranks(len(data))[0]
        numbers = [
            self.from_all_ranks(int.from_bytes(data[at : at + BYTES_IN_NUMBER], "little"))[0]
            for at in range(0, length, BYTES_IN_NUMBER)
        ]
        return b"".join(number.to_bytes(BYTES_IN_NUMBER, "little") for number in numbers)[:length]

    def _link(self, place: Path, target: Path) -> None:
        """Relative, so that the folder can be moved."""
        os.symlink(os.path.relpath(target, os.path.realpath(place.parent)), self.folder / "link")
        os.replace(self.folder / "link", place)
        sync_folder(place.parent)

    def _sweep(self) -> None:
        """Deletes this save's folder and those of killed saves, into which no path leads any more."""
        for folder in self.folder.parent.iterdir():
            if re.fullmatch(rf"\.[0-9a-f]+-{self.tag}", folder.name):
                with contextlib.suppress(OSError):
                    with (folder / LOCK).open("ab") as file:
                        is_free = try_lock(file)
                    if is_free:
                        shutil.rmtree(folder)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Raises on every rank if the block fails on one."""
        failure = None
        try:
            yield
        except (OSError, RuntimeError) as error:  # PyTorch's writer reports a full disk as a RuntimeError.
            failure = error
        own = 0 if failure is None else getattr(failure, "errno", None) or errno.EIO
        codes = self.from_all_ranks(own)
        if not (code := own or max(codes)):
            return
        whose = self.path if own else f"the file of the mesh's rank {codes.index(code)}"
        cause = (
            "another rank writes the same file. Put the rank into the name"
            if code == errno.EEXIST
            else f"{os.strerror(code)}. Give a file in a writable folder that exists and has room"
        )
        raise type(OSError(code, ""))(f"[shardwright] cannot write {whose}: {cause}.") from failure
