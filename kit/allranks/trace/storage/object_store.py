"""Any URL of fsspec as a storage. Its driver is loaded at the first request."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from allranks.trace.storage import drivers
from allranks.trace.storage.deadlines import Deadlines
from allranks.trace.storage.interface import FileInfo, FolderListing, Storage, StoreFailure
from allranks.trace.storage.urls import scrubbed, without_credentials
from allranks.verbose import logger, tolerate

T = TypeVar("T")

_TIME_FIELDS = ("LastModified", "mtime", "last_modified", "created")  # each driver has its own
_ERRORS_OF_A_KEY = {FileNotFoundError: errno.ENOENT, NotADirectoryError: errno.ENOTDIR, IsADirectoryError: errno.EISDIR}
_TOP_FOLDER = re.compile(r"(?<=.)/")  # ends at this
_PAST_THE_END = ("InvalidRange", "416")
_EXISTS = ("PreconditionFailed", "ConditionalRequestConflict", "412")
_NO_CONDITIONS = ("NotImplemented", "501")
_RIVAL_SECONDS = 0.25  # in which a process that has won the lock writes the file
_RECONNECT_SECONDS = 30.0


class ObjectStore(Storage):
    """Keeps objects under `url`. It raises StoreFailure for all errors but those that concern a single key."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._url = url
        self._deadlines = Deadlines()
        self._lock = threading.RLock()
        self._file_system: Any = None
        self._connected_at = 0.0
        self._root = ""
        self._has_conditions: bool | None = None  # whether it refuses a conditional write; unknown before the first

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        stop = None if length is None else offset + length

        def read(file_system: Any, path: str) -> bytes:
            try:
                return bytes(file_system.cat_file(path, start=offset, end=stop))
            except Exception as error:
                if drivers.code_of(error) in _PAST_THE_END:
                    return b""
                raise

        if length == 0:  # HTTP has no empty range
            return b""
        return self._request(key, read, length or 0)

    def list(self, folder: str, prefix: str = "") -> FolderListing:
        listing = FolderListing({}, [])
        for entry in self._request(folder, _entries):
            name = posixpath.basename(entry["name"].rstrip("/"))
            if not name.startswith(prefix):
                continue
            if entry["type"] == "directory":
                listing.folders.append(name)
            else:
                listing.files[name] = _info_of(entry)
        return listing

    def info(self, key: str) -> FileInfo:
        return _info_of(self._request(key, _entry_of_file))

    def put(self, key: str, data: bytes) -> None:
        self._request(key, lambda file_system, path: _write(file_system, path, data), len(data))

    def create(self, key: str, data: bytes) -> bool:
        if self._read_if_present(key) is not None:  # a read costs a tenth of a write, and most who try come second
            return False
        if self._has_conditions is None:
            self._has_conditions = self._refuses_second_write(f"{key}.trial-{os.urandom(8).hex()}")
        if self._has_conditions:
            return self._put_if_absent(key, data)
        return self._put_unless_outrun(key, data)

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(key, lambda file_system, path: file_system.rm_file(path))

    def describe(self, key: str) -> str:
        url = without_credentials(self._url)
        if not key:
            return url
        return f"{url.removesuffix('/')}/{key}"

    def glob(self, pattern: str) -> Sequence[str]:
        """The keys of the files that match a pattern with wildcards."""
        found = self._request(pattern, lambda file_system, path: file_system.glob(path, detail=True))
        return [path.removeprefix(f"{self._root}/") for path, entry in found.items() if entry["type"] == "file"]

    def download(self, key: str, target: Path) -> None:
        """Copy a file, which may be too large for the memory."""
        self._request(key, lambda file_system, path: file_system.get_file(path, str(target)), self.info(key).size)

    def _read_if_present(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self.read(key)
        return None

    def _refuses_second_write(self, key: str) -> bool:
        """Try conditional writes on a key of our own, since some stores take them and ignore the condition."""
        is_refused = True
        if self._put_if_absent(key, b""):
            is_refused = not self._put_if_absent(key, b"")
        with tolerate("delete a trial object", OSError):
            self.delete(key)
        return is_refused

    def _put_if_absent(self, key: str, data: bytes) -> bool:
        """Return False if the store refuses, since the key exists. One that knows no conditions may write nothing."""

        def put(file_system: Any, path: str) -> bool:
            try:
                _write(file_system, path, data, mode="create")
            except Exception as error:
                if isinstance(error, FileExistsError) or drivers.code_of(error) in _EXISTS:
                    return False
                if drivers.code_of(error) not in _NO_CONDITIONS:
                    raise
            return True

        return self._request(key, put, len(data))

    def _put_unless_outrun(self, key: str, data: bytes) -> bool:
        """Of several who write their token to a lock at about the same time, only the last finds it there."""
        lock, token = f"{key}.lock", os.urandom(16)
        self.put(lock, token)
        time.sleep(_RIVAL_SECONDS)
        if self._read_if_present(lock) != token:
            time.sleep(_RIVAL_SECONDS)  # for the winner to write, since our caller may read the file next
            return False
        is_absent = self._read_if_present(key) is None
        if is_absent:
            self.put(key, data)
        with tolerate("delete a lock", OSError):
            self.delete(lock)
        return is_absent

    def _request(self, key: str, action: Callable[[Any, str], T], size: int = 0) -> T:
        """Call `action` with the file system and the path of `key`, within a deadline."""

        def request() -> T:
            with self._connection() as file_system:
                return action(file_system, f"{self._root}/{key}".rstrip("/"))

        if self._file_system is None:  # an import takes its time, whatever the store does
            drivers.load_drivers(self._url)
        try:
            return self._deadlines.run(request, size)
        except Exception as error:
            failure = self._translated(error, key)
        # A driver keeps a connection that was lost, and credentials that have expired or were not found at first.
        if isinstance(failure, StoreFailure) and time.monotonic() - self._connected_at >= _RECONNECT_SECONDS:
            self._file_system = None
        raise failure

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Any]:
        """Lend the file system. One that is not asynchronous, such as FTP's, serves one thread at a time."""
        with self._lock:
            file_system = self._file_system
            if file_system is None:
                file_system, self._root = drivers.open_file_system(self._url)
                self._file_system, self._connected_at = file_system, time.monotonic()
            if not file_system.async_impl:
                yield file_system
                return
        yield file_system

    def _translated(self, error: Exception, key: str) -> OSError:
        if isinstance(error, StoreFailure):
            return error
        for kind, number in _ERRORS_OF_A_KEY.items():
            if isinstance(error, kind) and drivers.code_of(error) != "NoSuchBucket":
                return OSError(number, os.strerror(number), self.describe(key))
        details = scrubbed("".join(traceback.format_exception(error)))
        logger.debug("a request for %s failed\n%s", self.describe(key), details)
        return drivers.failure_of(error)


