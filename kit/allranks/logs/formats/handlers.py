"""What the signal handlers of UCX, Open MPI and Abseil write before a process dies. Only a label gives its rank."""

from __future__ import annotations

import re

from allranks.logs.contents import LogContents
from allranks.logs.failures import ranks_of
from allranks.logs.formats import endings
from allranks.logs.lines import Piece

LOOKS_FOR = "native backtraces"

_KEYWORDS = ("] Caught signal ", "] Signal: ", "*** SIG")

_NUMBERED = re.compile(r"\] (?:Caught signal ([0-9]{1,2}) \(|Signal: [A-Z][a-z ]+ \(([0-9]{1,2})\))")
_NAMED = re.compile(r"\*\*\* SIG([A-Z]+) .*received (?:by|at)")
_NUMBERS = {"ILL": 4, "ABRT": 6, "BUS": 7, "FPE": 8, "SEGV": 11, "TERM": 15}


def read(piece: Piece, contents: LogContents) -> None:
    for line in piece.lines_with(_KEYWORDS):
        if numbered := _NUMBERED.search(line.text):
            contents.add(endings.signalled([line], ranks_of(line.rank), int(numbered[1] or numbered[2])))
        elif (named := _NAMED.search(line.text)) and named[1] in _NUMBERS:
            contents.add(endings.signalled([line], ranks_of(line.rank), _NUMBERS[named[1]]))
