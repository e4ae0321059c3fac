"""Decides, once for a whole group, whether its ranks enter a collective.

One thread takes all decisions, so no rank can enter while another is refused.
"""

from __future__ import annotations

import queue
import selectors
import socket
import threading

from allranks.guard.protocol import REPLY, REQUEST
from allranks.guard.votes import Ballots
from allranks.protocol.channel import Channel, Server
from allranks.verbose import tolerate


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
