"""A run in a storage. Its status is read at once, and its rings for each cell: whole if they fit, or by `tails`."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

from allranks import ranges
from allranks.english import label
from allranks.errors import AllranksError
from allranks.trace import layout
from allranks.trace.cell import Cell, Events, RankCell
from allranks.trace.entries.cells import Cut
from allranks.trace.entries.process import Identity
from allranks.trace.reading import lifecycle
from allranks.trace.reading.checked_files import CheckedFiles
from allranks.trace.reading.damage import is_plausible, lost_files
from allranks.trace.reading.rank_cells import rank_cell
from allranks.trace.reading.rank_files import CUT_SHORT, RankFiles
from allranks.trace.reading.rank_trace import RankTrace
from allranks.trace.reading.retries import RetryingReader
from allranks.trace.reading.rings import Contents
from allranks.trace.reading.run import Run
from allranks.trace.reading.snapshot_files import SnapshotFiles
from allranks.trace.reading.tails import steps
from allranks.trace.reading.tails.excerpt import Excerpt
from allranks.trace.reading.tails.partial import PartialCell, ReadBudget
from allranks.trace.records import CLOCK, HEADER_SIZE, RECORD, STATUS, TABLES, TIMING
from allranks.trace.storage.interface import Location, StoreFailure
from allranks.verbose import logger

T = TypeVar("T")

_COPY_AGAIN = "If it is a copy, make that again while the job stands still or has ended."
_MOST_TABLE_BYTES = 256 << 20  # past this, tables that seem to repeat another rank's are passed over
_MPI_OPERATION = b'","dtype":"'  # only the MPI shim writes this field, and it does so before its first record


class _OpenedRank(NamedTuple):
    files: RankFiles
    clock: bytes
    status: bytes
    timing: bytes


class StoredRun(Run):
    """The run in `folder`, whose manifest says that it has `size` ranks, and gives its `format`.

    A rank's clock and status are read first, and its tables last. That matters while it writes: see `Tail.changes`.
    """

    def __init__(self, folder: Location, size: int, format: int = layout.PLAIN_FORMAT) -> None:
        super().__init__(size)
        self.budget = ReadBudget()
        self._folder, self._format = folder, format
        self._reader = RetryingReader()
        self._files: dict[int, RankFiles] = {}
        self._called_mpi: dict[int, bool] = {}  # for each rank whose tables were read
        self._stand_ins: dict[Hashable, int] = {}  # by `_likeness`, a rank whose tables were read
        listing = self._reader.retry(folder.list)
        self._restarts = layout.restarts_in(listing)
        with contextlib.closing(self._reader):
            self._open_ranks(layout.ranks_in(listing))
        if not self.cell_numbers():
            for error in self._reader.failures.values():
                if not isinstance(error, FileNotFoundError):
                    raise error
        self._correct_size()

    def _for_ranks(self, read: Callable[[int], T], ranks: list[int]) -> Iterator[tuple[int, T]]:
        """Read something of each rank. An object store is asked for many at once."""

        def read_and_close(rank: int) -> T:
            with contextlib.closing(self._reader):
                return read(rank)

        return zip(ranks, self._folder.storage.map(read_and_close, ranks), strict=True)

    def _open_ranks(self, ranks: list[int]) -> None:
        for rank, opened in self._for_ranks(self._open_rank, ranks):
            if opened:
                self._files[rank] = opened.files
                trace = self.ranks[rank] = RankTrace()
                trace.files[CLOCK], trace.schedule = opened.clock, opened.files.schedule
                trace.files[TIMING] = opened.timing
                self._read_journal(trace, STATUS, opened.status)
        if any(files.has_sums for files in self._files.values()):
            for files in self._files.values():
                files.require_checksums()

    def _open_rank(self, rank: int) -> _OpenedRank | None:
        try:
            files = self._files_in(layout.rank_folder(self._folder, rank))
        except StoreFailure:
            raise
        except OSError as error:  # the verdict then says that the rank is missing
            logger.debug("could not list rank %d: %s", rank, error)
            return None
        if max(files.sizes.values(), default=0) > layout.MAX_FILE_SIZE:
            raise AllranksError(
                f"The trace in {self._folder} is past the limits of {layout.MAX_FILE_SIZE >> 20} MiB per file. "
                "No rank writes so much: remove that file, or record the job anew."
            )
        return _OpenedRank(files, files.clock(), files.journal(STATUS), files.read(TIMING))

    def _files_in(self, folder: Location) -> RankFiles:
        if self._format == layout.SNAPSHOT_FORMAT:
            listing = self._reader.retry(folder.list)
            if STATUS not in listing.files:
                return SnapshotFiles(self._reader, folder, listing)
        return CheckedFiles(self._reader, folder)

    def _correct_size(self) -> None:
        """Take the job's size from the ranks that have joined it, since the manifest has no checksum."""
        votes: Counter[int] = Counter()
        for trace in self.ranks.values():
            identity = trace.last(Identity)
            if identity and 0 < identity.size <= ranges.MAX_RANKS:
                votes[identity.size] += 1
        if not votes:
            self.size = max(self.size, max(self.ranks, default=0) + 1)
        elif self.size not in votes:
            [(size, _)] = votes.most_common(1)
            self.problems.append(f"trace.json is damaged: its size is {self.size}, and the ranks say {size}.")
            self.size = size
        for rank in list(self.ranks):
            if rank >= self.size:
                del self.ranks[rank], self._files[rank]

    @property
    def has_damage(self) -> bool:
        """Whether a file that was read so far is damaged."""
        return any(self._files[rank].damaged_files() or trace.damaged for rank, trace in self.ranks.items())

    def files_of(self, rank: int) -> dict[str, bytes]:
        files = self._files[rank]
        with contextlib.closing(self._reader):
            return {name: files.read(name) for name in files.sizes}

    def cell(self, number: int, *, past_cut: bool = False) -> Cell:
        sizes = []
        for files in self._files.values():
            sizes += files.ring_sizes()
        with contextlib.closing(self._reader):
            if sum(sizes) <= self.budget.whole_trace * RECORD.size:
                return self._whole_cell(number, past_cut)
            length = self.budget.tail_length(rings=sum(size > HEADER_SIZE for size in sizes))
            return self._cell_from_tails(number, past_cut, length)

    def _whole_cell(self, number: int, past_cut: bool) -> Cell:
        ranks = {}
        few_tables = sum(files.sizes.get(TABLES, 0) for files in self._files.values()) <= _MOST_TABLE_BYTES

        def rings_and_tables(rank: int) -> tuple[list[Contents], bytes]:
            files = self._files[rank]
            rings = [ring.whole() for _, ring in files.rings()]
            tables = files.journal(TABLES) if few_tables else b""
            return rings, tables

        for rank, (rings, tables) in self._for_ranks(rings_and_tables, self._traced(number)):
            ranks[rank] = rank_cell(rank, self.ranks[rank], rings, number, past_cut)
            if few_tables:
                self._add_tables(rank, tables)
            elif self._needs_its_tables(ranks[rank]):
                self._read_tables(rank)
        return self._checked_cell(number, ranks)

    def _cell_from_tails(self, number: int, past_cut: bool, length: int) -> Cell:
        """Read the last `length` records of each ring, and earlier ones where the verdict may rest on them."""

        def tails(rank: int) -> dict[str, Excerpt]:
            cut = None if past_cut else self.ranks[rank].of_cell(Cut, number)
            return {name: Excerpt(ring, number, cut, length) for name, ring in self._files[rank].rings()}

        excerpts = dict(self._for_ranks(tails, self._traced(number)))

        def as_far_as_read(rank: int) -> RankCell:
            rings = [excerpt.contents() for excerpt in excerpts[rank].values()]
            seen = rank_cell(rank, self.ranks[rank], rings, number, past_cut)
            if rank in self._called_mpi:  # its tables were read
                return seen
            if not seen.unread or self._needs_its_tables(seen):
                self._read_tables(rank)
            return seen

        self._called_mpi.clear()  # a running job may have added to its tables since another cell was read
        self._stand_ins.clear()
        partial = PartialCell(
            excerpts,
            as_far_as_read,
            lambda group: self.tables.groups.get(group),
            self.budget,
            self._for_ranks,
            is_remote=self._folder.storage.is_remote,
        )
        steps.read_further(partial)
        cell = self._checked_cell(number, partial.ranks)
        steps.say_what_is_unread(partial, cell)
        if any(seen.unread for seen in cell.ranks.values()):
            cell.read_whole = functools.partial(self._read_again, number, past_cut, cell.damaged)
        return cell

    def _read_again(self, number: int, past_cut: bool, known_damage: frozenset[int]) -> Cell:
        """Read a cell whole, perhaps long after its verdict. Raise at any new loss, which a table would not show."""
        failures = self._reader.failures
        failed_before = set(failures)
        with contextlib.closing(self._reader):
            cell = self._whole_cell(number, past_cut)
        errors = [failures.pop(file) for file in sorted(failures.keys() - failed_before, key=str)]
        if errors:
            raise AllranksError(
                f"Cannot read {errors[0].filename}: {errors[0].strerror}. "
                "The records of a large trace are read on demand, so its folder must stay in place."
            )
        if damaged := cell.damaged - known_damage:
            raise AllranksError(f"Earlier records of {label(damaged)} in {self._folder} are damaged. {_COPY_AGAIN}")
        return cell

    # Tables hold sources and programs. They can be megabytes, and most ranks write the same.

    def _needs_its_tables(self, seen: RankCell) -> bool:
        return self._likeness(seen.rank) not in self._stand_ins or self._has_unknown_ids(seen.events)

    def _likeness(self, rank: int) -> Hashable:
        """What ranks share if they seem to have the same tables: their size, and the names of all files."""
        sizes = self._files[rank].sizes
        return sizes.get(TABLES), frozenset(sizes)

    def _has_unknown_ids(self, events: Events) -> bool:
        tables = self.tables
        known = {"operation": tables.operations.keys(), "site": tables.sites.keys(), "group": tables.groups.keys()}
        for field, ids in known.items():
            for key in set(events[field].tolist()):
                if key and key not in ids:
                    return True
        return False

    def _read_tables(self, rank: int) -> None:
        self._add_tables(rank, self._files[rank].journal(TABLES))

    def _add_tables(self, rank: int, data: bytes) -> None:
        self._read_journal(self.ranks[rank], TABLES, data)
        self._called_mpi[rank] = _MPI_OPERATION in data
        if data and TABLES not in self.ranks[rank].damaged:
            self._stand_ins.setdefault(self._likeness(rank), rank)

    def _has_called_mpi(self, rank: int) -> bool:
        if rank not in self._called_mpi:
            rank = self._stand_ins[self._likeness(rank)]
        return self._called_mpi[rank]

    # Files that are lost or damaged

    def _checked_cell(self, number: int, ranks: dict[int, RankCell]) -> Cell:
        """Make a cell of the ranks that can be trusted, with a gap for all that is lost."""
        on_any_rank: set[str] = set()
        for files in self._files.values():
            on_any_rank.update(files.sizes)
        lost: dict[tuple[str, str], list[int]] = defaultdict(list)  # by a file's name and what became of it
        trusted, damaged = {}, set()
        for rank, seen in ranks.items():
            losses = self._losses(seen, on_any_rank)
            for name, fate in losses.items():
                lost[name, fate].append(rank)
            if self._can_trust(seen):
                trusted[rank] = seen
                if self._has_holes(seen, bool(losses)):
                    damaged.add(rank)
            if rank in self._restarts:
                lifecycle.mark_restarted(seen, str(self._folder / self._restarts[rank]))
        left_out = ranks.keys() - trusted.keys()
        if left_out and not trusted:
            raise all_damaged(self._folder)

        cell = self._assemble(number, trusted, left_out)
        cell.damaged = frozenset(damaged | left_out)
        if not cell.recorded:  # under `record`, a rank without a folder may just not have been recorded
            cell.damaged |= cell.everyone.difference(ranks, cell.idle)
        for (name, fate), whose in lost.items():
            cell.gaps += (f"The file {name} of {label(whose)} {fate}.",)
            for rank in whose:
                ranks[rank].torn |= name not in (TABLES, CLOCK, TIMING)
        if left_out:
            cell.gaps += (f"The trace of {label(left_out)} is damaged, and was left out. {_COPY_AGAIN}",)
        return cell

    def _losses(self, seen: RankCell, on_any_rank: set[str]) -> dict[str, str]:
        """What became of each lost or damaged file, by its name."""
        files = self._files[seen.rank]
        fates = files.damaged_files()
        if not fates:
            names = lost_files(
                seen,
                self.ranks[seen.rank],
                self.tables,
                sizes=files.sizes,
                on_any_rank=on_any_rank,
                called_mpi=self._has_called_mpi(seen.rank),
            )
            fates = dict.fromkeys(names, CUT_SHORT)
        return fates | files.unreadable_files() | files.skipped_files()

    def _can_trust(self, seen: RankCell) -> bool:
        files, identity = self._files[seen.rank], self.ranks[seen.rank].last(Identity)
        if files.damaged_files():
            return False
        if identity and (identity.rank, identity.size) != (seen.rank, self.size):
            return False
        return files.is_checked or is_plausible(seen, self.tables, self.size)

    def _has_holes(self, seen: RankCell, has_lost_files: bool) -> bool:
        """Whether a rank that can be trusted lacks some of its trace."""
        files = self._files[seen.rank]
        if files.is_checked:  # of files that are being written, some end early without any damage
            return bool(files.unreadable_files())
        if has_lost_files or seen.damaged or self.ranks[seen.rank].damaged:
            return True
        return seen.torn and not seen.stop


def all_damaged(folder: Location) -> AllranksError:
    return AllranksError(f"The trace in {folder} is damaged on every rank. {_COPY_AGAIN}")
