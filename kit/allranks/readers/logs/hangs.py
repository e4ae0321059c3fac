"""Whether the calls that are open at the end of a log show a hang.

A healthy job spends much of its time with some ranks inside a call and others on their way to it, so its log may stop
there too. Open calls are a finding only if they can never complete, or if the log shows that the job went no further.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.waiting.waits import Wait
from allranks.english import label
from allranks.readers.logs.calls import SYNCHRONISING, History, LoggedCall
from allranks.readers.logs.failures import Failure
from allranks.readers.logs.formats.calls import is_torn
from allranks.readers.logs.numbering import Numbering
from allranks.readers.logs.pairing import Pairing
from allranks.readers.logs.text import LogFile
from allranks.runtimes.messages import Role
from allranks.trace.records import Kind

_MAX_BUFFERED_ITEMS = 16_384  # a larger send waits for its receiver, in the default settings of common MPIs
_MIN_HISTORY = 4  # calls; after fewer, any call may seem new
_STRAY_CALLS = 2  # launchers merge stdout and stderr out of order


def sign_of_a_cut(evidence: Evidence, numbering: Numbering, pairing: Pairing, files: Sequence[LogFile]) -> str:
    """Say how the log shows that it stops before the job did, or that its waits cannot be judged."""
    if any(file.damage or is_torn(file.last_line) for file in files):
        return "it breaks off in the middle of a line"
    if evidence.cell.size == 1:
        return "it holds the lines of one rank only"
    if pairing.uncounted:
        return "the files begin at different moments, so it is unknown which messages had been received"
    positions = numbering.positions
    met = max(
        (at for own in positions.values() for at, c in own.items() if c.finished and c.signature.name in SYNCHRONISING),
        default=0,
    )
    if behind := [rank for rank in evidence.cell.ranks if max(positions.get(rank, [0])) < met]:
        return f"the lines of {label(behind)} stop before a call that the others completed together with them"
    unfinished = {wait.rank for wait in evidence.graph.all if wait.missing}
    completed = {at for own in positions.values() for at, call in own.items() if call.finished}
    for wait in evidence.graph.all:
        if wait.missing or wait.rank in unfinished:
            continue
        if wait.call.kind != Kind.COLLECTIVE:
            return f"it ends while a message of rank {wait.rank} is on its way"
        if wait.call.seq in completed:
            return f"it ends in a call that all ranks entered and some completed, and rank {wait.rank} may only be late"
    return ""


def went_no_further(histories: Mapping[int, History], failures: Iterable[Failure]) -> bool:
    """Whether the job failed or was ended. If calls go on after such a line, it belongs to an earlier attempt."""
    calls = [history.calls[-_STRAY_CALLS - 1] for history in histories.values() if len(history.calls) > _STRAY_CALLS]
    went_on_until = {file: number for file, number, _ in sorted(call.line for call in calls)}
    endings = (failure.line for failure in failures if failure.role < Role.WARNING)
    return any(line.number >= went_on_until.get(line.file, 0) for line in endings)


def can_never_complete(evidence: Evidence, histories: Mapping[int, History], *, counted: bool) -> bool:
    """Whether ranks wait in a circle that holds even where MPI buffers messages."""
    circles = (deadlock.waits for deadlock in evidence.graph.deadlocks)
    return any(all(_must_wait(wait, histories[wait.rank], counted) for wait in waits) for waits in circles)


def is_routine(history: History) -> bool:
    """Whether a rank has already completed a call like its last one."""
    *earlier, last = history.calls
    return any(call.signature == last.signature for call in earlier)


def open_calls(histories: Mapping[int, History]) -> dict[int, LoggedCall]:
    return {rank: call for rank, history in histories.items() for call in history.calls[-1:] if not call.finished}


def _is_new(history: History) -> bool:
    return len(history.calls) > _MIN_HISTORY and not is_routine(history)


def _must_wait(wait: Wait, history: History, counted: bool) -> bool:
    call = wait.call
    if call.kind == Kind.RECEIVE:  # unless all messages are counted, its own may be in the part that is cut off
        return counted or _is_new(history)
    if call.kind == Kind.SEND:
        return call.count > _MAX_BUFFERED_ITEMS and not is_routine(history)
    if call.operation.name in ("Bcast", "Scatter"):
        return call.peer in wait.missing
    if call.operation.name in ("Gather", "Reduce"):
        return call.peer == call.rank
    return call.operation.name != "Scan"
