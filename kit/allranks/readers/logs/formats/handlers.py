"""What C++ and the signal handlers of UCX, Open MPI and Abseil write as a process dies. Only a label gives its rank."""

from __future__ import annotations

import re

from allranks.diagnosis.faults import Cause
from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.failures import Failure, ranks_of
from allranks.readers.logs.formats import endings
from allranks.readers.logs.lines import Line, Piece
from allranks.runtimes.messages import Role

SOURCE = "native crashes"

_KEYWORDS = ("] Caught signal ", "] Signal: ", "*** SIG")

_NUMBERED = re.compile(r"\] (?:Caught signal ([0-9]{1,2}) \(|Signal: [A-Z][a-z ]+ \(([0-9]{1,2})\))")
_NAMED = re.compile(r"\*\*\* SIG([A-Z]+) .*received (?:by|at)")
_UNCAUGHT = re.compile(r"terminate called after throwing an instance of '((?!gloo::)[^']+)'")
_NUMBERS = {"ILL": 4, "ABRT": 6, "BUS": 7, "FPE": 8, "SEGV": 11, "TERM": 15}


def read(piece: Piece, contents: LogContents) -> None:
    for line in piece.lines_with(_KEYWORDS):
        if numbered := _NUMBERED.search(line.text):
            contents.add(endings.signalled([line], ranks_of(line.rank), int(numbered[1] or numbered[2])))
        elif (named := _NAMED.search(line.text)) and named[1] in _NUMBERS:
            contents.add(endings.signalled([line], ranks_of(line.rank), _NUMBERS[named[1]]))
    for line in piece.lines_with(["terminate called after"]):
        if uncaught := _UNCAUGHT.search(line.text):
            contents.add(_uncaught(piece, line, uncaught[1]))


def _uncaught(piece: Piece, line: Line, name: str) -> Failure:
    lines = [line, *(later for later in piece.following(line, 2) if later.text.startswith("what():"))]
    if name == "std::bad_alloc":
        return endings.out_of_memory(lines, ranks_of(line.rank))
    summary = f"{{ranks}} died of an uncaught {name}"
    return Failure(Role.LOSS, Cause.CRASH, summary, lines, ranks_of(line.rank), "The fault is in native code.")
