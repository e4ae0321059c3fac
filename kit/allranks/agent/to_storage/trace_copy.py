"""Keep a copy of a rank's trace in the shared storage, which may fill up, fail for a while or be cleared."""

from __future__ import annotations

import time
from collections.abc import Mapping

from allranks.agent.to_storage.placement import RankPlace, vacate
from allranks.errors import AllranksError
from allranks.trace import layout
from allranks.trace.changes import Change, Tail
from allranks.trace.writing.in_place import InPlaceWriter

_RETRY_SECONDS = 10.0


class TraceCopy:
    """The stored copy of the files that a rank writes, which are given as descriptors by name."""

    def __init__(self, fds: Mapping[str, int]) -> None:
        self._fds = fds
        self.place: RankPlace | None = None
        self.error = ""  # why the copy is behind
        self._writer: InPlaceWriter | None = None  # while the copy holds all changes so far
        self._retry_at = 0.0

    def move_to(self, place: RankPlace) -> None:
        """Remove the copy from where it was. The next `write` makes it anew."""
        if self.place and self.place.rank_folder != place.rank_folder:
            vacate(self.place)
        self.place = place
        self._writer = None
        self._retry_at = 0.0

    def write(self, changes: list[Change], *, last: bool) -> None:
        """Add the latest changes, or write all if the copy is behind. `last` says that there may be no other chance."""
        if self.place is None:
            return
        if time.monotonic() < self._retry_at and not last:
            return
        if self._writer:
            try:
                self._writer.apply(changes)
                return
            except OSError:
                self._writer = None
            if not last:  # wait for the next flush: the program may be in the middle of clearing the folder
                return
        try:
            self._writer = self._write_all(self.place)
            self.error = ""
        except (OSError, AllranksError) as error:
            self.error = reason_of(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _write_all(self, place: RankPlace) -> InPlaceWriter:
        layout.ensure_manifest(place.folder, place.size)
        if place.restart:
            layout.ensure_manifest(place.trace_folder, place.size)
        place.board.prepare()
        writer = InPlaceWriter(place.rank_folder)
        writer.apply(Tail(self._fds).changes())
        return writer


def reason_of(error: OSError | AllranksError) -> str:
    """Why the trace could not be written, without a path."""
    return getattr(error, "strerror", None) or str(error)
