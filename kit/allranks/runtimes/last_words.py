"""The lines with which a runtime ends a process, and what they say about whose fault that was."""

from __future__ import annotations

import re

_OWN_FAULT = re.compile(
    r"""
    ^F[0-9]{4}\  | :\ F\ \S+:[0-9]+\] | Check\ failed | Assertion\ .{0,300}failed | Assertion\ failed
    | terminate\ called | \ what\(\): | Fatal\ Python\ error | Caught\ signal | double\ free | \(\):\ invalid\ pointer
    | Abort\([0-9]+\) | MPI_ABORT | Fatal\ error\ in | MPI_ERR_[A-Z] | Failed\ to\ add\ port | Address\ already\ in\ use
    | different\ incarnation | Unexpected\ task\ registered
    """,
    re.VERBOSE,
)
_ECHO = re.compile(
    r"Terminating process because|Connection (?:closed|reset) by (?:remote )?peer|Termination timeout"
    r"|Barrier timed out|heartbeat timeout|stopped sending heartbeats"
)
_MEMORY = re.compile(r"bad_alloc|[Oo]ut of memory|OUT_OF_MEMORY|Cannot allocate memory")
_BOILERPLATE = re.compile(r"^F[0-9]{4} .*?\] |(?<=detected fatal errors\.) This most likely .* absl::Status:")


def shorten(line: str) -> str:
    """Without the time, the process id and JAX's general advice, so that the lines of several ranks fold."""
    return _BOILERPLATE.sub("", line)


def is_fatal(line: str) -> bool:
    return bool(_OWN_FAULT.search(line)) or is_echo(line)


def is_echo(line: str) -> bool:
    """Whether the process ends only because it has lost a peer, or waited for one in vain."""
    return bool(_ECHO.search(line))


def blames_memory(line: str) -> bool:
    return bool(_MEMORY.search(line))
