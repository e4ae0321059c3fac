"""Tell `allranks diff` what the script does to files, and keep a copy of each before it is changed.

Python's audit events show that, except for native libraries. The command finds their files by the times of change.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from allranks.protocol.file_uses import Copies, FileWatch, Use, folders_above
from allranks.verbose import tolerate

_WRITES = os.O_WRONLY | os.O_RDWR
_NO_FILES = ("/proc/", "/sys/")


def install(watch: FileWatch) -> None:
    """An audit hook cannot be removed, but the ranks of a script end with it."""
    handlers = _Teller(watch).handlers()
    busy: set[int] = set()  # the threads that are in a handler, which uses files itself

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in handlers or threading.get_ident() in busy:
            return
        caller = sys._getframe().f_back
        if caller and "importlib" in caller.f_code.co_filename:
            return
        busy.add(threading.get_ident())
        try:
            with tolerate("note the use of a file", OSError, ValueError, Exception):
                handlers[event](*arguments)
        finally:
            busy.discard(threading.get_ident())

    sys.addaudithook(audit)


class _Teller:
    """Its handlers take the arguments of their events, which come before the deed."""

    def __init__(self, watch: FileWatch) -> None:
        self._watch, self._copies = watch, Copies(watch.copies)
        self._told: set[tuple[Use, str]] = set()

    def handlers(self) -> dict[str, Callable[..., None]]:
        return {
            "open": self._open,
            "os.truncate": lambda name, length: self._open(name, None, os.O_WRONLY),
            "os.rename": self._rename,
            "os.remove": lambda name, folder: self._change(_entry(name, folder)),
            "os.symlink": lambda target, name, folder: self._change(_entry(name, folder)),
            "os.link": lambda target, name, target_folder, folder: self._change(_entry(name, folder)),
            "os.mkdir": self._mkdir,
            "os.listdir": self._look_into,
            "os.scandir": self._look_into,
        }

    def _open(self, name: Any, mode: object, flags: int) -> None:
        if isinstance(name, int) or not (flags & _WRITES or self._watch.known):
            return
        path = os.path.realpath(os.fsdecode(name))
        if path in self._watch.known and not flags & (os.O_WRONLY | os.O_TRUNC):
            self._tell(Use.READ, path)
        if flags & _WRITES and not os.path.isdir(path):
            self._change(path, Use.REPLACE if flags & os.O_TRUNC else Use.EXTEND)

    def _rename(self, old_name: Any, new_name: Any, old_folder: int, new_folder: int) -> None:
        old, new = _entry(old_name, old_folder), _entry(new_name, new_folder)
        for path in (old, *_paths_within(old)):
            self._change(path)
            self._change(new + path.removeprefix(old))

    def _mkdir(self, name: Any, mode: int, folder: int) -> None:
        path = _entry(name, folder)
        if os.path.lexists(path):
            self._look_into(path)
        else:
            self._tell(Use.CREATE, path)

    def _look_into(self, name: Any) -> None:
        if name is not None and not isinstance(name, int):
            self._tell(Use.LOOK_INTO, os.path.realpath(os.fsdecode(name)))

    def _change(self, path: str, use: Use = Use.REPLACE) -> None:
        if path.startswith(_NO_FILES) or (Use.CREATE, path) in self._told or (Use.REPLACE, path) in self._told:
            return
        if not os.path.lexists(path) or self._is_in_own_folder(path):
            self._tell(Use.CREATE, path)
        elif os.path.isfile(path) or os.path.islink(path):
            self._tell(use, path)
            if path not in self._watch.known:
                self._copies.keep(path)

    def _is_in_own_folder(self, path: str) -> bool:
        return any((Use.CREATE, folder) in self._told for folder in folders_above(path))

    def _tell(self, use: Use, path: str) -> None:
        if (use, path) not in self._told:
            self._told.add((use, path))
            self._watch.tell(use, path)


def _paths_within(path: str) -> Iterator[str]:
    if not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, name) for name in (*folders, *files))


def _entry(name: Any, folder: int) -> str:
    """The whole path of a name that may be a link itself. `folder` is the `dir_fd` of a call, or negative."""
    path = os.fsdecode(name).rstrip(os.sep)
    if folder >= 0:
        path = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), path)
    parent, last = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))
