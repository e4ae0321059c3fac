"""Pair point-to-point sends with their receives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from allranks.trace.cell import Call, Cell
from allranks.trace.masks import is_message
from allranks.trace.records import ANY, Flag, Kind, State

_MOST_UNRECEIVED = 1000  # per route


class Route(NamedTuple):
    group: int
    source: int
    target: int


class PairedMessages:
    """MPI delivers the messages of one route and tag in order, so the nth send meets the nth receive."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self._any_overwritten = any(seen.overwritten for seen in cell.ranks.values())
        self._sent: dict[Route, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # rows, by tag
        self._received: dict[Route, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, seen in cell.ranks.items():
            self._sort(rank, seen.events)
        self.unreceived = [send for route in self._sent for send in self._unreceived(route)]
        self._unreceived_ids = {(send.rank, send.serial) for send in self.unreceived}
        self._by_target: dict[int, list[Call]] = defaultdict(list)
        for send in self.unreceived:
            self._by_target[send.peer].append(send)

    def _sort(self, rank: int, events: np.ndarray) -> None:
        rows = np.flatnonzero(is_message(events))
        if not len(rows):
            return
        columns = [events[name][rows].tolist() for name in ("kind", "state", "flags", "group", "peer", "tag")]
        for row, kind, state, flags, group, peer, tag in zip(rows.tolist(), *columns):
            if kind == Kind.SEND and state != State.FAILED:
                self._sent[Route(group, rank, peer)][tag].append(row)
            elif kind == Kind.RECEIVE and state in (State.DONE, State.FAILED) and not flags & Flag.PEEK:
                self._received[Route(group, peer, rank)][tag].append(row)

    def _countable(self, route: Route) -> bool:
        cell = self.cell
        return not cell.is_blind(route.group) and not {route.source, route.target} & cell.untraced

    def _overwritten(self, route: Route) -> bool:
        return any(self.cell.ranks[rank].overwritten for rank in route[1:] if rank in self.cell.ranks)

    def _call(self, rank: int, row: int) -> Call:
        return self.cell.call(rank, self.cell.ranks[rank].events[row])

    def _unreceived(self, route: Route) -> list[Call]:
        if not self._countable(route):
            return []
        sent, received = self._sent[route], self._received.get(route, {})
        if not self._overwritten(route):
            rows = sorted(row for tag, rows in sent.items() for row in rows[len(received.get(tag, ())) :])
        elif received:
            # The rings have lost different stretches, but each record counts its route's messages.
            numbers = self.cell.ranks[route.target].events["seq"]
            taken = max(int(numbers[rows].max()) for rows in received.values())
            numbers = self.cell.ranks[route.source].events["seq"]
            rows = sorted(row for rows in sent.values() for row in rows if numbers[row] > taken)
        else:
            rows = []
        return [self._call(route.source, row) for row in rows[:_MOST_UNRECEIVED]]

    def sent_to(self, rank: int) -> list[Call]:
        """The messages that a rank has not received."""
        return self._by_target.get(rank, [])

    def may_have_missed_one(self, rank: int) -> bool:
        """Whether a message may be on its way to a rank, though `sent_to` does not show it."""
        return self._any_overwritten or len(self.sent_to(rank)) >= _MOST_UNRECEIVED

    def is_unreceived(self, send: Call) -> bool:
        route = Route(send.group_id, send.rank, send.peer)
        unknown = not self._countable(route) or self._overwritten(route)
        return unknown or (send.rank, send.serial) in self._unreceived_ids

    def _met(self) -> Iterator[tuple[Route, list[int], list[int]]]:
        """The rows of sends, and those of the receives that took them, where the trace can tell."""
        for route, by_tag in self._received.items():
            if route not in self._sent or not self._countable(route) or self._overwritten(route):
                continue
            for tag, receives in by_tag.items():
                sends = self._sent[route].get(tag, [])[: len(receives)]
                if len(sends) == len(receives):  # else one was sent in an earlier cell, so the pairs are unknown
                    yield route, sends, receives

    def pairs(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """The rank and row of each send, and of its receive."""
        for route, sends, receives in self._met():
            yield from (((route.source, send), (route.target, receive)) for send, receive in zip(sends, receives))

    def misfits(self) -> Iterator[tuple[Call, Call]]:
        """Sends and receives that met, though the message is too long or of another type."""
        for route, sends, receives in self._met():
            sender, receiver = self.cell.ranks[route.source].events, self.cell.ranks[route.target].events
            ours, theirs = sender["element"][sends], receiver["element"][receives]
            wrong = (ours != theirs) | (sender["count"][sends] > receiver["count"][receives])
            for index in np.flatnonzero(wrong & (ours != 0) & (theirs != 0))[:1]:
                yield self._call(route.source, sends[index]), self._call(route.target, receives[index])


def accepts(receive: Call, send: Call) -> bool:
    addressed = (receive.kind, receive.group_id, receive.rank) == (Kind.RECEIVE, send.group_id, send.peer)
    return addressed and receive.peer in (ANY, send.rank) and receive.tag in (ANY, send.tag)
