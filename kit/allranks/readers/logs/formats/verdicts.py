"""The verdict that `allranks record` wrote. Without it, the end that `--abort` makes would look like the cause."""

from __future__ import annotations

import re

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.lines import Piece
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.logged import LoggedFailure

SOURCE = "allranks record"

_HEADING = re.compile(r"\ballranks: (.+) \(([a-z]+)(?:, at collective [0-9]+)?\)\s*$")
# These may be all that a job leaves which is killed together with its agents.
_ON_MEMORY = {
    "memory was nearly full": re.compile(r"\ballranks: memory is nearly full: "),
    "memory grew steadily": re.compile(r"\ballranks: note: The (?:device )?memory of .* grows steadily"),
}
_TOLD_BY_OTHERS = (Cause.ERROR, Cause.CRASH)  # the traceback or the launcher says more
_WAITS = (Cause.BLOCKED, Cause.RUNTIME, Cause.COMPILE)  # which may yet end
_ADVICE = "The whole verdict follows that line. For its ranks and timeline, give `allranks report` the trace."


def read(piece: Piece, contents: LogContents) -> None:
    for line in piece.lines_with(["allranks: "]):
        for warning, pattern in _ON_MEMORY.items():
            if pattern.search(line.text):
                contents.add(LoggedFailure(Role.WARNING, Cause.NONE, warning, [line], lasts=True))
        heading = _HEADING.search(line.text)
        if heading is None:
            continue
        summary, cause = heading.groups()
        if cause not in _TOLD_BY_OTHERS:
            contents.add(LoggedFailure(Role.ORIGIN, cause, summary, [line], advice=_ADVICE, lasts=cause not in _WAITS))
