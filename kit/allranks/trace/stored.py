"""A run in a folder. Its status is read at once, and its rings for each cell: whole if they fit, or else by `tails`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path

from allranks.errors import AllranksError
from allranks.log import tolerate
from allranks.trace import ranges
from allranks.trace.cell import Cell, Events, RankCell
from allranks.trace.changes import Change
from allranks.trace.disk import Disk
from allranks.trace.entries import Cut
from allranks.trace.losses import lost_files
from allranks.trace.rank_files import RankFiles
from allranks.trace.records import CLOCK, HEADER_SIZE, RECORD, RINGS, STATUS, TABLES
from allranks.trace.rings import RingReader
from allranks.trace.run import Run
from allranks.trace.tails import steps
from allranks.trace.tails.budget import Budget
from allranks.trace.tails.excerpt import Excerpt
from allranks.trace.tails.partial import PartialCell

_FILES = (CLOCK, STATUS, *RINGS, TABLES)
_MOST_TABLE_BYTES = 256 << 20  # past this, tables that seem to repeat another rank's are passed over
_MPI_OPERATION = b'","dtype":"'  # only the MPI shim writes this field, and it does so before its first record


class StoredRun(Run):
    """A rank's files are read in the order of `_FILES`, which matters while it still writes: see `Tail.changes`."""

    def __init__(self, folder: Path, size: int, max_file_size: int) -> None:
        super().__init__(size)
        self.budget = Budget()
        self._folder = folder.absolute()  # records may be read after the user has changed directory
        self._disk = Disk()
        self._sizes = _file_sizes(self._disk, folder, size)
        self._called_mpi: dict[int, bool] = {}  # for each rank whose tables were read
        self._stand_ins: dict[Hashable, int] = {}  # by `_likeness`, a rank whose tables were read
        if any(size > max_file_size for files in self._sizes.values() for size in files.values()):
            raise AllranksError(
                f"The trace in {folder} is past the limits of {max_file_size >> 20} MiB per file. "
                "No rank writes so much: remove that file, or record the job anew."
            )
        with contextlib.closing(self._disk):
            for rank in self._sizes:
                seen = self.ranks[rank] = RankFiles()
                seen.files[CLOCK] = self._read(rank, CLOCK)
                self._read_journal(seen, STATUS, self._read(rank, STATUS))
        if self._disk.failures and not self.cell_numbers():
            raise next(iter(self._disk.failures.values()))

    def files_of(self, rank: int) -> list[Change]:
        with contextlib.closing(self._disk):
            return [Change(name, 0, self._read(rank, name)) for name in self._sizes[rank]]

    def cell(self, number: int, *, past_cut: bool = False) -> Cell:
        sizes = [size for files in self._sizes.values() for name, size in files.items() if name in RINGS]
        with contextlib.closing(self._disk):
            if sum(sizes) <= self.budget.whole_trace * RECORD.size:
                return self._whole_cell(number, past_cut)
            length = self.budget.tail_length(rings=sum(size > HEADER_SIZE for size in sizes))
            return self._cell_from_tails(number, past_cut, length)

    def _whole_cell(self, number: int, past_cut: bool) -> Cell:
        ranks = {}
        few_tables = sum(files.get(TABLES, 0) for files in self._sizes.values()) <= _MOST_TABLE_BYTES
        for rank in self._traced(number):
            rings = [ring.whole() for _, ring in self._rings(rank)]
            ranks[rank] = self._rank_cell(rank, rings, number, past_cut)
            if few_tables or self._needs_its_tables(ranks[rank]):
                self._read_tables(rank)
        return self._checked_cell(number, ranks)

    def _cell_from_tails(self, number: int, past_cut: bool, length: int) -> Cell:
        excerpts = {}
        for rank in self._traced(number):
            cut = None if past_cut else self.ranks[rank].of_cell(Cut, number)
            excerpts[rank] = {name: Excerpt(ring, number, cut, length) for name, ring in self._rings(rank)}

        def rank_cell(rank: int) -> RankCell:
            seen = self._rank_cell(rank, [each.contents() for each in excerpts[rank].values()], number, past_cut)
            if rank not in self._called_mpi and (not seen.unread or self._needs_its_tables(seen)):
                self._read_tables(rank)
            return seen

        self._called_mpi.clear()  # a running job may have added to its tables since another cell was read
        self._stand_ins.clear()
        partial = PartialCell(excerpts, rank_cell, lambda group: self.tables.groups.get(group), self.budget)
        steps.read_further(partial)
        cell = self._checked_cell(number, partial.ranks)
        steps.say_what_is_unread(partial, cell)
        if any(seen.unread for seen in cell.ranks.values()):
            cell.read_whole = functools.partial(self._read_again, number, past_cut)
        return cell

    def _read_again(self, number: int, past_cut: bool) -> Cell:
        """The user may ask long after the verdict. A table that silently lacks a ring would mislead."""
        failed_before = set(self._disk.failures)
        with contextlib.closing(self._disk):
            cell = self._whole_cell(number, past_cut)
        if errors := [self._disk.failures.pop(path) for path in sorted(self._disk.failures.keys() - failed_before)]:
            raise AllranksError(
                f"Cannot read {errors[0].filename}: {errors[0].strerror}. "
                "The records of a large trace are read on demand, so its folder must stay in place."
            )
        return cell

    def _rings(self, rank: int) -> Iterator[tuple[str, RingReader]]:
        """One at a time, so that a ring's records are read right after its header, and with the same `open`."""
        for name in RINGS:
            if name in self._sizes[rank]:
                path = self._path(rank, name)
                fetch, size = functools.partial(self._disk.read, path), functools.partial(self._disk.size, path)
                yield name, RingReader(fetch, size)

    def _path(self, rank: int, name: str) -> str:
        return f"{self._folder}/rank-{rank}/{name}"

    def _read(self, rank: int, name: str) -> bytes:
        return self._disk.read_all(self._path(rank, name)) if name in self._sizes[rank] else b""

    # Tables hold sources and programs. They can be megabytes, and most ranks write the same.

    def _needs_its_tables(self, seen: RankCell) -> bool:
        return self._likeness(seen.rank) not in self._stand_ins or self._has_unknown_ids(seen.events)

    def _likeness(self, rank: int) -> Hashable:
        return self._sizes[rank].get(TABLES), frozenset(self._sizes[rank])

    def _has_unknown_ids(self, events: Events) -> bool:
        tables = self.tables
        known = {"operation": tables.operations.keys(), "site": tables.sites.keys(), "group": tables.groups.keys()}
        return any(key and key not in ids for name, ids in known.items() for key in set(events[name].tolist()))

    def _read_tables(self, rank: int) -> None:
        data = self._read(rank, TABLES)
        self._read_journal(self.ranks[rank], TABLES, data)
        self._called_mpi[rank] = _MPI_OPERATION in data
        if data and TABLES not in self.ranks[rank].damaged:
            self._stand_ins.setdefault(self._likeness(rank), rank)

    def _has_called_mpi(self, rank: int) -> bool:
        return self._called_mpi[rank if rank in self._called_mpi else self._stand_ins[self._likeness(rank)]]

    # Files that are lost

    def _checked_cell(self, number: int, ranks: dict[int, RankCell]) -> Cell:
        on_any_rank = {name for files in self._sizes.values() for name in files}
        lost = defaultdict(list)
        for rank, seen in ranks.items():
            for name, fate in self._losses(seen, on_any_rank).items():
                lost[name, fate].append(rank)
        cell = self._assemble(number, ranks)
        for (name, fate), whose in lost.items():
            cell.gaps += (f"The file {name} of {ranges.label(whose)} {fate}.",)
            for rank in whose:
                ranks[rank].torn |= name not in (TABLES, CLOCK)
        return cell

    def _losses(self, seen: RankCell, on_any_rank: set[str]) -> dict[str, str]:
        """What became of each lost file, by its name."""
        rank, sizes = seen.rank, self._sizes[seen.rank]
        called_mpi = self._has_called_mpi(rank)
        names = lost_files(
            seen, self.ranks[rank], self.tables, sizes=sizes, on_any_rank=on_any_rank, called_mpi=called_mpi
        )
        fates = dict.fromkeys(names, "is missing or cut short")
        for name in sizes:
            if error := self._disk.failures.get(self._path(rank, name)):
                fates[name] = f"could not be read: {error.strerror}"
        return fates


def _file_sizes(disk: Disk, folder: Path, rank_count: int) -> dict[int, dict[str, int]]:
    """Return the sizes of a trace's files, by rank and name. Anything else in the folder is ignored."""
    sizes: dict[int, dict[str, int]] = {}
    for name in disk.retry(lambda: os.listdir(folder)):
        match = re.fullmatch(r"rank-(0|[1-9][0-9]*)", name)
        if match and int(match[1]) < rank_count:
            with tolerate(f"list {name}", OSError):  # the verdict then says that the rank is missing
                sizes[int(match[1])] = disk.retry(functools.partial(_sizes_in, f"{folder}/{name}"))
    return dict(sorted(sizes.items()))


def _sizes_in(rank_folder: str) -> dict[str, int]:
    with os.scandir(rank_folder) as files:
        return {file.name: file.stat().st_size for file in files if file.name in _FILES and file.is_file()}
