"""What is known of one rank over all its cells: its files, and the entries of its status journal."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import TypeVar, cast

from allranks.trace import records
from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry
from allranks.trace.entries.cells import Aftermath, Begin, Cut, End, Return
from allranks.trace.entries.nans import NanMessage
from allranks.trace.entries.process import MainThread
from allranks.trace.entries.timing import Timing
from allranks.trace.snapshots import Schedule
from allranks.trace.timing.stored import unpack_timing

T = TypeVar("T", bound=Entry)

_ONCE_PER_CELL = (Begin, Return, End, Cut, Aftermath, NanMessage, Timing)


class RankTrace:
    """One rank's files by name, and its status entries by their class."""

    def __init__(self) -> None:
        self.files: dict[str, bytes | bytearray] = {}
        self.damaged: set[str] = set()  # the journals with lines that could not be read
        self.schedule: Schedule | None = None  # if its files come from a snapshot of a running rank
        self._entries: dict[type, list[Entry]] = defaultdict(list)
        self._cells: dict[type, list[int]] = defaultdict(list)  # for each of those, the cell that had begun last
        self._current_cell = 0
        self._of_cell: dict[tuple[type, int], Entry] = {}

    def all(self, kind: type[T]) -> list[T]:
        return cast("list[T]", self._entries.get(kind, []))

    def last(self, kind: type[T]) -> T | None:
        if found := self.all(kind):
            return found[-1]
        return None

    def of_cell(self, kind: type[T], cell: int) -> T | None:
        """The first entry that names this cell, of a class that a cell has once."""
        return cast("T | None", self._of_cell.get((kind, cell)))

    def up_to_cell(self, kind: type[T], cell: int) -> list[T]:
        """The entries that were written before any later cell began."""
        return self.all(kind)[: bisect.bisect_right(self._cells.get(kind, []), cell)]

    def during_cell(self, kind: type[T], cell: int) -> list[T]:
        """The entries that were written after this cell began, and before any later one did."""
        cells = self._cells.get(kind, [])
        return self.all(kind)[bisect.bisect_left(cells, cell) : bisect.bisect_right(cells, cell)]

    def timing_of(self, cell: int) -> Timing | None:
        """The sums of a cell. Those of the latest are in a file of their own, and those of others in the journal."""
        if data := self.files.get(records.TIMING):
            latest = unpack_timing(bytes(data))
            if latest and latest.cell == cell:
                return latest
        return self.of_cell(Timing, cell)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Begin):
            self._current_cell = entry.cell
        self._entries[type(entry)].append(entry)
        self._cells[type(entry)].append(self._current_cell)
        if isinstance(entry, MainThread):  # the end of an earlier one was not that of the cell
            for kind in (Return, End):
                self._of_cell.pop((kind, self._current_cell), None)
        if isinstance(entry, _ONCE_PER_CELL):
            self._of_cell.setdefault((type(entry), entry.cell), entry)

    def write(self, name: str, offset: int, data: bytes) -> None:
        """Change one of the files. A gap before `offset` is filled with zeros."""
        file = self.files.get(name, b"")
        if offset == 0 and len(data) >= len(file):
            self.files[name] = data
            return
        if not isinstance(file, bytearray):
            file = self.files[name] = bytearray(file)
        Change(name, offset, data).apply_to(file)

    @property
    def clock(self) -> int:
        """The rank's time when its files were last copied, or 0 if that is unknown."""
        text = bytes(self.files.get(records.CLOCK, b"")).strip()
        if text.isdigit() and len(text) < 20:
            return int(text)
        return 0
