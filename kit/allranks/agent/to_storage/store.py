"""Keep a copy of a rank's trace in the shared folder, which may fill up, fail for a while or be cleared."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from allranks.agent.to_storage.placement import ABORT, Place, file_system_time, vacate
from allranks.errors import AllranksError
from allranks.trace import folder
from allranks.trace.changes import Change, Tail
from allranks.verbose import tolerate

_PROGRESS = ".progress"
_RETRY_SECONDS = 10.0


class Store:
    """A rank's place in a run's folder, and the empty files through which the run's agents cooperate."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self._fds = fds
        self.place: Place | None = None
        self.error = ""  # why the copy is behind
        self._copy: folder.RankCopy | None = None  # while the folder holds all changes so far
        self._retry_at = 0.0

    def move_to(self, place: Place) -> None:
        if self.place and self.place.rank_folder != place.rank_folder:
            vacate(self.place)
        self.place, self._copy, self._retry_at = place, None, 0.0

    def write(self, changes: list[Change], *, last: bool) -> None:
        if self.place is None or (time.monotonic() < self._retry_at and not last):
            return
        try:
            if self._copy:
                self._copy.apply(changes)
            else:
                self._copy = self._write_all(self.place)
            self.error = ""
        except (OSError, AllranksError) as error:
            # A first failure waits for the next flush: the program may be in the middle of clearing the folder.
            if not self._copy:
                self.error = getattr(error, "strerror", None) or str(error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
            was_whole, self._copy = bool(self._copy), None
            if was_whole and last:
                self.write(changes, last=True)

    def _write_all(self, place: Place) -> folder.RankCopy:
        folder.create(place.folder, place.size)
        if place.restart:
            folder.create(place.trace_folder, place.size)
        (place.folder / _PROGRESS).touch(0o600)
        return folder.write(place.trace_folder, place.rank, Tail(self._fds).changes())

    def mark_progress(self) -> None:
        """This works on a full disk too, so that a hang can be told from a long wait without a trace."""
        if self.place:
            with tolerate("mark the job's progress", OSError):
                os.utime(self.place.folder / _PROGRESS)

    def seconds_without_progress(self) -> float:
        """Since any rank of the run marked its progress; 0 if that cannot be known."""
        # NFS may answer `stat` from its cache, but not `open`.
        with contextlib.suppress(OSError):
            if self.place:
                with open(self.place.folder / _PROGRESS, "rb") as file:
                    return file_system_time(self.place.rank_folder) - os.fstat(file.fileno()).st_mtime
        return 0.0

    def claim(self, name: str, text: str = "") -> bool:
        """Create a file in the run's folder. Returns False if another agent has done so."""
        assert self.place
        try:
            with open(os.open(self.place.folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(text)
        except FileExistsError:
            return False
        except OSError:  # better said twice than never
            pass
        return True

    def is_aborted(self) -> bool:
        return self.place is not None and os.path.exists(self.place.folder / ABORT)
