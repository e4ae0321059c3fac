"""Find out what one run did to files: from what its ranks tell, and by a look at the folders before and after."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
import tempfile
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from allranks.protocol.file_uses import FileWatch, Use, folders_above

_MOST_ENTRIES = 20_000  # of one look
_MOST_IN_FOLDER = 4_000  # so that a data set leaves room for the other folders
_MOST_SECONDS = 1.0
_NOT_THE_SCRIPTS = re.compile(
    r"__pycache__|\.(git|hg|cache|\w+_cache|ipynb_checkpoints|lockfile|nfs\w+)|site-packages|node_modules"
    r"|.*-[0-9a-f]{64}-(cache|atime)|xla_gpu_\w+_cache\w*"  # JAX's compilation cache
    r"|allranks-(diff-|kept-)?\w{8}"
)


class _Stamp(NamedTuple):
    version: tuple[int, ...]  # is another after any change
    inode: int
    modified_at: int
    read_at: int
    is_folder: bool


@dataclass
class Changes:
    """Whole paths, without links on the way."""

    written: set[str] = field(default_factory=set)  # the files that are there afterwards
    removed: set[str] = field(default_factory=set)
    new: set[str] = field(default_factory=set)  # the written files that were not there before
    new_folders: set[str] = field(default_factory=set)
    extended: set[str] = field(default_factory=set)  # written, but not from scratch
    read: set[str] = field(default_factory=set)  # of the files that earlier runs wrote
    told: set[str] = field(default_factory=set)  # the ranks have named these
    certain: set[str] = field(default_factory=set)  # those, and what lies in the folders that the ranks have made
    in_use: set[str] = field(default_factory=set)  # another program has them open for writing
    is_complete: bool = True  # no folder was too large for the look

    @property
    def changed(self) -> set[str]:
        return self.written | self.removed


class Folders:
    """The working folder, and those that the script's arguments or its runs have pointed at."""

    def __init__(self, arguments: Iterable[str]) -> None:
        self._working = os.getcwd()
        self._began = time.time_ns()
        self._others = set(_folders_named_by(arguments))
        self._settings = os.path.join(os.path.realpath(os.path.expanduser("~")), ".")  # and caches, of libraries

    @contextlib.contextmanager
    def watching(self, watch: FileWatch) -> Iterator[Changes]:
        """Yield the changes of the run that is made meanwhile. They are filled in however that ends."""
        changes, began, before = Changes(), time.time_ns(), self._look(watch.known)
        try:
            yield changes
        finally:
            uses = [(use, path) for use, path in watch.told() if not self._is_ignored(path)]
            for use, path in uses:
                self._others.add(path if use is Use.LOOK_INTO or os.path.isdir(path) else os.path.dirname(path))
            told = _Told(uses)
            after = self._look(watch.known | told.first_change.keys(), told.first_change)
            _compare(before, after, told, began, changes)
            _find_reads(before, after, told, watch.known, changes)
            _set_open_files_apart(changes)

    def _look(self, paths: Iterable[str], made: Iterable[str] = ()) -> _Look:
        """Stamp these paths, and what the folders hold. Outside the working one, go down only where news are."""
        look = _Look()
        for path in paths:
            look.add(path)
        shared = {os.path.realpath(tempfile.gettempdir()), os.sep, "/dev", "/dev/shm"}  # where all programs write
        waiting = deque([*filter(look.is_folder, made), self._working, *sorted(self._others - shared)])
        deadline = time.monotonic() + _MOST_SECONDS
        while waiting:
            if len(look.stamps) > _MOST_ENTRIES or time.monotonic() > deadline:
                look.is_complete = False
                break
            for path in look.list(waiting.popleft()):
                if self._is_ignored(path) or not look.add(path) or not look.is_folder(path):
                    continue
                is_news = look.stamps[path].modified_at >= self._began
                if (is_news or self._is_within(path)) and not os.path.exists(f"{path}/pyvenv.cfg"):
                    waiting.append(path)
        return look

    def _is_within(self, path: str) -> bool:
        return path.startswith(os.path.join(self._working, ""))

    def _is_ignored(self, path: str) -> bool:
        if path.startswith(("/proc/", "/sys/", self._settings)) and not self._working.startswith(self._settings):
            return True
        return any(map(_NOT_THE_SCRIPTS.fullmatch, path.removeprefix(f"{self._working}/").split(os.sep)))


def _folders_named_by(arguments: Iterable[str]) -> Iterator[str]:
    for argument in arguments:
        name = argument.rpartition("=")[2]
        if os.sep in name:
            yield from filter(os.path.isdir, map(os.path.realpath, (name, os.path.dirname(name))))


