"""How the ranks of `allranks diff` tell the command what they do to files: through a private folder, and not the trace.

A path is the user's text, and the log must outlive a rank that dies.
"""

from __future__ import annotations

import contextlib
import enum
import filecmp
import hashlib
import os
import shutil
from collections.abc import Iterator

import msgspec

MOST_KEPT_BYTES = 2_000_000_000


class Use(enum.StrEnum):
    READ = "r"
    CREATE = "c"  # of a file or folder that was not there
    REPLACE = "w"  # also remove
    EXTEND = "a"
    LOOK_INTO = "l"  # a folder in which a native library may write


class FileWatch(msgspec.Struct, frozen=True):
    """What one run is to tell."""

    log: str  # all of its processes append to this file, so that it has the order of their uses
    copies: str  # the folder that gets each file before it is changed
    known: frozenset[str] = frozenset()  # what earlier runs wrote. Only reads of these are told, and none is copied.

    def tell(self, use: Use, path: str) -> None:
        descriptor = os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, os.fsencode(f"{use}{path}\0"))
        finally:
            os.close(descriptor)

    def told(self) -> Iterator[tuple[Use, str]]:
        with contextlib.suppress(FileNotFoundError), open(self.log, "rb") as log:
            for line in os.fsdecode(log.read()).split("\0")[:-1]:
                yield Use(line[0]), line[1:]


class Copies:
    """A folder with copies of files. Of several processes that copy one, the first wins, as it was yet unchanged."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._room = MOST_KEPT_BYTES

    def __contains__(self, path: str) -> bool:
        return os.path.lexists(self._copy_of(path))

    def keep(self, path: str) -> None:
        """Copy a file or a link, if there is room."""
        size = os.lstat(path).st_size
        if path in self or size > min(self._room, shutil.disk_usage(self.folder).free // 2):
            return
        self._room -= size
        unfinished = f"{self._copy_of(path)}.{os.getpid()}"
        shutil.copy2(path, unfinished, follow_symlinks=False)
        with contextlib.suppress(FileExistsError):
            os.link(unfinished, self._copy_of(path), follow_symlinks=False)
        os.remove(unfinished)

    def is_unchanged(self, path: str) -> bool:
        return filecmp.cmp(path, self._copy_of(path), shallow=False)

    def put_back(self, path: str) -> None:
        """Give a file the content, mode and times of its copy. It is written in place, for its hard links' sake."""
        copy = self._copy_of(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.islink(path) or os.path.islink(copy) or not os.access(path, os.W_OK):
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
        shutil.copy2(copy, path, follow_symlinks=False)

    def _copy_of(self, path: str) -> str:
        return os.path.join(self.folder, hashlib.sha256(os.fsencode(path)).hexdigest())
