"""The link on which a rank that is no engine gets its requests. `cluster/links/processes.py` has the other end."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable
from typing import Any

from allranks.agent.keeper import fork_under_keeper
from allranks.protocol import engine
from allranks.protocol.channel import CLOSED, connect
from allranks.protocol.version import VERSION
from allranks.rank.supervised.hash_seed import restart_with_own_hash_seed


class RequestLink:
    """Making one puts the process under a keeper, so do that first of all."""

    def __init__(self) -> None:
        restart_with_own_hash_seed()
        host, port, key = os.environ.pop(engine.LINK_VARIABLE).split()
        fork_under_keeper()
        self._channel = connect((host, int(port)), key)
        self._channel.send_bytes(VERSION.encode())

    def serve(
        self, answer: Callable[[engine.EngineRequest[Any]], object]
    ) -> engine.RunScript | engine.EndProcess | None:
        """Answer requests until one comes that the caller must carry out, or the link closes."""
        with contextlib.suppress(*CLOSED):
            while True:
                request = pickle.loads(self._channel.recv_bytes())
                if isinstance(request, engine.RunScript | engine.EndProcess):
                    return request
                self.reply(answer(request))
        return None

    def reply(self, reply: object) -> None:
        self._channel.send_bytes(pickle.dumps(reply))
