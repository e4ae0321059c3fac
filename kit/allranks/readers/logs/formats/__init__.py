"""The kinds of log line that can be read, one module each.

Two modules are no formats: `endings` holds what the launchers have in common, and `tracebacks` parses for `python`.

To add a format, write one module here with the two names that `Format` lists:

    import re

    from allranks.readers.logs.lines import ranks_of
    from allranks.runtimes.messages import Role
    from allranks.trace.cause import Cause
    from allranks.trace.logged import LoggedFailure

    SOURCE = "My scheduler"

    def read(piece, contents):
        for line in piece.lines_with(["was evicted"]):
            if match := re.search("task ([0-9]+) was evicted", line.text):
                culprits = ranks_of(match[1])  # `line.rank` is the rank that wrote the line
                summary = "{ranks} was evicted"
                contents.add(LoggedFailure(Role.ORIGIN, Cause.CRASH, summary, [line], culprits, "Run it again."))

Then import it here, and add it at the top of `FORMATS`. A format only states what a line says. Its `Role` tells the
diagnosis whether that is a cause or an effect; of two origins, the earlier line wins. `LoggedFailure` explains the
other fields.
"""

from __future__ import annotations

from typing import Protocol

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.formats import (
    calls,
    coordination,
    fallback,
    gloo,
    handlers,
    last_states,
    mpich,
    nccl,
    openmpi,
    pals,
    python,
    shell,
    slurm,
    threads,
    thunks,
    torchrun,
    tpu,
    ucx,
    verdicts,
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
    last_states,
    verdicts,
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
    threads,
    xla,
    thunks,
    fallback,
    calls,
)
