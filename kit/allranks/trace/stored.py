"""A run in a folder. Its status is read at once, and its rings for each cell: whole if they fit, or else by `tails`."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from allranks.errors import AllranksError
from allranks.log import tolerate
from allranks.trace import ranges
from allranks.trace.cell import Cell, RankCell
from allranks.trace.changes import Change
from allranks.trace.entries import Begin, Cut
from allranks.trace.excerpt import Excerpt
from allranks.trace.records import CLOCK, RINGS, STATUS, TABLES, Flag, Kind, State
from allranks.trace.rings import RingReader
from allranks.trace.run import RankFiles, Run
from allranks.trace.tails import Budget, Tails

_HOST_RING, _MPI_RING, _DEEP_RING = RINGS
_FILES = (CLOCK, STATUS, *RINGS, TABLES)
_MPI_OPERATION = b'","dtype":"'  # only the MPI shim writes this field, and it does so before its first record


class StoredRun(Run):
    """Files are read in the order of `_FILES`, which matters while ranks still write: see `Tail.changes`."""

    def __init__(self, folder: Path, size: int, max_file_size: int) -> None:
        super().__init__(size)
        self.budget = Budget()
        self._folder = folder
        self._sizes = _file_sizes(folder, size)
        self._called_mpi: set[int] = set()
        self._unreadable: dict[tuple[int, str], OSError] = {}
        if any(size > max_file_size for files in self._sizes.values() for size in files.values()):
            raise AllranksError(
                f"The trace in {folder} is past the limits of {max_file_size >> 20} MiB per file. "
                "No rank writes so much: remove that file, or record the job anew."
            )
        for rank in self._sizes:
            seen = self.ranks[rank] = RankFiles()
            seen.files[CLOCK] = self._read(rank, CLOCK)
            self._read_journal(seen, STATUS, self._read(rank, STATUS))
        if self._unreadable and not self.cell_numbers():
            raise next(iter(self._unreadable.values()))

    def files_of(self, rank: int) -> list[Change]:
        return [Change(name, 0, self._read(rank, name)) for name in self._sizes[rank]]

    def cell(self, number: int, *, past_cut: bool = False, whole: bool = False) -> Cell:
        """With `whole`, every record is read, however many there are."""
        rings = {rank: self._rings(rank) for rank in self._traced(number)}
        self._read_tables()
        if whole or sum(len(ring.serials) for own in rings.values() for ring in own.values()) <= self.budget.whole:
            ranks = {
                rank: self._rank_cell(rank, [ring.whole() for ring in own.values()], number, past_cut)
                for rank, own in rings.items()
            }
            return self._checked_cell(number, ranks)

        tails = self._tails(rings, number, past_cut)
        cell = self._checked_cell(number, tails.ranks)
        cell.problems += tails.notes()
        for rank in tails.unknown:  # after the gaps were listed, since nothing is lost
            cell.ranks[rank].torn = True
        if any(seen.unread for seen in cell.ranks.values()):
            cell.read_whole = functools.partial(self.cell, number, past_cut=past_cut, whole=True)
        return cell

    def _tails(self, rings: dict[int, dict[str, RingReader]], number: int, past_cut: bool) -> Tails:
        length = self.budget.tail_length(sum(bool(ring.count) for own in rings.values() for ring in own.values()))
        excerpts = {}
        for rank, own in rings.items():
            cut = None if past_cut else self.ranks[rank].of_cell(Cut, number)
            excerpts[rank] = {name: Excerpt(ring, number, cut, length) for name, ring in own.items()}

        def rank_cell(rank: int) -> RankCell:
            return self._rank_cell(rank, [each.contents() for each in excerpts[rank].values()], number, past_cut)

        return Tails(excerpts, rank_cell, self.tables, self.budget)

    def _rings(self, rank: int) -> dict[str, RingReader]:
        return {name: RingReader.of_file(self._path(rank, name)) for name in RINGS if name in self._sizes[rank]}

    def _read_tables(self) -> None:
        previous = None
        for rank, seen in self.ranks.items():
            data = self._read(rank, TABLES)
            if data != previous:  # most ranks write the same
                self._read_journal(seen, TABLES, data)
                called_mpi = _MPI_OPERATION in data
                previous = None if TABLES in seen.damaged else data
            if called_mpi:
                self._called_mpi.add(rank)

    def _path(self, rank: int, name: str) -> str:
        return f"{self._folder}/rank-{rank}/{name}"

    def _read(self, rank: int, name: str) -> bytes:
        if name not in self._sizes[rank]:
            return b""
        try:
            with open(self._path(rank, name), "rb", buffering=0) as file:
                return file.readall()
        except OSError as error:
            self._unreadable[rank, name] = error
            return b""

    # Files that are lost

    def _checked_cell(self, number: int, ranks: dict[int, RankCell]) -> Cell:
        anywhere = {name for files in self._sizes.values() for name in files}
        lost = defaultdict(list)
        for rank, seen in ranks.items():
            for name in self._lost_files(seen, anywhere):
                lost[name].append(rank)
        cell = self._assemble(number, ranks)
        for name, whose in lost.items():
            cell.gaps += (f"The file {name} of {ranges.label(whose)} is missing, cut short or unreadable.",)
            for rank in whose:
                ranks[rank].torn |= name not in (TABLES, CLOCK)
        return cell

    def _lost_files(self, seen: RankCell, anywhere: set[str]) -> Iterator[str]:
        """Only a ring that has records is written, so its absence counts only if something else speaks of them."""
        rank, events = seen.rank, seen.events
        files, present = self.ranks[rank], self._sizes[rank]
        has_tables = bool(present.get(TABLES)) and (rank, TABLES) not in self._unreadable
        if not files.clock:
            yield CLOCK
        if not files.all(Begin) and (len(events) or not present.get(STATUS) or (rank, STATUS) in self._unreadable):
            yield STATUS
        if _HOST_RING not in present:
            yield _HOST_RING
        if _MPI_RING not in present:
            tables_are_lost = TABLES in files.damaged or (not has_tables and (TABLES in present or len(events)))
            if rank in self._called_mpi or (tables_are_lost and _MPI_RING in anywhere):
                yield _MPI_RING
        if _DEEP_RING not in present and _DEEP_RING in anywhere and _has_completed_a_launch(seen):
            yield _DEEP_RING
        if len(events) and not (has_tables and self.tables.operations.keys() >= set(events["operation"][-8:].tolist())):
            yield TABLES


def _has_completed_a_launch(seen: RankCell) -> bool:
    events = seen.events
    launches = (events["kind"] == Kind.COLLECTIVE) & (events["flags"] & Flag.LAUNCH > 0)
    return bool((events["state"][launches] == State.DONE).any())


def _file_sizes(folder: Path, rank_count: int) -> dict[int, dict[str, int]]:
    """Return the sizes of a trace's files, by rank and name. Anything else in the folder is ignored."""
    sizes: dict[int, dict[str, int]] = {}
    for entry in os.scandir(folder):
        match = re.fullmatch(r"rank-(0|[1-9][0-9]*)", entry.name)
        if match and int(match[1]) < rank_count and entry.is_dir():
            with tolerate(f"list {entry.path}", OSError):
                files = [file for file in os.scandir(entry) if file.name in _FILES and file.is_file()]
                sizes[int(match[1])] = {file.name: file.stat().st_size for file in files}
    return dict(sorted(sizes.items()))
