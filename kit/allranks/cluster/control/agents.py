"""Receive the agents' reports into a mirror of the trace, and send them orders."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from allranks.channel import CLOSED, Channel, Server
from allranks.trace import records
from allranks.trace.cell import Cell
from allranks.trace.changes import Change
from allranks.trace.entries import Condition, Death
from allranks.trace.run import Run
from allranks.trace.writer import encode

UNREACHABLE_SECONDS = 5.0  # an agent reports at least once a second


@dataclass
class _Link:
    channel: Channel
    heard_at: float = field(default_factory=time.monotonic)
    clock: int = 0  # the rank's, when last heard
    replies: set[int] = field(default_factory=set)
    stalled: bool = False
    unreachable: bool = False
    closed: bool = False


class Agents:
    def __init__(self, size: int, host: str, key: str, on_output: Callable[[int, bytes, bytes], None]) -> None:
        self.run = Run(size)
        self.changed = threading.Condition()  # guards `run`
        self._links: dict[int, _Link] = {}
        self._on_output, self._orders = on_output, itertools.count(1)
        self._closing = False
        self._server = Server(host, key, self._listen)
        self.port = self._server.port

    def cell(self, number: int, *, past_cut: bool = False) -> Cell:
        with self.changed:
            return self.run.cell(number, past_cut=past_cut)

    def note(self, rank: int, entry: Any) -> None:
        with self.changed:
            self.run.apply(rank, [Change(records.STATUS, 0, encode(entry))])

    @property
    def connected(self) -> int:
        return len(self._links)

    @property
    def dead(self) -> set[int]:
        with self.changed:
            return {rank for rank, seen in self.run.ranks.items() if seen.all(Death)}

    @property
    def silent(self) -> set[int]:
        """Ranks that are frozen or unreachable, and so cannot answer."""
        with self.changed:
            self._check_silence()
            conditions = {rank: seen.last(Condition) for rank, seen in self.run.ranks.items()}
        return {rank for rank, condition in conditions.items() if condition and condition.state != "running"}

    @property
    def stalled(self) -> bool:
        """Whether a diagnosis could find anything: some rank sits in a call, or does not answer."""
        with self.changed:
            self._check_silence()
            return any(link.stalled or link.unreachable for link in self._links.values())

    def order(self, ranks: Iterable[int], action: str, *, seconds: float = UNREACHABLE_SECONDS, **details: Any) -> None:
        """Returns once each agent has acted and sent its latest records, or after `seconds`."""
        number = next(self._orders)
        links = [link for rank in ranks if (link := self._links.get(rank)) and not (link.closed or link.unreachable)]
        for link in links:
            with contextlib.suppress(*CLOSED):
                link.channel.send({"do": action, "id": number, **details})
        with self.changed:
            self.changed.wait_for(lambda: all(number in link.replies or link.closed for link in links), seconds)
            for link in links:  # also those that nobody waited for
                link.replies = {reply for reply in link.replies if reply > number - 1000 and reply != number}

    def close(self) -> None:
        self._closing = True
        self._server.close()
        for link in list(self._links.values()):
            link.channel.hang_up()

    def _listen(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(*CLOSED):
            rank, link = channel.receive()[0]["rank"], _Link(channel)
            with self.changed:
                self._links[rank] = link
            with contextlib.suppress(*CLOSED):
                while True:
                    self._receive(rank, link, *channel.receive())
            with self.changed:
                link.closed, link.stalled = True, False
                if not self._closing and rank not in self.dead:  # a launcher or scheduler killed both
                    self.note(rank, Death(link.clock + int((time.monotonic() - link.heard_at) * 1e9)))
                self.changed.notify_all()

    def _receive(self, rank: int, link: _Link, message: dict[str, Any], blobs: list[bytes]) -> None:
        stdout, stderr, *data = blobs
        if stdout or stderr:
            self._on_output(rank, stdout, stderr)
        with self.changed:
            if data:
                self.run.apply(rank, [Change(name, at, part) for (name, at), part in zip(message["changes"], data)])
                link.clock = self.run.ranks[rank].clock
            if link.unreachable:
                self.note(rank, Condition(link.clock, "running"))
            link.heard_at, link.stalled, link.unreachable = time.monotonic(), message["stalled"], False
            if message["reply"]:
                link.replies.add(message["reply"])
                self.changed.notify_all()

    def _check_silence(self) -> None:
        for rank, link in self._links.items():
            silence = time.monotonic() - link.heard_at
            # Unread data means that it is this process that was held up, not the agent.
            if silence > UNREACHABLE_SECONDS and not link.closed and not link.channel.has_data():
                if not link.unreachable:
                    self.note(rank, Condition(link.clock, "unreachable"))
                link.unreachable = True
                self.run.apply(rank, [Change(records.CLOCK, 0, b"%d\n" % (link.clock + int(silence * 1e9)))])
