"""A run in a folder. Its status is read at once, and its rings for each cell: whole if they fit, or else by `tails`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path

from allranks import english, ranges
from allranks.errors import AllranksError
from allranks.trace import recorded
from allranks.trace.cell import Cell, Events, RankCell
from allranks.trace.changes import Change
from allranks.trace.disk import Disk
from allranks.trace.entries import Cut, Identity
from allranks.trace.losses import lost_files
from allranks.trace.plausibility import is_plausible
from allranks.trace.rank_files import RankFiles
from allranks.trace.rank_folder import RankFolder
from allranks.trace.records import CLOCK, HEADER_SIZE, RECORD, RINGS, STATUS, TABLES
from allranks.trace.run import Run
from allranks.trace.tails import steps
from allranks.trace.tails.budget import Budget
from allranks.trace.tails.excerpt import Excerpt
from allranks.trace.tails.partial import PartialCell
from allranks.verbose import tolerate

_COPY_AGAIN = "If it is a copy, make that again while the job stands still or has ended."
_MOST_TABLE_BYTES = 256 << 20  # past this, tables that seem to repeat another rank's are passed over
_MPI_OPERATION = b'","dtype":"'  # only the MPI shim writes this field, and it does so before its first record


class StoredRun(Run):
    """A rank's clock and status are read first, and its tables last. That matters while it writes: see `Tail.changes`.

    `restarts` has, for each rank that was restarted, the folder of its latest process.
    """

    def __init__(self, folder: Path, size: int, max_file_size: int, restarts: Mapping[int, Path]) -> None:
        super().__init__(size)
        self.budget = Budget()
        self._folder = folder.absolute()  # records may be read after the user has changed directory
        self._restarts = restarts
        self._disk = Disk()
        self._folders: dict[int, RankFolder] = {}
        self._called_mpi: dict[int, bool] = {}  # for each rank whose tables were read
        self._stand_ins: dict[Hashable, int] = {}  # by `_likeness`, a rank whose tables were read
        with contextlib.closing(self._disk):
            for rank in self._disk.retry(lambda: _ranks_in(folder)):
                with tolerate(f"list rank {rank}", OSError):  # the verdict then says that the rank is missing
                    self._open(rank, max_file_size)
            if any(files.checker.has_sums for files in self._folders.values()):
                for files in self._folders.values():
                    files.require_checksums()
        outages = [error for error in self._disk.failures.values() if not isinstance(error, FileNotFoundError)]
        if outages and not self.cell_numbers():
            raise outages[0]
        self._correct_size()

    def _open(self, rank: int, max_file_size: int) -> None:
        files = self._folders[rank] = RankFolder(self._disk, f"{self._folder}/rank-{rank}")
        if max(files.sizes.values(), default=0) > max_file_size:
            raise AllranksError(
                f"The trace in {self._folder} is past the limits of {max_file_size >> 20} MiB per file. "
                "No rank writes so much: remove that file, or record the job anew."
            )
        seen = self.ranks[rank] = RankFiles()
        seen.files[CLOCK] = files.clock()
        self._read_journal(seen, STATUS, files.journal(STATUS))

    def _correct_size(self) -> None:
        """The manifest has no checksum, but each rank that has joined its job says how large that is."""
        identities = filter(None, (seen.last(Identity) for seen in self.ranks.values()))
        votes = Counter(identity.size for identity in identities if 0 < identity.size <= ranges.MAX_RANKS)
        if not votes:
            self.size = max(self.size, max(self.ranks, default=0) + 1)
        elif self.size not in votes:
            stated, self.size = self.size, votes.most_common(1)[0][0]
            self.problems.append(f"trace.json is damaged: its size is {stated}, and the ranks say {self.size}.")
        for rank in [rank for rank in self.ranks if rank >= self.size]:
            del self.ranks[rank], self._folders[rank]

    @property
    def has_damage(self) -> bool:
        """Whether a file that was read so far is damaged."""
        return any(self._folders[rank].checker.damaged or seen.damaged for rank, seen in self.ranks.items())

    def files_of(self, rank: int) -> list[Change]:
        files = self._folders[rank]
        with contextlib.closing(self._disk):
            return [Change(name, 0, files.read(name)) for name in files.sizes]

    def cell(self, number: int, *, past_cut: bool = False) -> Cell:
        sizes = [size for files in self._folders.values() for name, size in files.sizes.items() if name in RINGS]
        with contextlib.closing(self._disk):
            if sum(sizes) <= self.budget.whole_trace * RECORD.size:
                return self._whole_cell(number, past_cut)
            length = self.budget.tail_length(rings=sum(size > HEADER_SIZE for size in sizes))
            return self._cell_from_tails(number, past_cut, length)

    def _whole_cell(self, number: int, past_cut: bool) -> Cell:
        ranks = {}
        few_tables = sum(files.sizes.get(TABLES, 0) for files in self._folders.values()) <= _MOST_TABLE_BYTES
        for rank in self._traced(number):
            rings = [ring.whole() for _, ring in self._folders[rank].rings()]
            ranks[rank] = self._rank_cell(rank, rings, number, past_cut)
            if few_tables or self._needs_its_tables(ranks[rank]):
                self._read_tables(rank)
        return self._checked_cell(number, ranks)

    def _cell_from_tails(self, number: int, past_cut: bool, length: int) -> Cell:
        excerpts = {}
        for rank in self._traced(number):
            cut = None if past_cut else self.ranks[rank].of_cell(Cut, number)
            excerpts[rank] = {name: Excerpt(ring, number, cut, length) for name, ring in self._folders[rank].rings()}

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
            cell.read_whole = functools.partial(self._read_again, number, past_cut, cell.damaged)
        return cell

    def _read_again(self, number: int, past_cut: bool, known_damage: frozenset[int]) -> Cell:
        """The user may ask long after the verdict. A table that silently lacks a ring would mislead."""
        failed_before = set(self._disk.failures)
        with contextlib.closing(self._disk):
            cell = self._whole_cell(number, past_cut)
        if errors := [self._disk.failures.pop(path) for path in sorted(self._disk.failures.keys() - failed_before)]:
            raise AllranksError(
                f"Cannot read {errors[0].filename}: {errors[0].strerror}. "
                "The records of a large trace are read on demand, so its folder must stay in place."
            )
        if damaged := cell.damaged - known_damage:
            raise AllranksError(
                f"Earlier records of {english.label(damaged)} in {self._folder} are damaged. {_COPY_AGAIN}"
            )
        return cell

    # Tables hold sources and programs. They can be megabytes, and most ranks write the same.

    def _needs_its_tables(self, seen: RankCell) -> bool:
        return self._likeness(seen.rank) not in self._stand_ins or self._has_unknown_ids(seen.events)

    def _likeness(self, rank: int) -> Hashable:
        sizes = self._folders[rank].sizes
        return sizes.get(TABLES), frozenset(sizes)

    def _has_unknown_ids(self, events: Events) -> bool:
        tables = self.tables
        known = {"operation": tables.operations.keys(), "site": tables.sites.keys(), "group": tables.groups.keys()}
        return any(key and key not in ids for name, ids in known.items() for key in set(events[name].tolist()))

    def _read_tables(self, rank: int) -> None:
        data = self._folders[rank].journal(TABLES)
        self._read_journal(self.ranks[rank], TABLES, data)
        self._called_mpi[rank] = _MPI_OPERATION in data
        if data and TABLES not in self.ranks[rank].damaged:
            self._stand_ins.setdefault(self._likeness(rank), rank)

    def _has_called_mpi(self, rank: int) -> bool:
        return self._called_mpi[rank if rank in self._called_mpi else self._stand_ins[self._likeness(rank)]]

    # Files that are lost or damaged

    def _checked_cell(self, number: int, ranks: dict[int, RankCell]) -> Cell:
        on_any_rank = {name for files in self._folders.values() for name in files.sizes}
        lost, damaged, left_out = defaultdict(list), set(), set()
        for rank, seen in ranks.items():
            losses = self._losses(seen, on_any_rank)
            for name, fate in losses.items():
                lost[name, fate].append(rank)
            if not self._can_trust(seen):
                left_out.add(rank)
            elif self._has_holes(seen, bool(losses)):
                damaged.add(rank)
            if rank in self._restarts:
                recorded.mark_restarted(seen, self._restarts[rank])
        if left_out and left_out == ranks.keys():
            raise all_damaged(self._folder)
        cell = self._assemble(number, {rank: ranks[rank] for rank in ranks if rank not in left_out}, left_out)
        cell.damaged = frozenset(damaged | left_out)
        if not cell.recorded:  # under `record`, a rank without a folder may just not have been recorded
            cell.damaged |= cell.everyone.difference(ranks, cell.idle)
        for (name, fate), whose in lost.items():
            cell.gaps += (f"The file {name} of {english.label(whose)} {fate}.",)
            for rank in whose:
                ranks[rank].torn |= name not in (TABLES, CLOCK)
        if left_out:
            cell.gaps += (f"The trace of {english.label(left_out)} is damaged, and was left out. {_COPY_AGAIN}",)
        return cell

    def _losses(self, seen: RankCell, on_any_rank: set[str]) -> dict[str, str]:
        """What became of each lost or damaged file, by its name."""
        files = self._folders[seen.rank]
        fates = files.damaged_files()
        if not fates:
            called_mpi = self._has_called_mpi(seen.rank)
            names = lost_files(
                seen,
                self.ranks[seen.rank],
                self.tables,
                sizes=files.sizes,
                on_any_rank=on_any_rank,
                called_mpi=called_mpi,
            )
            fates = dict.fromkeys(names, "is missing or cut short")
        return fates | files.unreadable_files()

    def _can_trust(self, seen: RankCell) -> bool:
        checker, identity = self._folders[seen.rank].checker, self.ranks[seen.rank].last(Identity)
        if checker.damaged or (identity and (identity.rank, identity.size) != (seen.rank, self.size)):
            return False
        return checker.has_sums or checker.is_being_written or is_plausible(seen, self.tables, self.size)

    def _has_holes(self, seen: RankCell, has_lost_files: bool) -> bool:
        """Of files that are being written, some end early without any damage."""
        files = self._folders[seen.rank]
        if files.checker.has_sums or files.checker.is_being_written:
            return bool(files.unreadable_files())
        return has_lost_files or seen.damaged or (seen.torn and not seen.stop) or bool(self.ranks[seen.rank].damaged)


def all_damaged(folder: Path) -> AllranksError:
    return AllranksError(f"The trace in {folder} is damaged on every rank. {_COPY_AGAIN}")


def _ranks_in(folder: Path) -> list[int]:
    names = (re.fullmatch(r"rank-(0|[1-9][0-9]*)", name) for name in os.listdir(folder))
    return sorted(int(match[1]) for match in names if match and int(match[1]) < ranges.MAX_RANKS)