class _Look:
    """The state of some files and folders at one time."""

    def __init__(self) -> None:
        self.stamps: dict[str, _Stamp] = {}
        self.is_complete = True
        self._absent: set[str] = set()
        self._is_listed_whole: dict[str, bool] = {}  # by folder

    def add(self, path: str) -> bool:
        """Returns whether it is a file, a link or a folder."""
        try:
            found = os.lstat(path)
        except OSError:
            self._absent.add(path)
            return False
        if stat.S_IFMT(found.st_mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            return False
        version = found.st_ino, found.st_size, found.st_mtime_ns
        is_folder = stat.S_ISDIR(found.st_mode)
        self.stamps[path] = _Stamp(version, found.st_ino, found.st_mtime_ns, found.st_atime_ns, is_folder)
        return True

    def list(self, folder: str) -> Collection[str]:
        """The paths in a folder, the first time that it is asked for."""
        if folder in self._is_listed_whole or os.path.islink(folder):
            return ()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            paths = [entry.path for entry in itertools.islice(entries, _MOST_IN_FOLDER)]
            self._is_listed_whole[folder] = len(paths) < _MOST_IN_FOLDER
            self.is_complete &= len(paths) < _MOST_IN_FOLDER
            return paths
        return ()

    def is_folder(self, path: str) -> bool:
        return path in self.stamps and self.stamps[path].is_folder

    def lacks(self, path: str) -> bool:
        """Whether a path is known not to be there."""
        for each in (path, *folders_above(path)):
            if each in self.stamps or each in self._is_listed_whole:
                return False
            if each in self._absent or self._is_listed_whole.get(os.path.dirname(each)):
                return True
        return False


class _Told:
    """The ranks' log."""

    def __init__(self, uses: Iterable[tuple[Use, str]]) -> None:
        self.first_change: dict[str, Use] = {}
        self.replaced: set[str] = set()
        self.read: set[str] = set()  # while they still held what an earlier run wrote
        for use, path in uses:
            if use is Use.READ and path not in self.replaced:
                self.read.add(path)
            if use in (Use.CREATE, Use.REPLACE):
                self.replaced.add(path)
            if use in (Use.CREATE, Use.REPLACE, Use.EXTEND):
                self.first_change.setdefault(path, use)

    def has_created(self, path: str) -> bool:
        """Whether the run has made it, or a folder that holds it."""
        if path in self.first_change:
            return self.first_change[path] is Use.CREATE
        return any(self.first_change.get(folder) is Use.CREATE for folder in folders_above(path))


def _compare(before: _Look, after: _Look, told: _Told, began: int, changes: Changes) -> None:
    changes.is_complete = before.is_complete and after.is_complete
    for path, stamp in after.stamps.items():
        old = before.stamps.get(path)
        if old and (stamp.is_folder or old.version == stamp.version):
            continue
        is_new = not old and (told.has_created(path) or before.lacks(path))
        if not (old or is_new or path in told.first_change or stamp.modified_at >= began):
            continue
        if not stamp.is_folder:
            changes.written.add(path)
        if is_new:
            (changes.new_folders if stamp.is_folder else changes.new).add(path)

    for path in (before.stamps.keys() | told.first_change.keys()) - after.stamps.keys():
        was_a_file = not before.is_folder(path) and (path in before.stamps or not told.has_created(path))
        if was_a_file and not os.path.lexists(path):
            changes.removed.add(path)
    for path in changes.changed | changes.new_folders:
        if path in told.first_change or told.has_created(path):
            changes.certain.add(path)
    changes.told = changes.certain & told.first_change.keys()
    changes.extended = (changes.written & told.first_change.keys()) - told.replaced


def _find_reads(before: _Look, after: _Look, told: _Told, known: Iterable[str], changes: Changes) -> None:
    """A native read shows in the time of access, if the file system keeps that."""
    changes.read |= told.read
    for path in known:
        old, stamp = before.stamps.get(path), after.stamps.get(path)
        if old and stamp and path not in told.replaced and old.inode == stamp.inode and old.read_at != stamp.read_at:
            changes.read.add(path)


def _set_open_files_apart(changes: Changes) -> None:
    """The ranks have ended, so a file that is still open is another program's, as is the target of `> log`."""
    if not changes.written:
        return
    for process in psutil.process_iter(["open_files"]):
        for file in process.info["open_files"] or ():
            if file.mode != "r" and file.path in changes.written:
                changes.in_use.add(file.path)
    changes.written -= changes.in_use - changes.certain
    changes.new -= changes.in_use
    changes.certain -= changes.in_use
