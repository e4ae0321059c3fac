"""Pair point-to-point sends with their receives."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.grouping import all_of, group_by
from allranks.trace.cell import Call, Cell, Events
from allranks.trace.masks import is_message, is_only_matched
from allranks.trace.records import ANY, Flag, Kind, Route, State

_MOST_UNRECEIVED = 1000  # per route

_RowsByTag = dict[int, list[int]]
Record = tuple[int, int]  # a rank, and a row of its events


class Queue(NamedTuple):
    """The rows of sends and of receives that pair in their order."""

    route: Route
    sends: list[int]
    receives: list[int]


class Envelope(NamedTuple):
    """What a receive asks for. The source and the tag may be `ANY`."""

    group: int
    source: int
    target: int
    tag: int


class PairedMessages:
    """All messages of a cell. MPI delivers those of one route and tag in order: the nth send meets the nth receive."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self._overwritten = {rank for rank, seen in cell.ranks.items() if seen.overwritten}
        self._sent: dict[Route, _RowsByTag] = defaultdict(lambda: defaultdict(list))
        self._received: dict[Route, _RowsByTag] = defaultdict(lambda: defaultdict(list))
        for rank, seen in cell.ranks.items():
            self._sort(rank, seen.events)
        self.unreceived: list[Call] = []
        for route in self._sent:
            for row in self._unreceived_rows(route)[:_MOST_UNRECEIVED]:
                self.unreceived.append(self._call(route.source, row))
        self._unreceived_ids = {(send.rank, send.serial) for send in self.unreceived}
        self._by_target = group_by(self.unreceived, lambda send: send.peer)
        self._on_offer = set(all_of(map(envelopes_of, self.unreceived)))

    def sent_to(self, rank: int) -> list[Call]:
        """The messages that a rank has not received."""
        return self._by_target.get(rank, [])

    def has_one_for(self, receive: Call) -> bool:
        """Whether a call is a receive that would take one of the messages which its rank has not received."""
        return not self._on_offer.isdisjoint(asked_for([receive]))

    def may_have_missed_one(self, rank: int) -> bool:
        """Whether a message may be on its way to a rank, though `sent_to` does not show it."""
        return bool(self._overwritten) or len(self.sent_to(rank)) >= _MOST_UNRECEIVED

    def is_unreceived(self, send: Call) -> bool:
        """Whether no receive has taken a message, or the trace cannot tell."""
        if not self._is_whole(route_of(send)):
            return True
        return (send.rank, send.serial) in self._unreceived_ids

    def probe_that_holds(self, send: Call) -> Call | None:
        """The probe that has taken a message, if its rank has not yet begun to receive it."""
        receiver = self.cell.ranks.get(send.peer)
        if send.kind != Kind.SEND or receiver is None or (send.rank, send.serial) in self._unreceived_ids:
            return None
        for probe in self.cell.calls(send.peer, receiver.events[is_only_matched(receiver.events)]):
            if accepts(probe, send):
                return probe
        return None

    def pairs(self) -> Iterator[tuple[Record, Record]]:
        """Each send, and its receive."""
        for route, sends, receives in self._deliveries():
            for send, receive in zip(sends, receives):
                yield (route.source, send), (route.target, receive)

    def misfits(self) -> Iterator[tuple[Call, Call]]:
        """Sends and receives that met, though the message is too long or of another type. One per route and tag."""
        for route, sends, receives in self._deliveries():
            sender = self.cell.ranks[route.source].events
            receiver = self.cell.ranks[route.target].events
            sent, expected = sender["element"][sends], receiver["element"][receives]
            is_too_long = sender["count"][sends] > receiver["count"][receives]
            have_types = (sent != 0) & (expected != 0)
            for index in np.flatnonzero(have_types & ((sent != expected) | is_too_long))[:1]:
                yield self._call(route.source, sends[index]), self._call(route.target, receives[index])

    def queues(self, route: Route) -> list[Queue]:
        """The sends and receives of a route that pair in their order, with the receives that are still open.

        All do while none has overtaken another, and those of each tag always. Empty where the trace cannot tell.
        """
        sent, received = self._common_stretch(route)
        events = self.cell.ranks[route.target].events
        is_open = (events["kind"] == Kind.RECEIVE) & ~np.isin(events["state"], (State.DONE, State.FAILED))
        is_open &= (events["group"] == route.group) & (events["peer"] == route.source) & ~is_only_matched(events)
        open_rows = np.flatnonzero(is_open).tolist()
        open_by_tag = group_by(open_rows, lambda row: int(events["tag"][row]))
        queues = []
        for tag, sends in sent.items():
            waiting = sorted({*open_by_tag.get(tag, ()), *open_by_tag.get(ANY, ())})
            queues.append(Queue(route, sends, received.get(tag, []) + waiting))
        sends, receives = sorted(all_of(sent.values())), sorted(all_of(received.values()))
        sent_tags = self.cell.ranks[route.source].events["tag"][sends[: len(receives)]]
        if len(sent) > 1 and np.array_equal(sent_tags, events["tag"][receives]):
            queues.insert(0, Queue(route, sends, receives + open_rows))
        return queues

    def _common_stretch(self, route: Route) -> tuple[_RowsByTag, _RowsByTag]:
        """A route's sends and completed receives, from the first message of which both ends still hold the record."""
        sent, received = self._sent.get(route, {}), self._received.get(route, {})
        if self._is_whole(route):
            return sent, received
        if not (sent and received and self._is_traced(route)):
            return {}, {}
        sender, receiver = self.cell.ranks[route.source].events, self.cell.ranks[route.target].events
        first = max(
            _last_run(sender["seq"][all_of(sent.values())]), _last_run(receiver["seq"][all_of(received.values())])
        )
        sent, received = _from_number(sent, sender, first), _from_number(received, receiver, first)
        for tag, receives in received.items():  # a message that overtook another makes the numbers useless
            if not np.array_equal(sender["seq"][sent.get(tag, [])[: len(receives)]], receiver["seq"][receives]):
                return {}, {}
        return sent, received

    def _sort(self, rank: int, events: Events) -> None:
        """File a rank's sends, and its receives that have a message, by route and tag."""
        rows = np.flatnonzero(is_message(events))
        if not len(rows):
            return
        only_matched = set(np.flatnonzero(is_only_matched(events)).tolist())
        columns = [events[name][rows].tolist() for name in ("kind", "state", "flags", "group", "peer", "tag")]
        for row, kind, state, flags, group, peer, tag in zip(rows.tolist(), *columns):
            if kind == Kind.SEND:
                if state != State.FAILED:
                    self._sent[Route(group, rank, peer)][tag].append(row)
            elif row in only_matched or (state in (State.DONE, State.FAILED) and not flags & Flag.PEEK):
                self._received[Route(group, peer, rank)][tag].append(row)

    def _is_traced(self, route: Route) -> bool:
        if self.cell.is_blind(route.group):
            return False
        return self.cell.untraced.isdisjoint((route.source, route.target))

    def _is_whole(self, route: Route) -> bool:
        """Whether both ends still hold all their records of a route."""
        return self._is_traced(route) and self._overwritten.isdisjoint((route.source, route.target))

    def _call(self, rank: int, row: int) -> Call:
        return self.cell.call(rank, self.cell.ranks[rank].events[row])

    def _unreceived_rows(self, route: Route) -> list[int]:
        sent, received = self._sent[route], self._received.get(route, {})
        if self._is_whole(route):
            left = []
            for tag, rows in sent.items():
                left += rows[len(received.get(tag, ())) :]
            return sorted(left)
        if not received or not self._is_traced(route):
            return []
        # The rings have lost different stretches, but each record counts its route's messages.
        taken = int(self.cell.ranks[route.target].events["seq"][all_of(received.values())].max())
        numbers = self.cell.ranks[route.source].events["seq"]
        return sorted(row for row in all_of(sent.values()) if numbers[row] > taken)

    def _deliveries(self) -> Iterator[Queue]:
        """The sends and receives that met, where the trace can tell."""
        for route, by_tag in self._received.items():
            if route not in self._sent or not self._is_whole(route):
                continue
            for tag, receives in by_tag.items():
                sends = self._sent[route].get(tag, [])[: len(receives)]
                if len(sends) == len(receives):  # else one was sent in an earlier cell, so the pairs are unknown
                    yield Queue(route, sends, receives)


