"""The files that the runs of a script share.

The first two runs use them as two plain runs would. Any further run is ours alone, so what it does to them is undone.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from allranks.cluster.supervisor.sigint import on_sigint
from allranks.frontends.cli.commands.diff.changes import Changes, Folders, folders_above
from allranks.protocol.file_uses import Copies, FileWatch
from allranks.verbose import tolerate


@dataclass
class Undoing:
    """What became of the files that the further runs changed."""

    undone: set[str] = field(default_factory=set)
    spoilt: set[str] = field(default_factory=set)  # there was no copy to put back
    left: set[str] = field(default_factory=set)  # new, and perhaps another program's
    displaced: set[str] = field(default_factory=set)  # put back, though another program may have changed them
    displaced_to: str = ""
    is_complete: bool = True  # as in `Changes`


class SharedFiles:
    """Follows the runs' files. `scratch` is a private folder for logs and copies, and `arguments` are the script's."""

    def __init__(self, scratch: str, arguments: Iterable[str]) -> None:
        self._scratch = scratch
        self._folders = Folders(arguments)
        self._originals = Copies(tempfile.mkdtemp(dir=scratch))  # as the user had them
        self._finals = Copies(tempfile.mkdtemp(dir=scratch))  # as the second run left them
        self._logs = 0
        self.first, self.second = Changes(), Changes()
        self.undoing = Undoing()

    # The first two runs

    @contextlib.contextmanager
    def first_run(self) -> Iterator[FileWatch]:
        watch = self._watch(self._originals, known=())
        with self._folders.watching(watch) as self.first:
            yield watch

    @contextlib.contextmanager
    def second_run(self) -> Iterator[FileWatch]:
        watch = self._watch(self._originals, known=self.first.written)
        with self._folders.watching(watch) as self.second:
            yield watch

    def _watch(self, copies: Copies, known: Iterable[str]) -> FileWatch:
        self._logs += 1
        return FileWatch(os.path.join(self._scratch, f"log-{self._logs}"), copies.folder, frozenset(known))

    @property
    def standing(self) -> set[str]:
        """The files that they have written, and left."""
        return (self.first.written - self.second.removed) | self.second.written

    @property
    def new_folders(self) -> set[str]:
        return self.first.new_folders | self.second.new_folders

    @property
    def own(self) -> set[str]:
        """The files that surely the script has changed: its ranks say so, or both runs have used them."""
        first, second = self.first, self.second
        return first.certain | second.certain | (first.written & (second.written | second.read))

    # Further runs

    def keep(self) -> set[str]:
        """Copy what the two runs have left. Returns the files without a copy that a further run would write too."""
        for path in [*sorted(self.second.written), *sorted(self.standing - self.second.written)]:
            with tolerate("keep a copy of a file", OSError):
                self._finals.keep(path)
        return {path for path in self.second.written & self.own if path not in self._finals}

    def resettable(self) -> set[str]:
        """After `keep`: the changed files that can be as they were before the first run, for a while."""
        found, standing, new = set(), self.standing, self._new()
        for path in self.own - self.new_folders:
            if (path in new or path in self._originals) and (path in self._finals or path not in standing):
                found.add(path)
        return found

    def _new(self) -> set[str]:
        return self.first.new | (self.second.new - self.first.changed)

    @contextlib.contextmanager
    def further_run(self, *, afresh: bool) -> Iterator[FileWatch]:
        """After `keep`. With `afresh`, the run finds the files as the first did."""
        reset = self.resettable() if afresh else set()
        folders = set(filter(os.path.isdir, self.new_folders))
        watch, changes = self._watch(self._finals, known=self.standing), Changes()
        with _unwinding_at_signals():
            try:
                if afresh:
                    self._reset(reset)
                with self._folders.watching(watch) as changes:
                    yield watch
            finally:
                with on_sigint(signal.SIG_IGN):
                    self._undo(changes, reset, folders)

    def _reset(self, paths: set[str]) -> None:
        new, emptied = self._new(), self.own
        for path in paths:
            emptied.update(folders_above(path))
            with tolerate("set a file aside", OSError):
                if path in new:
                    os.remove(path)
                else:
                    self._originals.put_back(path)
        _remove_if_empty(self.new_folders & emptied)

    def _undo(self, changes: Changes, reset: set[str], folders: set[str]) -> None:
        """Leave the files, and these `folders`, as the second run left them."""
        undoing, standing = self.undoing, self.standing
        undoing.is_complete &= changes.is_complete
        for path in sorted(changes.changed | reset):
            is_doubtful = path in changes.written and path not in changes.certain
            is_surplus = path not in standing and (path in changes.new or path in reset)
            if is_surplus and is_doubtful:
                undoing.left.add(path)
                continue
            with tolerate("put a file back", OSError):
                if is_surplus:
                    _remove(path)
                    undoing.undone.add(path)
                    continue
                if path in self._finals:
                    if is_doubtful:
                        self._save_displaced(path)
                    self._finals.put_back(path)
                    undoing.undone.add(path)
                    continue
            undoing.spoilt.add(path)
        _remove_if_empty(changes.new_folders & changes.certain)
        for folder in folders:
            with tolerate("put a folder back", OSError):
                os.makedirs(folder, exist_ok=True)

    def _save_displaced(self, path: str) -> None:
        """Only its time says that the run has written this file, so what it now holds may be somebody's work."""
        undoing = self.undoing
        if self._finals.is_unchanged(path):
            return
        undoing.displaced_to = undoing.displaced_to or tempfile.mkdtemp(prefix="allranks-displaced-")
        copy = os.path.join(undoing.displaced_to, str(self._logs), path.lstrip(os.sep))
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        shutil.copy2(path, copy, follow_symlinks=False)
        undoing.displaced.add(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)


def _remove_if_empty(folders: Iterable[str]) -> None:
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


@contextlib.contextmanager
def _unwinding_at_signals() -> Iterator[None]:
    """Have `kill` and a closed terminal end this process by an exception, so that the files are still put back."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
