"""What the tails of a large trace say about point-to-point messages, and whose earlier records could say more."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from allranks.trace.cell import RankCell
from allranks.trace.masks import is_message
from allranks.trace.records import ANY, Flag, Kind, Route, State

_SAMPLES = 2  # routes that seem to be in order, and of which the sizes and types can then be compared


class Routes:
    """The routes of messages in the tails of some ranks.

    Each record counts the messages of its route, so the last one on each end says whether any is outstanding.
    """

    def __init__(self, ranks: Iterable[RankCell]) -> None:
        self.sent: dict[Route, int] = {}
        self.received: dict[Route, int] = {}
        self.awaited: list[Route] = []  # by a call that has not succeeded
        self.posted: list[Route] = []  # by a request that nobody waits for yet
        self.at_new_lines: set[int] = set()  # ranks that wait at a line of which their tail holds no earlier pass
        for seen in ranks:
            self._count(seen)
            if _waits_at_new_line(seen):
                self.at_new_lines.add(seen.rank)

    def ends(self) -> list[int]:
        """The ranks whose history matters, the most telling first."""
        outstanding, unanswered = [], []
        for route, count in self.sent.items():
            if route not in self.received:
                unanswered.append(route)
            elif count > self.received[route]:
                outstanding.append(route)
        is_outstanding = set(outstanding)
        stuck, uncounted = [], []
        for route in self.awaited:
            if route in is_outstanding:
                stuck.append(route)
            elif route not in self.sent or route not in self.received:
                uncounted.append(route)
        samples = list(self.received)[:_SAMPLES]
        ranks = []
        for route in (*stuck, *uncounted, *outstanding, *self.awaited, *self.posted, *unanswered, *samples):
            ranks += [route.source, route.target]
        return list(dict.fromkeys(ranks))

    def uncounted(self) -> set[int]:
        """The ends of awaited routes whose tails hold no earlier message of that route."""
        ranks = set()
        for route in self.awaited:
            if route not in self.sent:
                ranks.add(route.source)
            if route not in self.received and route.source >= 0:
                ranks.add(route.target)
        return ranks

    def _count(self, seen: RankCell) -> None:
        events = seen.events
        rows = np.flatnonzero(is_message(events))
        columns = (events[name][rows].tolist() for name in ("kind", "state", "flags", "group", "peer", "seq"))
        for kind, state, flags, group, peer, number in zip(*columns):
            if kind == Kind.SEND:
                route = Route(group, seen.rank, peer)
                self.sent[route] = number
            else:
                route = Route(group, peer, seen.rank)
                if state == State.DONE and not flags & Flag.PEEK:
                    self.received[route] = max(number, self.received.get(route, 0))
            if state == State.PENDING:
                self.posted.append(route)
            elif state != State.DONE:
                self.awaited.append(route)


def _waits_at_new_line(seen: RankCell) -> bool:
    """Whether a rank waits for a message at a line that its tail shows it passing with that peer at no other time.

    Such an earlier pass tells a loop that ended too soon from a circle or a wrong tag.
    """
    messages = seen.events[is_message(seen.events)]
    done = messages[messages["state"] == State.DONE]
    for call in messages[(messages["state"] != State.DONE) & (messages["state"] != State.PENDING)]:
        same_line = (done["kind"] == call["kind"]) & (done["site"] == call["site"])
        same_peer = (done["peer"] == call["peer"]) | (call["peer"] == ANY)
        if not np.any(same_line & same_peer):
            return True
    return False
