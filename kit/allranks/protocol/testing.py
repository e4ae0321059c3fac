"""Between the pytest process and the pytest session inside each rank.

A step travels in an `engine.RunCell`. Its outcome comes back by way of the agent, and not in the cell's reply, since a
rank whose test has failed may then die, or get stuck in what it had launched.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from allranks.protocol.message import WireMessage

Phase = Literal["setup", "call", "teardown"]
ItemAddress = tuple[str, ...]  # a test's file, and the names from there down
OutcomeKind = Literal["passed", "failed", "skipped", "xfailed", "xpassed", "stopped", "exit"]

INSIDE_A_RANK = "inside_allranks"  # an option of a rank's session, under which the plugin leaves marked tests alone


class CollectTests(WireMessage, frozen=True, kw_only=True):
    """Start a session as the pytest process was started, and collect these files."""

    files: list[str]
    arguments: list[str]
    plugins: list[str]
    folder: str  # in which pytest was started
    search_path: list[str]
    basetemp: str | None
    scratch: str  # a folder that all ranks share
    runtime: str
    worker: dict[str, Any] | None  # what pytest-xdist has told the pytest process, if that is one of its workers


class RunPhase(WireMessage, frozen=True):
    """Run one phase of a test, and send a `PhaseOutcome`."""

    phase: Phase
    address: ItemAddress
    following: ItemAddress | None  # the next test, whose fixtures a teardown keeps


class FinishTests(WireMessage, frozen=True):
    """Tear down the fixtures that are left."""


PytestStep = CollectTests | RunPhase | FinishTests


class RecordedWarning(msgspec.Struct, frozen=True):
    text: str
    category: str  # the name of a class of Python's or pytest's own
    file: str
    line: int


class PhaseOutcome(WireMessage, frozen=True):
    """How one phase of a test ended on one rank."""

    kind: OutcomeKind
    summary: str = ""  # the short message of a failure, or the reason of a skip or an xfail
    explanation: str | dict[str, Any] = ""  # of a failure: text, or a traceback as pytest serialises it
    place: tuple[str, int] | None = None  # the file and line of a failure or a skip
    returncode: int | None = None  # of pytest.exit
    cell: int = 0
    log: str = ""
    properties: list[tuple[str, Any]] = msgspec.field(default_factory=list)
    warnings: list[RecordedWarning] = msgspec.field(default_factory=list)
    tmp_path: str = ""
    parameters: dict[str, str] = msgspec.field(default_factory=dict)  # after set-up: their digests, by name
