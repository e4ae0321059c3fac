"""Decides, once for a whole group, whether its ranks enter a collective.

It says go when all members have asked for the same thing. Otherwise they stay held until the diagnosis closes the
cell, or accepts values that differ only by rounding. One thread takes all decisions, so no rank can enter while
another is refused.
"""

from __future__ import annotations

import functools
import operator
import queue
import selectors
import socket
import threading
from dataclasses import dataclass
from typing import Protocol

from allranks.channel import Channel, Server
from allranks.guard.protocol import REPLY, REQUEST, Answer, VoteRequest
from allranks.log import tolerate


class Reply(Protocol):
    def __call__(self, ticket: int, answer: int, flags: int = 0, /) -> None: ...


@dataclass(slots=True)
class _Vote:
    signature: int
    values: list[int]
    ticket: int
    reply: Reply | None  # None once the rank no longer waits


class Ballots:
    """The open votes, by cell, group and position. Barriers run on across cells, so their cell is -1."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int, int], dict[int, _Vote]] = {}
        self._closed_cell = -1

    def handle(self, message: tuple[int, ...], reply: Reply) -> None:
        request, rank, members, cell, ticket, group, seq, signature, *values = message
        if request == VoteRequest.CLOSE:
            self._close(cell)
            reply(ticket, Answer.GO)
        elif request == VoteRequest.ACCEPT:
            _answer_all(self._open.pop((cell, group, seq), {}), Answer.GO)
        elif request in (VoteRequest.RELEASE, VoteRequest.REFUSE):
            votes = self._open.get((cell, group, seq)) or self._open.get((-1, group, seq)) or {}
            vote = votes.get(rank)
            if vote and vote.reply:
                vote.reply(vote.ticket, Answer.RELEASED if request == VoteRequest.RELEASE else Answer.REFUSED)
                vote.reply = None
                if request == VoteRequest.REFUSE:
                    del votes[rank]
        elif request != VoteRequest.ANNOUNCE and cell <= self._closed_cell:
            reply(ticket, Answer.REFUSED)
        elif request == VoteRequest.UNION:
            key = (cell, group, -seq)  # apart from the positions of launches
            votes = self._open.setdefault(key, {})
            votes[rank] = _Vote(signature, values, ticket, reply)
            if len(votes) == members:
                flags = functools.reduce(operator.or_, (vote.signature for vote in votes.values()))
                _answer_all(self._open.pop(key), Answer.GO, flags)
        else:
            key = (cell if request == VoteRequest.LAUNCH else -1, group, seq)
            votes = self._open.setdefault(key, {})
            votes[rank] = _Vote(signature, values, ticket, None if request == VoteRequest.ANNOUNCE else reply)
            if len(votes) == members and all(vote.signature == signature for vote in votes.values()):
                if _values_differ(votes):
                    _answer_all(votes, Answer.UNEQUAL)
                else:
                    _answer_all(self._open.pop(key), Answer.GO)

    def _close(self, cell: int) -> None:
        self._closed_cell = cell
        for key, votes in list(self._open.items()):
            for rank, vote in list(votes.items()):
                if vote.reply:
                    vote.reply(vote.ticket, Answer.REFUSED)
                    del votes[rank]
            if not votes or key[0] >= 0:
                del self._open[key]


def _values_differ(votes: dict[int, _Vote]) -> bool:
    """Once a rank has been let through early, the others must follow it."""
    digests = zip(*(vote.values for vote in votes.values()))
    return any(len(set(each) - {0}) > 1 for each in digests) and all(vote.reply for vote in votes.values())


def _answer_all(votes: dict[int, _Vote], answer: int, flags: int = 0) -> None:
    for vote in votes.values():
        if vote.reply:
            vote.reply(vote.ticket, answer, flags)


class _Peer:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.unread = channel, b""

    def reply(self, ticket: int, answer: int, flags: int = 0) -> None:
        with tolerate("answer a vote", OSError):
            self.channel.socket.send(REPLY.pack(ticket, answer, flags))

    def read(self) -> bytes | None:
        """The whole requests that have arrived; None once the peer has gone."""
        try:
            data = self.channel.socket.recv(4096)
        except OSError:
            return None
        if not data:
            return None
        data = self.unread + data
        whole = len(data) - len(data) % REQUEST.size
        self.unread = data[whole:]
        return data[:whole]


class Arbiter:
    """Serves `Ballots` to the voters over TCP. It lives in the hub."""

    def __init__(self, host: str, key: str) -> None:
        self._arrivals: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self.port = Server(host, key, self._admit).port
        threading.Thread(target=self._serve, name="allranks arbiter", daemon=True).start()

    def _admit(self, channel: Channel) -> None:
        self._arrivals.put(channel)
        self._wake_writer.send(b".")

    def _serve(self) -> None:
        ballots, selector = Ballots(), selectors.DefaultSelector()
        selector.register(self._wake_reader, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                if key.data is None:
                    self._wake_reader.recv(1)
                    channel = self._arrivals.get()
                    selector.register(channel.socket, selectors.EVENT_READ, _Peer(channel))
                    continue
                requests = key.data.read()
                if requests is None:
                    selector.unregister(key.fileobj)
                    key.data.channel.close()
                else:
                    for message in REQUEST.iter_unpack(requests):
                        ballots.handle(message, key.data.reply)
