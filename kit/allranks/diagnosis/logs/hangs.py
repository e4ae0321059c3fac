"""Whether the calls that are open at the end of a log show a hang.

A healthy job spends much of its time with some ranks inside a call and others on their way to it, so its log may stop
there too. Open calls are a finding only if they can never complete, or if the log shows that the job went no further.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.waiting.waits import Wait
from allranks.english import label
from allranks.runtimes.calls import MayLeave, who_may_leave
from allranks.runtimes.messages import Role
from allranks.trace.logged import Log, LoggedCall, LoggedCalls
from allranks.trace.records import Kind

_MAX_BUFFERED_ITEMS = 16_384  # a larger send waits for its receiver, in the default settings of common MPIs
_MIN_HISTORY = 4  # calls; after fewer, any call may seem new
_STRAY_CALLS = 2  # launchers merge stdout and stderr out of order


def are_waits_undecided(evidence: Evidence) -> bool:
    """Whether a log ends in calls that a healthy job could be in too. Then the rules on calls prove nothing."""
    log = evidence.cell.log
    if log is None or not evidence.graph.all:
        return False
    if has_faulty_calls(evidence, log):
        return False
    if sign_of_a_cut(evidence, log):
        return True
    if _went_no_further(evidence, log):
        return False
    return not any(_can_never_complete(deadlock.waits, log.calls) for deadlock in evidence.graph.deadlocks)


def has_faulty_calls(evidence: Evidence, log: Log) -> bool:
    """Whether calls failed or differ, which is a fault wherever the log ends."""
    if log.calls.errors:
        return True
    return any(alignment.first_unequal_call for alignment in evidence.alignments.values())


def sign_of_a_cut(evidence: Evidence, log: Log) -> str:
    """Say how the log shows that it stops before the job did, or that its waits cannot be judged."""
    for file in log.files:
        if file.damage or file.is_torn:
            return "it breaks off in the middle of a line"
    if evidence.cell.size == 1:
        return "it holds the lines of one rank only"
    if log.calls.receive_unknown:
        return "the files begin at different moments, so it is unknown which messages had been received"

    completed = set()  # the positions of collectives that some rank has left
    last_meeting = 0
    for calls in log.calls.by_rank.values():
        for call in calls:
            if call.finished:
                completed.add(call.position)
            if call.met_all_ranks:
                last_meeting = max(last_meeting, call.position)
    behind = [rank for rank in log.calls.by_rank if log.calls.reached(rank) < last_meeting]
    if behind:
        return f"the lines of {label(behind)} stop before a call that the others completed together with them"

    lacking_a_peer = {wait.rank for wait in evidence.graph.all if wait.missing}
    for wait in evidence.graph.all:
        if wait.rank in lacking_a_peer:
            continue
        if wait.call.kind != Kind.COLLECTIVE:
            return f"it ends while a message of rank {wait.rank} is on its way"
        if wait.call.seq in completed:
            return f"it ends in a call that all ranks entered and some completed, and rank {wait.rank} may only be late"
    return ""


def is_routine(calls: Sequence[LoggedCall]) -> bool:
    """Whether a rank has already completed a call like its last one."""
    *earlier, last = calls
    return any(call.signature == last.signature for call in earlier)


def _went_no_further(evidence: Evidence, log: Log) -> bool:
    """Whether the job failed or was ended. If calls go on after such a line, it belongs to an earlier attempt."""
    went_on_until: dict[int, int] = {}  # by file, the number of a line
    for calls in log.calls.by_rank.values():
        if len(calls) > _STRAY_CALLS:
            file, number, _ = calls[-_STRAY_CALLS - 1].line
            went_on_until[file] = max(number, went_on_until.get(file, 0))
    for failure in evidence.logged_failures.standing:
        if failure.role < Role.WARNING and failure.line.number >= went_on_until.get(failure.line.file, 0):
            return True
    return False


def _can_never_complete(circle: Iterable[Wait], calls: LoggedCalls) -> bool:
    """Whether a circle of waits holds even where MPI buffers messages."""
    return all(_must_wait(wait, calls) for wait in circle)


def _must_wait(wait: Wait, calls: LoggedCalls) -> bool:
    call, history = wait.call, calls.by_rank[wait.rank]
    if call.kind == Kind.RECEIVE:
        if calls.messages_counted:
            return True
        # Its message may be in the part that is cut off, unless the rank has never made such a call.
        return len(history) > _MIN_HISTORY and not is_routine(history)
    if call.kind == Kind.SEND:
        return call.count > _MAX_BUFFERED_ITEMS and not is_routine(history)
    may_leave = who_may_leave(call.operation.name)
    if may_leave is MayLeave.ROOT:
        return call.peer in wait.missing
    if may_leave is MayLeave.OTHERS:
        return call.peer == call.rank
    return may_leave is MayLeave.NOBODY
