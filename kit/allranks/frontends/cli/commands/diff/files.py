"""The files that the runs of a script share.

The first two runs use them as two plain runs would. Any further run is ours alone, so what it does to them is undone.
But the user and other jobs work meanwhile, so a file that may hold their work is left as it is.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from allranks.frontends.cli.commands.diff.changes import Changes, Folders
from allranks.protocol.file_uses import Copies, FileWatch, folders_above, room_in
from allranks.verbose import tolerate

_KILLS = (signal.SIGTERM, signal.SIGHUP)


@dataclass
class Undoing:
    """What became of the files that the further runs changed."""

    undone: set[str] = field(default_factory=set)
    spoilt: set[str] = field(default_factory=set)  # there was no copy, or it could not be put back
    left: set[str] = field(default_factory=set)  # the change may be another program's
    saved: set[str] = field(default_factory=set)  # `folder` has them as they were before or after a run
    folder: str = ""  # it outlives the command
    is_complete: bool = True  # as in `Changes`


class SharedFiles:
    """Follows the runs' files. `scratch` is a private folder for logs and copies, and `arguments` are the script's."""

    def __init__(self, scratch: str, arguments: Iterable[str]) -> None:
        self._scratch = scratch
        self._folders = Folders(arguments)
        self._originals = Copies(tempfile.mkdtemp(dir=scratch))  # as the user had them
        self._finals = Copies(tempfile.mkdtemp(dir=scratch))  # as they are before a further run
        self._are_kept = False  # since the last run
        self._number = 0  # of the latest run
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
        self._number += 1
        return FileWatch(os.path.join(self._scratch, f"log-{self._number}"), copies.folder, frozenset(known))

    @property
    def standing(self) -> set[str]:
        """The files that they have written, and left."""
        return (self.first.written - self.second.removed) | self.second.written

    @property
    def new_folders(self) -> set[str]:
        return self.first.new_folders | self.second.new_folders

    @property
    def own(self) -> set[str]:
        """The files that seem to be the script's: its ranks say so, or both runs have used them."""
        first, second = self.first, self.second
        return first.certain | second.certain | (first.written & (second.written | second.read))

    # Further runs

    def keep(self) -> set[str]:
        """Copy the script's files as they are now. Returns those without a copy that a further run would write too."""
        own = self.standing & self.own
        if not self._are_kept:
            shutil.rmtree(self._finals.folder)
            self._finals, self._are_kept = Copies(tempfile.mkdtemp(dir=self._scratch)), True
            for path in [*sorted(own & self.second.written), *sorted(own - self.second.written)]:
                with tolerate("keep a copy of a file", OSError):
                    self._finals.keep(path)
        return {path for path in own & self.second.written if not self._is_safe(path)}

    def _is_safe(self, path: str) -> bool:
        return path in self._finals or not os.path.lexists(path)

    def resettable(self) -> set[str]:
        """After `keep`: the changed files that can be as they were before the first run, for a while."""
        first, second, new = self.first, self.second, self._new()
        used = first.certain | second.certain | (first.written & second.read)
        shared = ((first.extended | second.extended) - new) | first.in_use | second.in_use
        paths = used - shared - self.new_folders
        return {path for path in paths if (path in new or path in self._originals) and self._is_safe(path)}

    def _new(self) -> set[str]:
        """The files that came with the runs, but for those that another job began and they only added to."""
        first, second = self.first, self.second
        return (first.new - first.extended) | (second.new - second.extended - first.changed)

    @contextlib.contextmanager
    def further_run(self, *, afresh: bool) -> Iterator[FileWatch]:
        """With `afresh`, the run finds the files as the first did."""
        self.keep()
        self._are_kept = False
        reset = self.resettable() if afresh else set()
        found = set(filter(os.path.lexists, self.standing | self.new_folders | reset))
        watch, changes = self._watch(self._finals, known=self.standing & self.own), Changes()
        watching = contextlib.ExitStack()
        with _unwinding_at_kills():
            try:
                if afresh:
                    self._reset(reset)
                changes = watching.enter_context(self._folders.watching(watch))
                yield watch
            finally:
                with _deferring_signals():
                    watching.close()
                    self._undo(changes, reset, found)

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

    def _undo(self, changes: Changes, reset: set[str], found: set[str]) -> None:
        """`found` are those of the runs' files and folders that were there before this run."""
        undoing = self.undoing
        undoing.is_complete &= changes.is_complete
        shared = changes.extended - self._new()  # such as a table to which every job appends
        doubtful = (changes.changed - changes.certain) | shared | (changes.in_use & reset)
        ours = (changes.changed | reset) - doubtful
        surplus = (ours & (changes.new | reset)) - found
        for path in doubtful:
            self._leave(path, is_own=path in shared or path in self.own)

        spoilt = {path for path in sorted(ours - surplus) if not self._put_back(path, changes)}
        undoing.spoilt |= spoilt
        if spoilt:  # a new file may be one of those, under another name
            undoing.left.update(filter(os.path.lexists, surplus))
        else:
            undoing.left.update(path for path in surplus if not self._remove(path, changes))
        _remove_if_empty(changes.new_folders & changes.certain)
        for folder in found & self.new_folders:
            with tolerate("put a folder back", OSError):
                os.makedirs(folder, exist_ok=True)

    def _leave(self, path: str, *, is_own: bool) -> None:
        if path in self.undoing.left or self._finals.is_unchanged(path):
            return
        self.undoing.left.add(path)
        if is_own:
            self._save_as_before(path)

    def _put_back(self, path: str, changes: Changes) -> bool:
        """Returns whether the file is as it was."""
        if self._finals.is_unchanged(path):
            return True
        if path not in self._finals:
            return False
        with tolerate("put a file back", OSError):
            self._save_if_untold(path, changes)
            self._finals.put_back(path)
            self.undoing.undone.add(path)
            return True
        self._save_as_before(path)
        return False

    def _remove(self, path: str, changes: Changes) -> bool:
        """Returns whether the file is gone."""
        with tolerate("remove a file of a further run", OSError):
            self._save_if_untold(path, changes)
            os.remove(path)
            self.undoing.undone.add(path)
        return not os.path.lexists(path)

    def _save_if_untold(self, path: str, changes: Changes) -> None:
        """A file that no rank has named lies in a folder of the run's, but another job may have put it there."""
        if path in changes.written and path not in changes.told:
            if os.lstat(path).st_size > room_in(self._scratch):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            shutil.copy2(path, self._place_to_save(path, "after"), follow_symlinks=False)
            self.undoing.saved.add(path)

    def _save_as_before(self, path: str) -> None:
        if path in self._finals:
            with tolerate("save a copy", OSError):
                os.link(self._finals.copy_of(path), self._place_to_save(path, "before"), follow_symlinks=False)
                self.undoing.saved.add(path)

    def _place_to_save(self, path: str, when: str) -> str:
        if not self.undoing.folder:
            self.undoing.folder = tempfile.mkdtemp(prefix="allranks-kept-")
        place = f"{self.undoing.folder}/{when}-run-{self._number}{path}"
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place


def _remove_if_empty(folders: Iterable[str]) -> None:
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _unwinding_at_kills() -> contextlib.AbstractContextManager[None]:
    """Have `kill` and a closed terminal end this process by an exception, so that the files are still put back."""
    numbers = [number for number in _KILLS if signal.getsignal(number) is signal.SIG_DFL]

    def unwind(number: int) -> None:
        for each in numbers:  # a second one must not cut short the ending of the ranks
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    return _handling(numbers, unwind)


@contextlib.contextmanager
def _deferring_signals() -> Iterator[None]:
    received: list[int] = []
    with _handling((signal.SIGINT, *_KILLS), received.append):
        yield
    for number in received:
        signal.raise_signal(number)


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
