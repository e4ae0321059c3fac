"""A whole run: the files of all its ranks, fed in as they arrive. `stored` reads them from disk instead."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar, cast, get_args

import msgspec

from allranks import english, ranges
from allranks.trace import entries, recorded, records
from allranks.trace.cell import Cell, RankCell
from allranks.trace.changes import Change
from allranks.trace.entries import Aftermath, Begin, Cut, Entry, StatusEntry
from allranks.trace.rank_files import RankFiles, rank_cell
from allranks.trace.rings import Contents, read_ring
from allranks.trace.tables import TableEntry, Tables

T = TypeVar("T", bound=Entry)

_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
_TAGS = [kind.__struct_config__.tag for kind in get_args(TableEntry | StatusEntry)]
_STATUS = msgspec.json.Decoder(StatusEntry)


class Run:
    def __init__(self, size: int) -> None:
        self.size = size
        self.ranks: dict[int, RankFiles] = {}
        self.tables = Tables()
        self.problems: list[str] = []
        self._table_lines: set[bytes] = set()
        self._tables_are_shared = False
        self._threads: dict[tuple[entries.Thread, ...], tuple[entries.Thread, ...]] = {}
        self._shared: dict[bytes, Entry] = {}

    def apply(self, rank: int, changes: Iterable[Change]) -> None:
        seen = self.ranks.get(rank) or self.ranks.setdefault(rank, RankFiles())
        for name, offset, data in changes:
            if name in (records.TABLES, records.STATUS):
                self._read_journal(seen, name, data)
                offset = len(seen.files.get(name, b""))  # the notebook adds entries of its own to a mirror
            if offset == 0 and len(data) >= len(seen.files.get(name, b"")):
                seen.files[name] = data
                continue
            file = seen.files.get(name, b"")
            file = seen.files[name] = file if isinstance(file, bytearray) else bytearray(file)
            file.extend(bytes(max(0, offset - len(file))))
            file[offset : offset + len(data)] = data

    def cell_numbers(self) -> list[int]:
        return sorted({begin.cell for seen in self.ranks.values() for begin in seen.all(Begin)})

    def cell_names(self) -> dict[int, str]:
        """By number, in order."""
        names = {begin.cell: begin.name for seen in self.ranks.values() for begin in seen.all(Begin)}
        return dict(sorted(names.items()))

    def most_telling_cell(self) -> int:
        """The last cell that ended with a finding or was stopped, or else the last cell."""
        cuts = (cut.cell for seen in self.ranks.values() for cut in seen.all(Cut))
        return max(cuts, default=self.cell_numbers()[-1])

    def files_of(self, rank: int) -> list[Change]:
        """A rank's files, whole."""
        return [Change(name, 0, bytes(data)) for name, data in self.ranks[rank].files.items()]

    def cell(self, number: int, *, past_cut: bool = False) -> Cell:
        """The cell as it stood at its verdict or, with `past_cut`, as it stands now."""
        ranks = {}
        for rank in self._traced(number):
            files = self.ranks[rank].files
            rings = [read_ring(files[name]) for name in records.RINGS if name in files]
            ranks[rank] = self._rank_cell(rank, rings, number, past_cut)
            ranks[rank].torn |= records.STATUS not in files or records.RINGS[0] not in files
        return self._assemble(number, ranks)

    def _running(self, number: int) -> frozenset[int]:
        begin, everyone = self._first(Begin, number), frozenset(range(self.size))
        return ranges.parse(begin.ranks) & everyone if begin and begin.ranks else everyone

    def _traced(self, number: int) -> list[int]:
        return sorted(self._running(number) & self.ranks.keys())

    def _rank_cell(self, rank: int, rings: list[Contents], number: int, past_cut: bool) -> RankCell:
        return rank_cell(rank, self.ranks[rank], rings, number, past_cut)

    def _assemble(self, number: int, ranks: dict[int, RankCell], left_out: Collection[int] = ()) -> Cell:
        begin, running = self._first(Begin, number) or Begin(number, 0), self._running(number)
        cut, aftermath = self._first(Cut, number), self._first(Aftermath, number)
        self._tables_are_shared = True
        if begin.recorded:
            recorded.mark_untraced(ranks)
            recorded.mark_silent(ranks, self.size)
        written = self._written_problems(number)
        values = [entry for seen in self.ranks.values() for entry in seen.all(entries.Values) if entry.cell == number]
        return Cell(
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
            cut=cut.reason if cut else "",
            values=tuple(values),
            replicas={rank: seen.up_to_cell(entries.Replicas, number) for rank, seen in self.ranks.items()},
            problems=(*self.problems, *(text for text, is_gap in written if not is_gap)),
            gaps=(*(text for text, is_gap in written if is_gap), *self._gaps(running.difference(left_out), ranks)),
            aftermath=aftermath.text if aftermath else "",
        )

    def _written_problems(self, number: int) -> list[tuple[str, bool]]:
        """Each problem's text, once, and whether it is a gap."""
        written = (problem for seen in self.ranks.values() for problem in seen.up_to_cell(entries.Problem, number))
        return list(dict.fromkeys((each.text, each.gap) for each in written if each.cell in (None, number)))

    def _gaps(self, running: frozenset[int], ranks: dict[int, RankCell]) -> Iterator[str]:
        if missing := running - ranks.keys():
            yield f"The trace holds nothing of {english.label(missing)}."
        yield from recorded.gaps(ranks)
        if torn := [rank for rank, seen in ranks.items() if seen.torn and not (seen.stop or seen.seconds_behind)]:
            yield f"The last records of {english.label(torn)} are torn or missing."
        if holed := [rank for rank, seen in ranks.items() if seen.damaged and not seen.torn]:
            yield f"Some earlier records of {english.label(holed)} are damaged or missing."
        if damaged := [rank for rank in ranks if self.ranks[rank].damaged]:
            yield f"Some journal lines of {english.label(damaged)} are damaged or missing, and were skipped."

    def _first(self, kind: type[T], cell: int) -> T | None:
        """An entry about a cell, from whichever rank has one."""
        found = (seen.of_cell(kind, cell) for seen in self.ranks.values())
        return next((entry for entry in found if entry is not None), None)

    def _read_journal(self, seen: RankFiles, name: str, data: bytes) -> None:
        for line in data.splitlines():
            try:
                if name == records.STATUS:
                    if entry := self._status_entry(line):
                        seen.add(entry)
                elif line not in self._table_lines:  # all ranks write the same tables
                    fields = json.loads(line.decode())
                    if fields["entry"] in _TAGS:
                        table_entry = msgspec.convert(fields, TableEntry, str_keys=True)
                        self._add_to_tables(table_entry, int(fields.get("id", 0)))
                    self._table_lines.add(line)
            except _DAMAGE:
                seen.damaged.add(name)

    def _status_entry(self, line: bytes) -> Entry | None:
        """Settings, digests and stacks are large, and the same on most ranks, so equal ones share their memory."""
        entry = self._shared.get(line) or _decode_status(line)
        if isinstance(entry, entries.Settings | entries.Digests | entries.Replicas):
            self._shared[line] = entry
        elif isinstance(entry, entries.Stack):
            return msgspec.structs.replace(entry, threads=self._threads.setdefault(entry.threads, entry.threads))
        return entry

    def _add_to_tables(self, entry: TableEntry, key: int) -> None:
        if self._tables_are_shared:  # with a Cell, which another thread may be reading
            self.tables, self._tables_are_shared = self.tables.copy(), False
        self.tables.add(entry, key)


def _decode_status(line: bytes) -> Entry | None:
    """None for an entry of a later release."""
    try:
        return cast("Entry", _STATUS.decode(line))
    except msgspec.DecodeError:  # the faster decoder also refuses the lone surrogates that users' text may hold
        fields = json.loads(line.decode())
        return cast("Entry", msgspec.convert(fields, StatusEntry)) if fields["entry"] in _TAGS else None
