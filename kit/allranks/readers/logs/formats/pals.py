"""What PALS, the mpiexec of HPE Cray machines, writes when a process fails."""

from __future__ import annotations

import re

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import endings
from allranks.readers.logs.lines import Piece, ranks_of

SOURCE = "PALS"

_ENDED = re.compile(r"(?:\S+: )?rank ([0-9]{1,9}) (died from signal|exited with code) ([1-9][0-9]{0,2})\b")


def read(piece: Piece, contents: LogContents) -> None:
    for line in piece.lines_with((" died from signal ", " exited with code ")):
        if ended := _ENDED.match(line.text):
            ending = endings.signalled if ended[2].startswith("died") else endings.exited
            contents.add(ending([line], ranks_of(ended[1]), int(ended[3])))
