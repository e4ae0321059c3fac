"""Read from a shared file system, where each `open` costs a round trip and a read may fail for a while."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from allranks.verbose import logger

T = TypeVar("T")

_TRANSIENT = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)
_PAUSES = (0.0, 0.1, 1.0)  # seconds before each retry
_SMALL = 1 << 20
_PATIENCE = 5.0  # for all pauses together, so that an outage does not cost a second per file


class Disk:
    """A file that cannot be read looks empty, and is listed in `failures`. Only the last file stays open."""

    def __init__(self) -> None:
        self.failures: dict[str, OSError] = {}
        self._patience = _PATIENCE
        self._open: tuple[str, int] | None = None

    def read(self, path: str, offset: int, length: int) -> bytes:
        return self._with_file(path, lambda fd: _read(fd, offset, length), b"")

    def read_all(self, path: str) -> bytes:
        return self._with_file(path, lambda fd: _read(fd, 0, os.fstat(fd).st_size), b"")

    def read_if_present(self, path: str) -> bytes:
        """For a small file that a trace may lack. It is opened anew, since NFS shows others' writes only then."""
        self.close()
        data = self._with_file(path, lambda fd: _read(fd, 0, min(os.fstat(fd).st_size, _SMALL)), b"")
        self.failures.pop(path, None)
        return data

    def size(self, path: str) -> int:
        """NFS may answer `stat` from its cache, but asks the server when a file is opened."""
        return self._with_file(path, lambda fd: os.fstat(fd).st_size, 0)

    def retry(self, action: Callable[[], T]) -> T:
        """Raises the last error if the action keeps failing."""
        for pause in _PAUSES:
            try:
                return action()
            except OSError as error:
                self.close()  # a stale handle stays stale
                if error.errno not in _TRANSIENT or pause > self._patience:
                    raise
                self._patience -= pause
                time.sleep(pause)
        return action()

    def close(self) -> None:
        if self._open:
            (_, fd), self._open = self._open, None
            with contextlib.suppress(OSError):
                os.close(fd)

    def _with_file(self, path: str, action: Callable[[int], T], default: T) -> T:
        if path in self.failures:
            return default
        try:
            return self.retry(lambda: action(self._descriptor(path)))
        except OSError as error:
            logger.debug("could not read %s: %s", path, error)
            self.failures[path] = OSError(error.errno, error.strerror, path)
            return default

    def _descriptor(self, path: str) -> int:
        if not self._open or self._open[0] != path:
            self.close()
            self._open = path, os.open(path, os.O_RDONLY)
        return self._open[1]


def _read(fd: int, offset: int, length: int) -> bytes:
    """A network file system may return less than was asked for, before the end of the file."""
    data = os.pread(fd, length, offset)
    while len(data) < length and (more := os.pread(fd, length - len(data), offset + len(data))):
        data += more
    return data
