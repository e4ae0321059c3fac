"""Faults with a well-known reason, whose advice then replaces that of their cause."""

from __future__ import annotations

import re

import numpy as np

from allranks.diagnosis.faults import Cause, Fault
from allranks.trace.cell import Cell, RankCell
from allranks.trace.records import Flag, Kind, State

_TIMESTAMP = re.compile(r"20\d\d-?[01]\d-?[0-3]\d\D?[0-2]\d\D?[0-5]\d|(?<!\d)1[6-9]\d{8}")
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


def well_known_reason(cell: Cell, cause: Cause, fault: Fault) -> str:
    suspects = [cell.ranks[rank] for rank in (fault.culprits or sorted(fault.ranks))[:8] if rank in cell.ranks]
    names = {call.site.label or call.group.name for call in fault.calls.values()}
    if cause is Cause.ERROR and any(_overran_irecv(cell, seen) for seen in suspects):
        return _BUFFER
    if cause is Cause.MISMATCH and len(names) > 1 and all(map(_TIMESTAMP.search, names)):
        return _FOLDER
    if cause is Cause.ERROR and fault.culprits and any(map(_misses_a_folder, suspects)):
        return _FOLDER
    if cause is Cause.BLOCKED and all(map(_is_in_orbax, suspects)) and suspects:
        return f"It waits inside Orbax, for a slow disk or for a folder that rank 0 created elsewhere. {_FOLDER}"
    from_threads = cause is Cause.CRASH or any(call.flags & Flag.BACKGROUND for call in fault.calls.values())
    if cause is not Cause.ERROR and from_threads and any(map(_races_collectives, suspects)):
        return _THREADS
    return ""


def _overran_irecv(cell: Cell, seen: RankCell) -> bool:
    failed = seen.events[(seen.events["kind"] == Kind.RECEIVE) & (seen.events["state"] == State.FAILED)]
    operations = (cell.call(seen.rank, event).operation for event in failed[failed["count"] == 32 << 10])
    return any((operation.name, operation.dtype) == ("Irecv", "bytes") for operation in operations)


def _misses_a_folder(seen: RankCell) -> bool:
    error = seen.error
    if not error or not re.search(r"No such file|not exist|not found|NOT_FOUND", error.message, re.IGNORECASE):
        return False
    return bool(_TIMESTAMP.search(error.message)) or any("/orbax/" in frame.file for frame in error.frames)


def _is_in_orbax(seen: RankCell) -> bool:
    threads = seen.stack.threads if seen.stack else ()
    return any("/orbax/" in frame.file for thread in threads if thread.main for frame in thread.frames)


def _races_collectives(seen: RankCell) -> bool:
    """Whether the rank's latest collectives came from more than one thread."""
    recent = seen.events[seen.events["kind"] == Kind.COLLECTIVE][-8:]
    return len(np.unique(recent["thread"][recent["flags"] & Flag.BACKGROUND > 0])) > 1
