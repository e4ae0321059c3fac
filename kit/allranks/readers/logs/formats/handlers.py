"""What C++ and the signal handlers of UCX, Open MPI and Abseil write as a process dies. Only a label gives its rank."""

from __future__ import annotations

import re

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import endings
from allranks.readers.logs.lines import Piece, ranks_of
from allranks.runtimes.messages import Role
from allranks.trace.cause import Cause
from allranks.trace.logged import LoggedFailure, LoggedLine

SOURCE = "native crashes"

_KEYWORDS = ("] Caught signal ", "] Signal: ", "*** SIG")

_NUMBERED = re.compile(r"\] (?:Caught signal ([0-9]{1,2}) \(|Signal: [A-Z][a-z ]+ \(([0-9]{1,2})\))")
_UNCAUGHT = re.compile(r"terminate called after throwing an instance of '((?!gloo::)[^']+)'")
_NUMBERS = {"ILL": 4, "ABRT": 6, "BUS": 7, "FPE": 8, "SEGV": 11, "TERM": 15}
_NAMED = re.compile(rf"\*\*\* SIG({'|'.join(_NUMBERS)}) .*received (?:by|at)")


def read(piece: Piece, contents: LogContents) -> None:
    for line in piece.lines_with(_KEYWORDS):
        if numbered := _NUMBERED.search(line.text):
            contents.add(endings.signalled([line], ranks_of(line.rank), int(numbered[1] or numbered[2])))
        elif named := _NAMED.search(line.text):
            contents.add(endings.signalled([line], ranks_of(line.rank), _NUMBERS[named[1]]))
    for line in piece.lines_with(["terminate called after"]):
        if uncaught := _UNCAUGHT.search(line.text):
            contents.add(_uncaught(piece, line, uncaught[1]))


def _uncaught(piece: Piece, line: LoggedLine, name: str) -> LoggedFailure:
    lines = [line, *(later for later in piece.following(line, 2) if later.text.startswith("what():"))]
    if name == "std::bad_alloc":
        return endings.out_of_memory(lines, ranks_of(line.rank))
    summary = f"{{ranks}} died of an uncaught {name}"
    return LoggedFailure(Role.LOSS, Cause.CRASH, summary, lines, ranks_of(line.rank), "The fault is in native code.")
