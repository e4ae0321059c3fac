"""Faults with a well-known reason, whose advice then replaces that of their cause.

Most are errors from the table in `runtimes.known_errors`. The others show only in how the ranks differ.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from allranks.diagnosis.causes.error import known_error
from allranks.diagnosis.faults import Fault
from allranks.diagnosis.grouping import only, variants
from allranks.diagnosis.logs.rules import LoggedFault
from allranks.diagnosis.state.stacks import threads_of
from allranks.english import label
from allranks.runtimes.known_errors import recognise
from allranks.runtimes.known_errors.checkpoints import UNSHARED_FOLDER
from allranks.runtimes.known_errors.entry import KnownError
from allranks.trace.cause import Cause
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.process import Message
from allranks.trace.logged import LoggedFailure
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag, Kind

_TIMESTAMP = re.compile(r"20\d\d-?[01]\d-?[0-3]\d\D?[0-2]\d\D?[0-5]\d|(?<!\d)1[6-9]\d{8}")
_NOT_FOUND = re.compile(r"No such file|not exist|not found|NOT_FOUND", re.IGNORECASE)
_MOST_SUSPECTS = 8
_LAST_WORDS_SECONDS = 10  # a process has survived what it printed earlier
_FOLDER = UNSHARED_FOLDER.remedy
_DATED_PATH = (
    "The missing path has a time in it. If each rank builds that name from its own clock, they differ: build it on "
    "rank 0 and broadcast it. Otherwise check that the path exists on this rank's host."
)
_THREADS = (
    "These collectives come from several threads, such as those of a pool, which run in another order on each rank. "
    "Issue all collectives from one thread, and give the others only local work."
)


def well_known_reason(cell: Cell, cause: str, fault: Fault) -> str:
    """The advice for a fault that has a well-known reason; empty for any other."""
    ranks = fault.culprits or sorted(fault.ranks)
    suspects = list(only(cell.ranks, ranks[:_MOST_SUSPECTS]).values())
    if isinstance(fault, LoggedFault):
        known = _known_in_log(fault.failure)
        return known.advice if known else ""
    if advice := _advice_on_known_errors(cause, suspects):
        return advice
    if cause == Cause.ERROR:
        return _advice_on_missing_paths(suspects) if fault.culprits else ""
    if cause == Cause.MISMATCH and _are_named_after_clocks(fault):
        return _FOLDER
    if cause == Cause.BLOCKED and suspects and all(map(_is_in_orbax, suspects)):
        return f"It waits inside Orbax, for a slow disk or for a folder that rank 0 created elsewhere. {_FOLDER}"
    may_be_from_threads = cause == Cause.CRASH or any(call.is_background for call in fault.calls.values())
    if may_be_from_threads and any(map(_races_collectives, suspects)):
        return _THREADS
    return ""


def _known_in_log(failure: LoggedFailure) -> KnownError | None:
    if failure.error:
        return known_error(failure.error)
    return recognise(failure.line.text)


def _known_on_rank(cause: str, seen: RankCell) -> KnownError | None:
    """The known error that a rank has raised, or that its runtime printed before the rank died or got stuck."""
    if cause == Cause.ERROR and seen.error:
        return known_error(seen.error)
    if cause == Cause.RUNTIME:
        return _first_known(seen.messages)
    if cause == Cause.CRASH and seen.death and not seen.death.out_of_memory:
        since = seen.death.time - _LAST_WORDS_SECONDS * 10**9
        return _first_known([message for message in seen.messages if message.time >= since], seen.death.frames)
    return None


def _first_known(messages: Sequence[Message], frames: Sequence[Frame] = ()) -> KnownError | None:
    for message in messages:
        if known := recognise(message.text, frames=frames):
            return known
    return None


def _advice_on_known_errors(cause: str, suspects: list[RankCell]) -> str:
    by_rank = {seen.rank: known for seen in suspects if (known := _known_on_rank(cause, seen))}
    kinds = variants(by_rank, lambda known: known.name)
    if len(kinds) == 1 and (len(by_rank) == len(suspects) or cause != Cause.ERROR):
        return kinds[0].value.advice
    return "\n".join(f"On {label(ranks)}: {known.advice}" for ranks, known in kinds)


def _are_named_after_clocks(fault: Fault) -> bool:
    """Whether the ranks' barriers have different names, each with a time in it."""
    names = {call.site.label or call.group.name for call in fault.calls.values()}
    return len(names) > 1 and all(map(_TIMESTAMP.search, names))


def _advice_on_missing_paths(suspects: list[RankCell]) -> str:
    for seen in suspects:
        error = seen.error
        if error is None or not _NOT_FOUND.search(error.message):
            continue
        if _passes_through_orbax(error.frames):
            return _FOLDER
        if _TIMESTAMP.search(error.message):
            return _DATED_PATH
    return ""


def _is_in_orbax(seen: RankCell) -> bool:
    return any(_passes_through_orbax(thread.frames) for thread in threads_of(seen) if thread.main)


def _passes_through_orbax(frames: tuple[Frame, ...]) -> bool:
    return any("/orbax/" in frame.file for frame in frames)


def _races_collectives(seen: RankCell) -> bool:
    """Whether the rank's latest collectives came from more than one thread."""
    recent = seen.events[seen.events["kind"] == Kind.COLLECTIVE][-8:]
    return len(np.unique(recent["thread"][has_flag(recent, Flag.BACKGROUND)])) > 1
