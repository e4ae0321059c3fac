"""Faults with a well-known reason, whose advice then replaces that of their cause."""

from __future__ import annotations

import re

import numpy as np

from allranks.diagnosis.faults import Fault
from allranks.diagnosis.grouping import only
from allranks.diagnosis.state.stacks import threads_of
from allranks.trace.cause import Cause
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries import Frame
from allranks.trace.records import Flag, Kind, State

_TIMESTAMP = re.compile(r"20\d\d-?[01]\d-?[0-3]\d\D?[0-2]\d\D?[0-5]\d|(?<!\d)1[6-9]\d{8}")
_NOT_FOUND = re.compile(r"No such file|not exist|not found|NOT_FOUND", re.IGNORECASE)
_MOST_SUSPECTS = 8
_IRECV_BYTES = 32 << 10
_BUFFER = (
    "mpi4py's irecv has room for 32 KiB, unless it is given a buffer. Pass one that is large enough, as in "
    "comm.irecv(bytearray(1 << 24), source=...), or use recv, which takes any size."
)
_FOLDER = (
    "All ranks must use one checkpoint folder, on a file system that they share. A name built from each rank's own "
    "clock, or a temporary folder, differs between them: build it on rank 0 and broadcast it."
)
_THREADS = (
    "These collectives come from several threads, such as those of a pool, which run in another order on each rank. "
    "Issue all collectives from one thread, and give the others only local work."
)


def well_known_reason(cell: Cell, cause: str, fault: Fault) -> str:
    """The advice for a fault that has a well-known reason; empty for any other."""
    ranks = fault.culprits or sorted(fault.ranks)
    suspects = list(only(cell.ranks, ranks[:_MOST_SUSPECTS]).values())
    if cause == Cause.ERROR:
        if any(_overran_irecv(cell, seen) for seen in suspects):
            return _BUFFER
        if fault.culprits and any(map(_misses_a_folder, suspects)):
            return _FOLDER
        return ""
    if cause == Cause.MISMATCH and _are_named_after_clocks(fault):
        return _FOLDER
    if cause == Cause.BLOCKED and suspects and all(map(_is_in_orbax, suspects)):
        return f"It waits inside Orbax, for a slow disk or for a folder that rank 0 created elsewhere. {_FOLDER}"
    may_be_from_threads = cause == Cause.CRASH or any(call.is_background for call in fault.calls.values())
    if may_be_from_threads and any(map(_races_collectives, suspects)):
        return _THREADS
    return ""


def _are_named_after_clocks(fault: Fault) -> bool:
    """Whether the ranks' barriers have different names, each with a time in it."""
    names = {call.site.label or call.group.name for call in fault.calls.values()}
    return len(names) > 1 and all(map(_TIMESTAMP.search, names))


def _overran_irecv(cell: Cell, seen: RankCell) -> bool:
    failed = seen.events[(seen.events["kind"] == Kind.RECEIVE) & (seen.events["state"] == State.FAILED)]
    calls = cell.calls(seen.rank, failed[failed["count"] == _IRECV_BYTES])
    return any((call.operation.name, call.operation.dtype) == ("Irecv", "bytes") for call in calls)


def _misses_a_folder(seen: RankCell) -> bool:
    error = seen.error
    if error is None or not _NOT_FOUND.search(error.message):
        return False
    return bool(_TIMESTAMP.search(error.message)) or _passes_through_orbax(error.frames)


def _is_in_orbax(seen: RankCell) -> bool:
    return any(_passes_through_orbax(thread.frames) for thread in threads_of(seen) if thread.main)


def _passes_through_orbax(frames: tuple[Frame, ...]) -> bool:
    return any("/orbax/" in frame.file for frame in frames)


def _races_collectives(seen: RankCell) -> bool:
    """Whether the rank's latest collectives came from more than one thread."""
    recent = seen.events[seen.events["kind"] == Kind.COLLECTIVE][-8:]
    return len(np.unique(recent["thread"][recent["flags"] & Flag.BACKGROUND > 0])) > 1
