"""Receive the agents' updates into a mirror of the trace, and send the agents orders."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from allranks.protocol.agent import AgentHello, Order, Update, unpack_changes
from allranks.protocol.channel import CLOSED, Channel, Server
from allranks.protocol.prompt import DebuggerEvent
from allranks.protocol.testing import PhaseOutcome
from allranks.trace import records
from allranks.trace.cell import Cell
from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry
from allranks.trace.entries.process import Death, ProcessState
from allranks.trace.reading.run import Run
from allranks.trace.writing.live import encode
from allranks.verbose import tolerate

UNREACHABLE_SECONDS = 5.0  # an agent reports at least once a second
_REMEMBERED_ORDERS = 1000


@dataclass
class _AgentLink:
    channel: Channel
    heard_at: float = field(default_factory=time.monotonic)
    clock: int = 0  # the rank's, when last heard
    answered: set[int] = field(default_factory=set)  # ids of orders
    stalled: bool = False
    unreachable: bool = False
    closed: bool = False

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard_at

    @property
    def estimated_clock(self) -> int:
        return self.clock + int(self.silence * 1e9)

    @property
    def takes_orders(self) -> bool:
        return not (self.closed or self.unreachable)

    @property
    def has_fallen_silent(self) -> bool:
        if self.silence <= UNREACHABLE_SECONDS or self.closed:
            return False
        return not self.channel.has_data()  # unread data means that it is this process that was held up

    def is_done_with(self, order: Order) -> bool:
        return order.id in self.answered or self.closed


class Agents:
    """The notebook's end of the links to all agents. Each link has a thread, which must never fail or print."""

    def __init__(self, size: int, host: str, key: str, on_output: Callable[[int, bytes, bytes], None]) -> None:
        self.run = Run(size)
        self.changed = threading.Condition()  # guards `run`
        self.debugger_events: queue.SimpleQueue[tuple[int, DebuggerEvent]] = queue.SimpleQueue()
        self._links: dict[int, _AgentLink] = {}
        self.phase_outcomes: dict[int, PhaseOutcome] = {}  # by rank, that of the latest phase of a test
        self.set_at_stall = threading.Event()  # for one who sleeps until a rank sits in a call
        self._on_output = on_output
        self._order_ids = itertools.count(1)
        self._closing = False
        self.server = Server(host, key, self._listen)

    def cell(self, number: int, *, past_cut: bool = False) -> Cell:
        with self.changed:
            return self.run.cell(number, past_cut=past_cut)

    def note(self, rank: int, entry: Entry) -> None:
        """Add an entry of the notebook's own to a rank's trace."""
        with self.changed:
            self.run.apply(rank, [Change(records.STATUS, 0, encode(entry))])

    @property
    def connected(self) -> set[int]:
        with self.changed:
            return set(self._links)

    @property
    def dead(self) -> set[int]:
        with self.changed:
            return {rank for rank, seen in self.run.ranks.items() if seen.all(Death)}

    @property
    def silent(self) -> set[int]:
        """Ranks that are frozen or unreachable, and so cannot answer."""
        silent = set()
        with self.changed:
            self._check_silence()
            for rank, seen in self.run.ranks.items():
                condition = seen.last(ProcessState)
                if condition and condition.state != "running":
                    silent.add(rank)
        return silent

    @property
    def stalled(self) -> bool:
        """Whether a diagnosis could find anything: some rank sits in a call, or does not answer."""
        with self.changed:
            self._check_silence()
            return any(link.stalled or link.unreachable for link in self._links.values())

    def order(self, ranks: Iterable[int], order: Order, *, seconds: float = UNREACHABLE_SECONDS) -> None:
        """Send an order, and wait at most `seconds` until it is carried out and the ranks' latest records are here."""
        order = msgspec.structs.replace(order, id=next(self._order_ids))
        links = []
        for rank in ranks:
            link = self._links.get(rank)
            if link is None or not link.takes_orders:
                continue
            links.append(link)
            with tolerate("send an order to an agent", *CLOSED):
                link.channel.send(order)
        with self.changed:
            self.changed.wait_for(lambda: all(link.is_done_with(order) for link in links), seconds)
            for link in links:  # also forget old answers for which nobody waited
                link.answered = {other for other in link.answered if other > order.id - _REMEMBERED_ORDERS}
                link.answered.discard(order.id)

    def close(self) -> None:
        self._closing = True
        self.server.close()
        for link in list(self._links.values()):
            link.channel.hang_up()

    def _listen(self, channel: Channel) -> None:
        with contextlib.closing(channel), tolerate("greet an agent", *CLOSED):
            rank = channel.receive(AgentHello).rank
            link = _AgentLink(channel)
            with self.changed:
                self._links[rank] = link
            with contextlib.suppress(*CLOSED):
                while True:
                    update = channel.receive(Update)
                    self._apply(rank, link, update, unpack_changes(channel.recv_bytes()))
            with self.changed:
                link.closed, link.stalled = True, False
                if not self._closing and rank not in self.dead:  # a launcher or scheduler killed rank and agent
                    self.note(rank, Death(link.estimated_clock))
                self.changed.notify_all()

    def _apply(self, rank: int, link: _AgentLink, update: Update, changes: list[Change]) -> None:
        if update.stdout or update.stderr:
            self._on_output(rank, update.stdout, update.stderr)
        with self.changed:
            if changes:
                self.run.apply(rank, changes)
                link.clock = self.run.ranks[rank].clock
            if link.unreachable:
                self.note(rank, ProcessState(link.clock, "running"))
            link.heard_at = time.monotonic()
            has_just_stalled = update.stalled and not (link.stalled or update.answers)
            link.stalled = update.stalled
            link.unreachable = False
            if update.answers:
                link.answered.add(update.answers)
                self.changed.notify_all()
        if has_just_stalled:
            self.set_at_stall.set()
        if update.phase_outcome:
            self.phase_outcomes[rank] = update.phase_outcome
        if update.debugger:
            self.debugger_events.put((rank, update.debugger))

    def _check_silence(self) -> None:
        for rank, link in self._links.items():
            if link.has_fallen_silent:
                if not link.unreachable:
                    self.note(rank, ProcessState(link.clock, "unreachable"))
                link.unreachable = True
                self.run.apply(rank, [Change(records.CLOCK, 0, b"%d\n" % link.estimated_clock)])
