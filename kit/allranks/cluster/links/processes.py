"""Send requests to the plain processes of a script or of tests, which need no controller."""

from __future__ import annotations

import contextlib
import pickle
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from allranks.cluster.links.engines import resolve
from allranks.protocol.channel import CLOSED, Channel, Server
from allranks.protocol.engine import EngineRequest, Reply
from allranks.verbose import tolerate


@dataclass
class _ProcessLink:
    channel: Channel
    version: str
    unanswered: deque[Future[Any]] = field(default_factory=deque)


class Processes:
    """Stands in for `Engines`. Requests hold arrays, so they are pickled, on links that have proved the key."""

    def __init__(self, host: str, key: str) -> None:
        self._links: list[_ProcessLink] = []
        self.server = Server(host, key, self._listen)

    @property
    def ids(self) -> list[int]:
        return list(range(len(self._links)))

    def ask_version(self, process: int) -> Future[str]:
        version: Future[str] = Future()
        version.set_result(self._links[process].version)
        return version

    def call_engine(self, process: int, request: EngineRequest[Reply]) -> Future[Reply]:
        """Send a request. The future of a process that has ended stays open; its agent tells how it ended."""
        link = self._links[process]
        reply: Future[Reply] = Future()
        link.unanswered.append(reply)
        with tolerate("send a request to a rank", *CLOSED):
            link.channel.send_bytes(pickle.dumps(request))
        return reply

    def _listen(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(*CLOSED):
            link = _ProcessLink(channel, channel.recv_bytes().decode())
            self._links.append(link)
            while True:
                result = pickle.loads(channel.recv_bytes())
                resolve(link.unanswered.popleft(), result)

    def close(self) -> None:
        self.server.close()
        for link in self._links:
            link.channel.hang_up()
