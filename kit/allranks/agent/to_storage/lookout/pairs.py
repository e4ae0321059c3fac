"""Pick the facts on which just two ranks must agree: the type of a message, and the size of a part in a Gatherv.

A job has too many pairs to follow them all along. So these are only about its first calls, where such faults begin.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from allranks.agent.entries import entries_in
from allranks.agent.to_storage.lookout.written import WrittenRecords
from allranks.trace.changes import Change
from allranks.trace.records import Flag, Kind, State, digest
from allranks.trace.tables import Counts

_FIRST_RECORDS = 20_000
_FIRST_UNEVEN_CALLS = 8


class PairFacts:
    """Reads them from the changes of one rank's files, each as a key and a value."""

    def __init__(self) -> None:
        self._is_over = False
        self._routes: set[tuple[int, ...]] = set()  # with their tags
        self._counts: dict[tuple[int, int], Counts] = {}  # by group and balance
        self._uneven_calls = 0

    def read(self, changes: Sequence[Change], rank: int) -> Iterator[tuple[int, int]]:
        if self._is_over:
            return
        if self._uneven_calls < _FIRST_UNEVEN_CALLS:
            for counts in entries_in(changes, Counts):
                self._counts[counts.group, counts.balance] = counts
        written = WrittenRecords(changes, rings=["mpi.ring"])
        columns = [written.column(name) for name in ("serial", "state", "flags", "kind", "group", "peer", "tag")]
        for row, (serial, state, flags, kind, group, peer, tag) in enumerate(zip(*columns)):
            if serial > _FIRST_RECORDS:
                self._is_over = True
                return
            if state != State.DONE or flags & (Flag.PEEK | Flag.BACKGROUND):
                continue
            if kind in (Kind.SEND, Kind.RECEIVE):
                route = (group, rank, peer, tag) if kind == Kind.SEND else (group, peer, rank, tag)
                if route not in self._routes:
                    self._routes.add(route)
                    yield from _of_first_message(written.at(row), route)
            elif flags & Flag.UNEVEN and self._uneven_calls < _FIRST_UNEVEN_CALLS:
                self._uneven_calls += 1
                yield from self._of_parts(written.at(row), rank)

    def _of_parts(self, record: dict[str, int], rank: int) -> Iterator[tuple[int, int]]:
        """The bytes that this rank sends to each member, and those that it expects from each."""
        counts = self._counts.get((record["group"], record["device"]))
        if counts is None:
            return
        for target, size in counts.sent.items():
            yield digest("part", record["group"], record["seq"], rank, target), size
        for source, size in counts.expected.items():
            yield digest("part", record["group"], record["seq"], source, rank), size


def _of_first_message(record: dict[str, int], route: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Its type. The route is the group, source, target and tag."""
    if record["element"]:
        yield digest("message", *route), record["element"]
