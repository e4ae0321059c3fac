"""How the ranks of `allranks diff` tell the command what they do to files: through a private folder, and not the trace.

A path is the user's text, and the log must outlive a rank that dies.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
import secrets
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
        return os.path.lexists(self.copy_of(path))

    def copy_of(self, path: str) -> str:
        """It ends in the file's own name, so that it can be found by hand if the command is killed."""
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        return os.path.join(self.folder, f"{digest}-{os.path.basename(path)[-50:]}")

    def keep(self, path: str) -> None:
        """Copy a file or a link, if there is room."""
        size = os.lstat(path).st_size
        if path in self or size > min(self._room, room_in(self.folder)):
            return
        self._room -= size
        with _draft_of(path, self.folder) as draft, contextlib.suppress(FileExistsError):
            os.link(draft, self.copy_of(path), follow_symlinks=False)

    def is_unchanged(self, path: str) -> bool:
        """Whether a file has a copy, and still its size and time."""
        if path not in self or not os.path.lexists(path):
            return False
        file, copy = os.lstat(path), os.lstat(self.copy_of(path))
        return (file.st_size, file.st_mtime_ns) == (copy.st_size, copy.st_mtime_ns)

    def put_back(self, path: str) -> None:
        """Replace a file by its copy, whole or not at all. Writing in place might go through a link to another."""
        folder = os.path.dirname(path)
        if os.path.realpath(folder) != folder:
            raise NotADirectoryError(f"{folder} has become a link")
        os.makedirs(folder, exist_ok=True)
        with _draft_of(self.copy_of(path), folder) as draft:
            os.replace(draft, path)


def folders_above(path: str) -> Iterator[str]:
    """The nearest first."""
    while path != os.sep:
        path = os.path.dirname(path)
        yield path


def room_in(folder: str) -> int:
    """The bytes that a copy may take, since others need the disk too."""
    return shutil.disk_usage(folder).free // 2


@contextlib.contextmanager
def _draft_of(path: str, folder: str) -> Iterator[str]:
    """Yield a copy with the same mode and times, under a passing name in this folder."""
    draft = os.path.join(folder, f".allranks-{secrets.token_hex(8)}")
    try:
        shutil.copy2(path, draft, follow_symlinks=False)
        yield draft
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
