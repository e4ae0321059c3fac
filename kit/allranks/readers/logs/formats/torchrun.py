"""What torchrun writes when a process fails. Its `local_rank` counts within one host, and so names no culprit."""

from __future__ import annotations

import re

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import endings
from allranks.readers.logs.lines import Piece

SOURCE = "torchrun"

_FAILED = re.compile(r"failed \(exitcode: (-?[0-9]{1,3})\) local_rank: ")


def read(piece: Piece, contents: LogContents) -> None:
    for line in piece.lines_with(["failed (exitcode: "]):
        if failed := _FAILED.search(line.text):
            contents.has_mpirun = True
            code = int(failed[1])  # negative for a signal
            ending = endings.signalled if code < 0 else endings.exited
            contents.add(ending([line], frozenset(), abs(code)))