def _last_run(numbers: np.ndarray) -> int:
    """The number from which none is missing."""
    numbers = np.sort(numbers)
    gaps = np.flatnonzero(np.diff(numbers) > 1)
    if len(gaps):
        return int(numbers[gaps[-1] + 1])
    return int(numbers[0])


def _from_number(by_tag: _RowsByTag, events: Events, first: int) -> _RowsByTag:
    is_kept = (events["seq"] >= first).tolist()
    kept = {}
    for tag, rows in by_tag.items():
        kept[tag] = [row for row in rows if is_kept[row]]
    return kept


def asked_for(calls: Iterable[Call]) -> set[Envelope]:
    """The envelopes of the receives among some calls."""
    return {Envelope(call.group_id, call.peer, call.rank, call.tag) for call in calls if call.kind == Kind.RECEIVE}


def envelopes_of(send: Call) -> list[Envelope]:
    """All by which a receive could ask for a message. With these, thousands of open requests pair by look-ups."""
    ways = itertools.product((send.rank, ANY), (send.tag, ANY))
    return [Envelope(send.group_id, source, send.peer, tag) for source, tag in ways]


def accepts(receive: Call, send: Call) -> bool:
    """Whether a call is a receive that would take this message."""
    return not asked_for([receive]).isdisjoint(envelopes_of(send))


def route_of(call: Call) -> Route:
    if call.kind == Kind.SEND:
        return Route(call.group_id, call.rank, call.peer)
    return Route(call.group_id, call.peer, call.rank)
