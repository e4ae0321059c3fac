"""A whole run: the files of all its ranks, fed in as they arrive. `stored` reads them from disk instead."""

from __future__ import annotations

import bisect
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast, get_args

import msgspec
import numpy as np

from allranks.trace import entries, ranges, recorded, records
from allranks.trace.cell import NO_EVENTS, Cell, Events, RankCell
from allranks.trace.changes import Change
from allranks.trace.entries import Aftermath, Begin, Cut, End, Entry, Return, StatusEntry, TableEntry, Tables
from allranks.trace.masks import is_joint_compilation
from allranks.trace.records import Flag, Kind, State
from allranks.trace.rings import Contents, join, read_ring, select

T = TypeVar("T", bound=Entry)

_DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError)
_TAGS = [kind.__struct_config__.tag for kind in get_args(TableEntry | StatusEntry)]
_STATUS = msgspec.json.Decoder(StatusEntry)


class RankFiles:
    """One rank's files, and the entries of its status journal."""

    def __init__(self) -> None:
        self.files: dict[str, bytes | bytearray] = {}
        self.damaged: set[str] = set()  # the journals with lines that could not be read
        self._entries: dict[type, list[Entry]] = defaultdict(list)
        self._cells: dict[type, list[int]] = defaultdict(list)  # for each of those, the cell that had begun last
        self._current_cell = 0
        self._of_cell: dict[tuple[type, int], Entry] = {}

    def all(self, kind: type[T]) -> list[T]:
        return cast("list[T]", self._entries.get(kind, []))

    def last(self, kind: type[T]) -> T | None:
        return self.all(kind)[-1] if self.all(kind) else None

    def of_cell(self, kind: type[T], cell: int) -> T | None:
        return cast("T | None", self._of_cell.get((kind, cell)))

    def up_to_cell(self, kind: type[T], cell: int) -> list[T]:
        """The entries that were written before any later cell began."""
        return self.all(kind)[: bisect.bisect_right(self._cells.get(kind, []), cell)]

    def during_cell(self, kind: type[T], cell: int) -> list[T]:
        cells = self._cells.get(kind, [])
        return self.all(kind)[bisect.bisect_left(cells, cell) : bisect.bisect_right(cells, cell)]

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Begin):
            self._current_cell = entry.cell
        self._entries[type(entry)].append(entry)
        self._cells[type(entry)].append(self._current_cell)
        if isinstance(entry, Begin | Return | End | Cut | Aftermath | entries.Variables):
            self._of_cell.setdefault((type(entry), entry.cell), entry)

    @property
    def clock(self) -> int:
        text = bytes(self.files.get(records.CLOCK, b"")).strip()
        return int(text) if text.isdigit() and len(text) < 20 else 0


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
        return _during(rank, self.ranks[rank], rings, number, past_cut)

    def _assemble(self, number: int, ranks: dict[int, RankCell]) -> Cell:
        begin, running = self._first(Begin, number) or Begin(number, 0), self._running(number)
        cut, aftermath = self._first(Cut, number), self._first(Aftermath, number)
        self._tables_are_shared = True
        if begin.recorded:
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
            problems=(*self.problems, *(text for text, is_gap in written if not is_gap)),
            gaps=(*(text for text, is_gap in written if is_gap), *self._gaps(running, ranks)),
            aftermath=aftermath.text if aftermath else "",
        )

    def _written_problems(self, number: int) -> list[tuple[str, bool]]:
        """Each problem's text, once, and whether it is a gap."""
        written = (problem for seen in self.ranks.values() for problem in seen.up_to_cell(entries.Problem, number))
        return list(dict.fromkeys((each.text, each.gap) for each in written if each.cell in (None, number)))

    def _gaps(self, running: frozenset[int], ranks: dict[int, RankCell]) -> Iterator[str]:
        if missing := running - ranks.keys():
            yield f"The trace holds nothing of {ranges.label(missing)}."
        yield from recorded.gaps(ranks)
        if torn := [rank for rank, seen in ranks.items() if seen.torn and not (seen.stop or seen.seconds_behind)]:
            yield f"The last records of {ranges.label(torn)} are torn or missing."
        if holed := [rank for rank, seen in ranks.items() if seen.damaged and not seen.torn]:
            yield f"Some earlier records of {ranges.label(holed)} are damaged or missing."
        if damaged := [rank for rank in ranks if self.ranks[rank].damaged]:
            yield f"Some journal lines of {ranges.label(damaged)} are damaged or missing, and were skipped."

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
        if isinstance(entry, entries.Settings | entries.Digests):
            self._shared[line] = entry
        elif isinstance(entry, entries.Stack):
            return msgspec.structs.replace(entry, threads=self._threads.setdefault(entry.threads, entry.threads))
        return entry

    def _add_to_tables(self, entry: TableEntry, key: int) -> None:
        if self._tables_are_shared:  # with a Cell, which another thread may be reading
            self.tables, self._tables_are_shared = self.tables.copy(), False
        match entry:
            case entries.Operation():
                self.tables.operations[key] = entry
            case entries.Site():
                self.tables.sites[key] = entry
            case entries.Group():
                self.tables.groups[key] = entry
            case entries.Source():
                self.tables.sources[entry.file] = entry.text
            case entries.Blind():
                self.tables.blind.add(entry)
            case entries.Counts():
                self.tables.counts[entry.group, entry.rank, entry.balance] = entry


