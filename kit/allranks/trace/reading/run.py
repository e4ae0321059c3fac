"""A whole run: the traces of all its ranks, fed in as they arrive. `stored_run` reads them from a storage instead."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar, cast, get_args

import msgspec

from allranks import ranges
from allranks.english import label
from allranks.trace import records
from allranks.trace.cell import Cell, RankCell
from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry
from allranks.trace.entries.cells import Aftermath, Begin, Cut, Problem
from allranks.trace.entries.process import Settings, Stack, Thread
from allranks.trace.entries.status import StatusEntry
from allranks.trace.entries.values import Digests, Replicas, Values
from allranks.trace.reading import lifecycle
from allranks.trace.reading.rank_cells import rank_cell
from allranks.trace.reading.rank_trace import RankTrace
from allranks.trace.reading.rings import read_ring
from allranks.trace.tables import TableEntry, Tables

T = TypeVar("T", bound=Entry)

_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
_TAGS = [kind.__struct_config__.tag for kind in get_args(TableEntry | StatusEntry)]
_STATUS = msgspec.json.Decoder(StatusEntry)


class Run:
    """The traces of a job of `size` ranks, from which any of its cells can be taken."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ranks: dict[int, RankTrace] = {}
        self.tables = Tables()
        self.problems: list[str] = []
        self._table_lines: set[bytes] = set()
        self._tables_are_shared = False
        self._threads: dict[tuple[Thread, ...], tuple[Thread, ...]] = {}
        self._shared: dict[bytes, Entry] = {}

    def apply(self, rank: int, changes: Iterable[Change]) -> None:
        """Take in what has changed in a rank's files."""
        if rank not in self.ranks:
            self.ranks[rank] = RankTrace()
        trace = self.ranks[rank]
        for name, offset, data in changes:
            if name in (records.TABLES, records.STATUS):
                self._read_journal(trace, name, data)
                offset = len(trace.files.get(name, b""))  # the notebook adds entries of its own to a mirror
            trace.write(name, offset, data)

    def add_files(self, rank: int, files: Mapping[str, bytes]) -> None:
        """Take in whole files of a rank, which are given by name."""
        self.apply(rank, [Change(name, 0, data) for name, data in files.items()])

    def cell_numbers(self) -> list[int]:
        return list(self.cell_names())

    def cell_names(self) -> dict[int, str]:
        """The names of the cells by their numbers, in order."""
        names = {begin.cell: begin.name for begin in self._of_all_ranks(Begin)}
        return dict(sorted(names.items()))

    def most_telling_cell(self) -> int:
        """The last cell that ended with a finding or was stopped, or else the last cell."""
        stopped = [cut.cell for cut in self._of_all_ranks(Cut)]
        return max(stopped, default=self.cell_numbers()[-1])

    def last_cell_with_numbers(self) -> int:
        """Without any, the last cell."""
        with_numbers = [begin.cell for begin in self._of_all_ranks(Begin) if begin.numbers]
        return max(with_numbers, default=self.cell_numbers()[-1])

    def files_of(self, rank: int) -> dict[str, bytes]:
        """A rank's files by name, whole."""
        return {name: bytes(data) for name, data in self.ranks[rank].files.items()}

    def cell(self, number: int, *, past_cut: bool = False) -> Cell:
        """The cell as it stood at its verdict or, with `past_cut`, as it stands now."""
        ranks = {}
        for rank in self._traced(number):
            trace = self.ranks[rank]
            rings = [read_ring(trace.files[name]) for name in records.RINGS if name in trace.files]
            ranks[rank] = rank_cell(rank, trace, rings, number, past_cut)
            if records.STATUS not in trace.files or records.RINGS[0] not in trace.files:
                ranks[rank].torn = True
        return self._assemble(number, ranks)

    def _running(self, number: int) -> frozenset[int]:
        """The ranks that were to run a cell."""
        begin, everyone = self._first(Begin, number), frozenset(range(self.size))
        if begin and begin.ranks:
            return ranges.parse(begin.ranks) & everyone
        return everyone

    def _traced(self, number: int) -> list[int]:
        return sorted(self._running(number) & self.ranks.keys())

    def _assemble(self, number: int, ranks: dict[int, RankCell], left_out: Collection[int] = ()) -> Cell:
        """Make a cell of its ranks' parts. The caller explains why those in `left_out` have none."""
        begin = self._first(Begin, number) or Begin(number, 0)
        running = self._running(number)
        self._tables_are_shared = True
        if begin.recorded:
            lifecycle.mark_untraced(ranks)
            lifecycle.mark_silent(ranks, self.size, {rank: self.ranks[rank].schedule for rank in ranks})
        gaps = self._written_problems(number, gap=True)
        gaps += self._gaps(running.difference(left_out), ranks)
        cell = Cell(
            number=number,
            name=begin.name,
            size=self.size,
            ranks=ranks,
            tables=self.tables,
            idle=frozenset(range(self.size)) - running,
            guard=begin.guard,
            timeout=begin.timeout,
            recorded=begin.recorded,
            is_whole_program=begin.recorded or begin.is_script,
            no_values=begin.no_values,
            values=tuple(entry for entry in self._of_all_ranks(Values) if entry.cell == number),
            replicas={rank: trace.up_to_cell(Replicas, number) for rank, trace in self.ranks.items()},
            problems=(*self.problems, *self._written_problems(number, gap=False)),
            gaps=tuple(gaps),
        )
        if cut := self._first(Cut, number):
            cell.cut = cut.reason
        if aftermath := self._first(Aftermath, number):
            cell.aftermath = aftermath.text
        return cell

    def _written_problems(self, number: int, *, gap: bool) -> list[str]:
        """The text of each problem that holds for a cell, once: either of the gaps, or of the others."""
        texts = []
        for trace in self.ranks.values():
            for problem in trace.up_to_cell(Problem, number):
                if problem.gap == gap and problem.cell in (None, number):
                    texts.append(problem.text)
        return list(dict.fromkeys(texts))

    def _gaps(self, running: frozenset[int], ranks: dict[int, RankCell]) -> Iterator[str]:
        """Yield a sentence for each way in which evidence was lost."""
        torn, with_holes, with_bad_lines = [], [], []
        for rank, seen in ranks.items():
            is_explained = seen.stop or seen.seconds_behind or seen.is_outdated  # by `lifecycle.gaps`
            if seen.torn and not is_explained:
                torn.append(rank)
            if seen.damaged and not seen.torn:
                with_holes.append(rank)
            if self.ranks[rank].damaged:
                with_bad_lines.append(rank)
        if missing := running - ranks.keys():
            yield f"The trace holds nothing of {label(missing)}."
        yield from lifecycle.gaps(ranks)
        if torn:
            yield f"The last records of {label(torn)} are torn or missing."
        if with_holes:
            yield f"Some earlier records of {label(with_holes)} are damaged or missing."
        if with_bad_lines:
            yield f"Some journal lines of {label(with_bad_lines)} are damaged or missing, and were skipped."

    def _of_all_ranks(self, kind: type[T]) -> Iterator[T]:
        for trace in self.ranks.values():
            yield from trace.all(kind)

    def _first(self, kind: type[T], cell: int) -> T | None:
        """An entry about a cell, from whichever rank has one."""
        for trace in self.ranks.values():
            if entry := trace.of_cell(kind, cell):
                return entry
        return None

    # Journals

    def _read_journal(self, trace: RankTrace, name: str, data: bytes) -> None:
        for line in data.splitlines():
            try:
                if name == records.STATUS:
                    self._read_status_line(trace, line)
                elif line not in self._table_lines:  # all ranks write the same tables
                    self._read_table_line(line)
            except _DAMAGE:
                trace.damaged.add(name)

    def _read_status_line(self, trace: RankTrace, line: bytes) -> None:
        """Add an entry. Some are large and the same on most ranks, so equal ones share their memory."""
        entry = self._shared.get(line) or _decode_status(line)
        if entry is None:
            return
        if isinstance(entry, Settings | Digests | Replicas):
            self._shared[line] = entry
        elif isinstance(entry, Stack):
            entry = msgspec.structs.replace(entry, threads=self._threads.setdefault(entry.threads, entry.threads))
        trace.add(entry)

    def _read_table_line(self, line: bytes) -> None:
        fields = json.loads(line.decode())
        if fields["entry"] in _TAGS:
            entry = msgspec.convert(fields, TableEntry, str_keys=True)
            key = int(fields.get("id", 0))
            if self._tables_are_shared:  # with a Cell, which another thread may be reading
                self.tables, self._tables_are_shared = self.tables.copy(), False
            self.tables.add(entry, key)
        self._table_lines.add(line)


def _decode_status(line: bytes) -> Entry | None:
    """Decode a line of a status journal. None for an entry of a later release."""
    try:
        return cast("Entry", _STATUS.decode(line))
    except msgspec.DecodeError:  # the faster decoder also refuses the lone surrogates that users' text may hold
        fields = json.loads(line.decode())
        if fields["entry"] not in _TAGS:
            return None
        return cast("Entry", msgspec.convert(fields, StatusEntry))
