"""Turn logged calls into the records of a trace, so that the diagnosis needs no second kind of input."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from allranks import ranges
from allranks.readers.logs.calls import MAX_MPI_RANKS, CallHistory, Calls
from allranks.readers.logs.numbering import number_collectives
from allranks.readers.logs.pairing import Pairing, pair
from allranks.trace.cell import EVENT, LOG, Cell, Events, RankCell
from allranks.trace.entries.cells import Error, Return
from allranks.trace.logged import TICK, LoggedCall, LoggedCalls, Transfer
from allranks.trace.records import FIELDS, NOBODY, Flag, Kind, State, digest
from allranks.trace.tables import Group, Operation, Site, Tables

_Fields = dict[str, int]  # some of a record's fields, by name; the others are 0
_BLANK = dict.fromkeys(FIELDS, 0)


def transcribe(calls: Calls) -> tuple[Cell, LoggedCalls]:
    """Return a cell with the records of the calls, and what the log tells of them beyond those."""
    histories = dict(sorted(calls.ranks.items()))
    _mark_failures(calls)
    logged = LoggedCalls(
        by_rank={rank: history.calls for rank, history in histories.items()},
        errors=[failure.line for failure in calls.failures.values()],
        shared_ranks=[rank for rank, history in histories.items() if history.shared],
        may_begin_apart=not number_collectives(histories.values()),
        lacks_start=any(history.cut for history in histories.values()),
        trimmed=calls.trimmed,
    )
    pairing = Pairing()
    if logged.are_comparable:
        _finish_one_line_calls(logged)
        pairing = pair(histories, cut=logged.lacks_start or logged.trimmed)
        logged.lacks_start |= pairing.unpaired > 0
        logged.messages_counted, logged.receive_unknown = pairing.counted, pairing.uncounted

    size = _size(histories)
    transcriber = _Transcriber(size, pairing.transfers)
    ranks = {}
    for rank, history in histories.items():
        events = transcriber.events(history.calls if logged.are_comparable else [])
        now = max((call.end or call.start for call in history.calls), default=0) * TICK
        seen = ranks[rank] = RankCell(rank, events, now, origin=int(events["start"].min(initial=now)))
        if failure := calls.failures.get(rank):
            message = f"MPI_{failure.name} returned error code {failure.code}"
            seen.returned = Return(1, now, Error("MPI error", message, traceback=message))
    return Cell(1, "", size, ranks, transcriber.tables, source=LOG), logged


def _mark_failures(calls: Calls) -> None:
    """End the calls whose error was written apart from their other lines, to stderr."""
    for rank, failure in calls.failures.items():
        for call in calls.ranks[rank].calls[-1:]:
            if call.signature.name == failure.name and not call.end:
                call.code, call.finished = failure.code, True


def _finish_one_line_calls(logged: LoggedCalls) -> None:
    """End each rank's last call if it has no "done" line by its spelling, unless it lacks a partner."""
    reached_by_all = min(map(logged.reached, logged.by_rank), default=0)
    for call in logged.open().values():
        if call.expects_done_line:
            continue
        if 0 < call.position <= reached_by_all or call.signature.name == "Send":
            call.finished = True


def _size(histories: Mapping[int, CallHistory]) -> int:
    """Return the size of the smallest job that has all the ranks which write, or which a call names."""
    named = set(histories)
    for history in histories.values():
        for call in history.calls:
            named.add(call.signature.root)
            for transfer in call.signature.transfers:
                named.add(transfer.peer)
    return max((rank for rank in named if 0 <= rank < MAX_MPI_RANKS), default=0) + 1


class _Transcriber:
    """Makes the records of each rank in turn, and collects in `tables` the entries that they refer to."""

    def __init__(self, size: int, transfers: Mapping[LoggedCall, list[Transfer]]) -> None:
        world = Group(ranges.spell(range(size)), "world")
        self._group = digest(world)
        self._transfers = transfers
        self._digest = functools.cache(digest)
        self._descriptions: dict[tuple[str, int | None], _Fields] = {}
        self.tables = Tables(groups={self._group: world})

    def events(self, calls: list[LoggedCall]) -> Events:
        """Return one rank's records. A call with neither a position nor a transfer is left out."""
        rows = []
        for call in calls:
            for record in self._records(call):
                rows.append(tuple((_BLANK | record).values()))
        events = np.array(rows, EVENT)
        events["serial"] = np.arange(1, len(events) + 1)
        return events

    def _records(self, call: LoggedCall) -> Iterator[_Fields]:
        signature = call.signature
        common = self._common_fields(call)
        if call.position:
            yield {
                **common,
                **self._describe(signature.name, signature.items),
                "kind": Kind.COLLECTIVE,
                "seq": call.position,
                "signature": self._digest(signature),
                "peer": signature.root,
            }
        for transfer in self._transfers.get(call, ()):
            # Element types are not logged, so the sizes of the two ends can be compared only if MPI objected.
            objected = call.code != 0 and signature.items is not None
            yield {
                **common,
                **self._describe(signature.name, transfer.items),
                "kind": Kind.SEND if transfer.sends else Kind.RECEIVE,
                "peer": transfer.peer,
                "tag": transfer.tag,
                "element": int(transfer.sends or objected),  # 0 matches any type
            }

    def _common_fields(self, call: LoggedCall) -> _Fields:
        start = call.time
        fields = {
            "start": start,
            "entered": start,
            "group": self._group,
            "cell": 1,
            "code": call.code % 2**31,
            "device": NOBODY,
            "state": _state(call),
        }
        if call.finished:
            fields["end"] = max(start, call.end * TICK)
            if not call.end:
                fields["flags"] = Flag.INFERRED
        return fields

    def _describe(self, name: str, items: int | None) -> _Fields:
        """Return the fields that give a call's function and size, and add their entries to the tables."""
        if (name, items) not in self._descriptions:
            operation, site = digest(name), digest(items)
            self.tables.operations[operation] = Operation(name)
            self.tables.sites[site] = Site(shape=_shape(items))
            self._descriptions[name, items] = {"operation": operation, "site": site, "count": items or 0}
        return self._descriptions[name, items]


def _state(call: LoggedCall) -> int:
    if call.code:
        return State.FAILED
    if call.finished:
        return State.DONE
    return State.ENTERED


def _shape(items: int | None) -> str:
    if not items:
        return ""
    if items == 1:
        return "1 item"
    return f"{items} items"
