"""Turn logged calls into the records of a trace, so that the diagnosis needs no second kind of input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from allranks import ranges
from allranks.readers.logs.calls import LoggedCall, Transfer
from allranks.trace.cell import EVENT, Events
from allranks.trace.records import FIELDS, NOBODY, Flag, Kind, State, digest
from allranks.trace.tables import Group, Operation, Site, Tables

TICK = 1000  # a log has no clock, so each of its records counts as this many nanoseconds

_Fields = dict[str, int]  # some of a record's fields, by name; the others are 0


class Transcriber:
    """Makes the records of each rank in turn, and collects in `tables` the entries that they refer to."""

    def __init__(self, size: int, transfers: Mapping[LoggedCall, list[Transfer]]) -> None:
        world = Group(ranges.spell(range(size)), "world")
        self._group = digest(world)
        self._transfers = transfers
        self._descriptions: dict[tuple[str, int | None], _Fields] = {}
        self.tables = Tables(groups={self._group: world})

    def events(self, calls: list[LoggedCall], positions: Mapping[int, LoggedCall]) -> Events:
        """Return one rank's records. A call with neither a position nor a transfer is left out."""
        position_of = {call: position for position, call in positions.items()}
        rows = []
        for call in calls:
            for record in self._records(call, position_of.get(call)):
                rows.append(tuple(record.get(name, 0) for name in FIELDS))
        events = np.array(rows, EVENT)
        events["serial"] = np.arange(1, len(events) + 1)
        return events

    def _records(self, call: LoggedCall, position: int | None) -> Iterator[_Fields]:
        signature = call.signature
        common = self._common_fields(call)
        if position:
            yield {
                **common,
                **self._describe(signature.name, signature.items),
                "kind": Kind.COLLECTIVE,
                "seq": position,
                "signature": digest(signature),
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
        start = (call.start or call.end) * TICK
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
