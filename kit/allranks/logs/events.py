"""Logged calls as the records of a trace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from allranks.logs.calls import LoggedCall, Transfer
from allranks.trace import ranges
from allranks.trace.cell import EVENT, Events
from allranks.trace.entries import Group, Operation, Site, Tables
from allranks.trace.records import FIELDS, NOBODY, Flag, Kind, State, digest

TICK = 1000  # a log has no clock, so each of its records counts as this many nanoseconds


class Transcriber:
    def __init__(self, size: int, transfers: Mapping[LoggedCall, list[Transfer]]) -> None:
        world = Group(ranges.spell(range(size)), "world")
        self._group = digest(world)
        self._transfers = transfers
        self._ids: dict[tuple[str, int | None], tuple[int, int]] = {}
        self.tables = Tables(groups={self._group: world})

    def events(self, calls: list[LoggedCall], positions: Mapping[int, LoggedCall]) -> Events:
        """Of one rank. A call with neither a position nor a transfer is left out."""
        position_of = {call: position for position, call in positions.items()}
        records = (record for call in calls for record in self._records(call, position_of.get(call)))
        rows = (tuple(record.get(name, 0) for name in FIELDS) for record in records)
        events = np.fromiter(rows, EVENT)
        events["serial"] = np.arange(1, len(events) + 1)
        return events

    def _records(self, call: LoggedCall, position: int | None) -> Iterator[dict[str, int]]:
        signature = call.signature
        start = (call.start or call.end) * TICK
        common = {
            "start": start,
            "entered": start,
            "end": max(start, call.end * TICK) if call.finished else 0,
            "group": self._group,
            "cell": 1,
            "code": call.code % 2**31,
            "device": NOBODY,
            "state": State.FAILED if call.code else State.DONE if call.finished else State.ENTERED,
            "flags": Flag.INFERRED if call.finished and not call.end else 0,
        }
        if position:
            place = {"kind": Kind.COLLECTIVE, "seq": position, "signature": digest(signature), "peer": signature.root}
            yield common | place | self._described(signature.name, signature.items)
        for transfer in self._transfers.get(call, ()):
            kind = Kind.SEND if transfer.sends else Kind.RECEIVE
            # Element types are not logged, so the sizes of two ends are comparable only where MPI objected.
            element = int(transfer.sends or (call.code != 0 and signature.items is not None))
            route = {"kind": kind, "peer": transfer.peer, "tag": transfer.tag, "element": element}
            yield common | route | self._described(signature.name, transfer.items)

    def _described(self, name: str, items: int | None) -> dict[str, int]:
        if (name, items) not in self._ids:
            operation, site = self._ids[name, items] = digest(name), digest(items)
            self.tables.operations[operation] = Operation(name)
            self.tables.sites[site] = Site(shape=f"{items} item{'' if items == 1 else 's'}" if items else "")
        operation, site = self._ids[name, items]
        return {"operation": operation, "site": site, "count": items or 0}