def _decode_status(line: bytes) -> Entry | None:
    """None for an entry of a later release."""
    try:
        return cast("Entry", _STATUS.decode(line))
    except msgspec.DecodeError:  # the faster decoder also refuses the lone surrogates that users' text may hold
        fields = json.loads(line.decode())
        return cast("Entry", msgspec.convert(fields, StatusEntry)) if fields["entry"] in _TAGS else None


def _during(rank: int, seen: RankFiles, rings: list[Contents], number: int, past_cut: bool) -> RankCell:
    begin, cut, end = seen.of_cell(Begin, number), seen.of_cell(Cut, number), seen.of_cell(End, number)
    cut = None if past_cut else cut
    identity = seen.last(entries.Identity)
    began = begin.time if begin else seen.clock
    is_recorded = bool(begin and begin.recorded)
    # Later cells are no evidence for this one. A recorded process has none, and goes on to its exit.
    last = cut or (None if is_recorded else end)
    until = last.time if last else 2**63 - 1

    def in_time(entry: T | None) -> T | None:
        return entry if entry is not None and entry.time <= until else None  # type: ignore[attr-defined]

    def latest(kind: type[T]) -> T | None:
        return next(filter(in_time, reversed(seen.all(kind))), None)

    events, earlier = _split_by_cell([ring.events for ring in rings], number)
    condition, stack = latest(entries.ProcessState), latest(entries.Stack)
    death = next(filter(in_time, seen.all(entries.Death)), None)  # a rank may announce its own, and knows best
    events = _as_of(events, cut.time) if cut else events
    now = last.time if last else death.time if death else seen.clock
    settings: dict[str, str] = {}
    for update in seen.up_to_cell(entries.Settings, number):
        settings = settings | update.values if settings else update.values
    rank_cell = RankCell(
        rank=rank,
        events=events,
        now=now,
        origin=max(began, identity.time if identity else 0),
        host=identity.host if identity else "",
        earlier=earlier,
        returned=in_time(seen.of_cell(Return, number)),
        ended=in_time(end) is not None,
        death=death,
        condition=condition if condition and condition.state != "running" else None,
        messages=tuple(message for message in seen.all(entries.Message) if began <= message.time <= until),
        settings=settings,
        plans=tuple(seen.up_to_cell(entries.Plan, number)),
        digests=seen.during_cell(entries.Digests, number),
        nan=next(reversed(seen.during_cell(entries.Nan, number)), None),
        variables=seen.of_cell(entries.Variables, number),
        overwritten=any(ring.unread or _begins_inside(ring.events, number) for ring in rings),
        unread=sum(ring.unread for ring in rings),
        # A lost line may be the one that tells of the rank's end or death.
        torn=any(ring.torn for ring in rings) or records.STATUS in seen.damaged,
        damaged=any(ring.damaged for ring in rings),
        resumed=condition.time if condition and condition.state == "running" else 0,
    )
    if stack and stack.time >= began:
        _add_stack(rank_cell, stack, cut, in_time(end))
    if is_recorded:
        joins = list(filter(in_time, seen.all(entries.Join)))
        recorded.add_lifecycle(rank_cell, joins, latest(entries.Exit), latest(entries.Stop))
    return rank_cell


def _add_stack(seen: RankCell, stack: entries.Stack, cut: Cut | None, end: End | None) -> None:
    """A stack holds until the rank begins or completes a call, or comes to the end of its code."""
    if any(stack.time < ending.time for ending in (seen.returned, end) if ending):
        return
    events = seen.events
    completions = events["end"][events["state"] == State.DONE]
    has_moved_on = stack.time < max(events["start"].max(initial=0), completions.max(initial=0))
    # At a timeout or an interrupt, stacks are taken for the verdict, also of ranks that never pause.
    if not has_moved_on or (cut and cut.reason != "finding"):
        seen.stack = stack
    else:
        seen.passed_stack = stack


def _begins_inside(events: Events, number: int) -> bool:
    return bool(len(events) and events["serial"][0] > 1 and events["cell"][0] >= number)


def _split_by_cell(rings: list[Events], number: int) -> tuple[Events, Events]:
    """The cell's own records, and those of earlier cells that may pair with them."""
    own, earlier = [], []
    for events in filter(len, rings):
        cells = events["cell"]
        own.append(select(events, cells == number))
        if cells.min() < number:
            spanning = (events["kind"] == Kind.BARRIER) | (events["flags"] & Flag.BACKGROUND > 0)
            spanning |= is_joint_compilation(events)
            spanning |= (events["kind"] == Kind.RECEIVE) & (events["state"] == State.PENDING)
            earlier.append(select(events, spanning & (cells < number)))
    own = list(filter(len, own))
    if len(own) > 1:
        # One rank has one clock, but it may step back: that must not reorder a ring.
        times = np.concatenate([np.maximum.accumulate(events["start"]) for events in own])
        own = [select(join(own), np.argsort(times, kind="stable"))]
    return own[0] if own else NO_EVENTS, join(earlier) if earlier else NO_EVENTS


def _as_of(events: Events, time: int) -> Events:
    """The records as they stood at `time`. A later refusal stays, since it counts as a wait anyway."""
    events = join([select(events, events["start"] <= time)])
    later = (events["end"] > time) & (events["state"] != State.REFUSED)
    events["state"][later] = State.ENTERED
    events["end"][later] = 0
    return events
