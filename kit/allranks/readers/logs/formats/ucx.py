"""The network errors of UCX, on which most MPI libraries run over InfiniBand. Healthy jobs write its other errors."""

from __future__ import annotations

import re

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import endings
from allranks.readers.logs.lines import Piece
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.logged import LoggedFailure

SOURCE = "UCX"

_LOST = re.compile(r"Transport retry count exceeded|UCX ERROR .*(?:Endpoint timeout|Connection reset|is unreachable)")


def read(piece: Piece, contents: LogContents) -> None:
    for line in piece.lines_without_repeats(("Transport retry", "UCX ERROR")):
        if _LOST.search(line.text):
            contents.add(
                LoggedFailure(Role.ECHO, Cause.RUNTIME, "UCX lost a peer", [line], advice=endings.PEER_OR_NETWORK)
            )
