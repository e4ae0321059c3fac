"""The kinds of log line that can be read, one module each.

Two modules are no formats: `endings` holds what the launchers have in common, and `tracebacks` parses for `python`.
To add a format, write a module with the two names that `Format` lists, and put it in `FORMATS`.
"""

from __future__ import annotations

from typing import Protocol

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import (
    calls,
    coordination,
    gloo,
    handlers,
    mpich,
    nccl,
    openmpi,
    pals,
    python,
    shell,
    slurm,
    torchrun,
    tpu,
    ucx,
    xla,
)
from allranks.readers.logs.lines import Piece


class Format(Protocol):
    """What the reader needs from a format's module."""

    SOURCE: str  # who writes these lines, for the error about a file that holds none of them

    def read(self, piece: Piece, contents: LogContents) -> None:
        """Add what the piece holds to `contents`. The pieces of each file come in order."""


# Where two formats read one line, the earlier one says more about it.
FORMATS: tuple[Format, ...] = (
    coordination,
    tpu,
    nccl,
    gloo,
    ucx,
    mpich,
    openmpi,
    slurm,
    pals,
    torchrun,
    shell,
    handlers,
    python,
    xla,
    calls,
)
