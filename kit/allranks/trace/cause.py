"""The names of causes, which readers need as well as the diagnosis."""

from __future__ import annotations

import enum


class Cause(enum.StrEnum):
    """The causes that code refers to by name. A rule may give any other word as its cause: see `PRECEDENCE`."""

    ABSENT = "absent"
    ORDER = "order"
    MISMATCH = "mismatch"
    PROGRAM = "program"
    COMPILE = "compile"
    BLOCKED = "blocked"
    ERROR = "error"
    CRASH = "crash"
    CYCLE = "cycle"
    RUNTIME = "runtime"
    VALUES = "values"
    NAN = "nan"
    DIFFERS = "differs"
    NONE = "none"


FAILURES = (Cause.ERROR, Cause.CRASH)  # a rank raised or died
STALLS = (Cause.BLOCKED, Cause.COMPILE, Cause.RUNTIME)  # ranks wait for something that may only be slow