def _entries(file_system: Any, path: str) -> list[Mapping[str, Any]]:
    file_system.invalidate_cache(path)
    entries = []
    for entry in file_system.ls(path, detail=True):
        name = entry["name"]
        if name == path and entry["type"] != "directory" and entry["size"]:
            raise NotADirectoryError
        if name.rstrip("/") != path:  # some tools mark a folder with an empty object
            entries.append(entry)
    return entries


def _entry_of_file(file_system: Any, path: str) -> Mapping[str, Any]:
    file_system.invalidate_cache(posixpath.dirname(path))
    entry: Mapping[str, Any] = file_system.info(path)
    if entry["type"] == "directory":
        raise FileNotFoundError
    return entry


def _info_of(entry: Mapping[str, Any]) -> FileInfo:
    """Times are in whole seconds, since a store may give fractions in a listing and not elsewhere."""
    size = entry["size"] or 0
    for field in _TIME_FIELDS:
        match entry.get(field):
            case datetime() as moment:
                return FileInfo(size, int(moment.timestamp()))
            case int() | float() as seconds:
                return FileInfo(size, int(seconds))
    return FileInfo(size, 0.0)


def _write(file_system: Any, path: str, data: bytes, **options: str) -> None:
    """Write an object. A file server needs its folders first, but a bucket is never made: its name may be a typo."""
    try:
        file_system.pipe_file(path, data, **options)
    except FileNotFoundError:
        if not file_system.exists(_TOP_FOLDER.split(path)[0]):
            raise drivers.no_bucket() from None
        file_system.makedirs(posixpath.dirname(path), exist_ok=True)
        file_system.pipe_file(path, data, **options)
