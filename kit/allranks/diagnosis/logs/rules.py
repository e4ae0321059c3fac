"""The first failure that a log states in words. Its role decides whether it comes before what the MPI calls show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from allranks.diagnosis.causes.blocked import late_ranks
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, sides_of
from allranks.diagnosis.logs.hangs import are_waits_undecided
from allranks.diagnosis.logs.quoting import quote_failure
from allranks.diagnosis.logs.thunks import with_thunks
from allranks.diagnosis.rule import StatedFault
from allranks.runtimes.messages import Role
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.logged import LoggedFailure


@dataclass(kw_only=True)
class LoggedFault(StatedFault):
    failure: LoggedFailure


def origins(evidence: Evidence) -> Iterator[LoggedFault]:
    """Find a failure to which nothing on another rank leads, such as an exception."""
    first = evidence.logged_failures.first
    if first and first.role is Role.ORIGIN:
        yield from _as_fault(evidence, first)


def lost_ranks(evidence: Evidence) -> Iterator[LoggedFault]:
    """Find the loss of a rank that explains why others wait."""
    first = evidence.logged_failures.first
    if first is None or first.role is not Role.LOSS:
        return
    # A process that crashed by itself may be any rank, so the silent one is not to blame.
    has_crashed = first.own_doing and first.is_crash
    if first.culprits or has_crashed:
        yield from _as_fault(evidence, first)


def any_failures(evidence: Evidence) -> Iterator[LoggedFault]:
    """Find the first failure, though it may be a mere echo, or the end of a job that hung."""
    if first := evidence.logged_failures.first:
        yield from _as_fault(evidence, first)


def _as_fault(evidence: Evidence, failure: LoggedFailure) -> Iterator[LoggedFault]:
    if not failure.may_be_finding:
        return
    if failure.role is Role.ECHO:
        failure = with_thunks(failure, evidence.logged_failures.standing)
    waiters = {}
    if not are_waits_undecided(evidence):
        failure = _with_silent_rank(evidence, failure)
        waiters = evidence.graph.held_up_by(failure.culprits)
    yield LoggedFault(
        cause=failure.cause,
        failure=failure,
        culprits=tuple(sorted(failure.culprits)),
        calls=waiters,
        others=range(evidence.cell.size),  # a log tells of one job, which fails once
        site=failure.site,
    )


def _with_silent_rank(evidence: Evidence, failure: LoggedFailure) -> LoggedFailure:
    """Give an exception without a label to the one rank that the others wait for."""
    if not failure.lacks_its_rank:
        return failure
    silent: set[int] = set()
    for stall in late_ranks(evidence):
        silent.update(stall.culprits)
    if len(silent) != 1:
        return failure
    return replace(failure, culprits=frozenset(silent))


def explain(evidence: Evidence, fault: LoggedFault) -> Explanation:
    failure, log = fault.failure, evidence.cell.log
    assert log
    details = [quote_failure(log, failure), *_where_raised(failure), *failure.details]
    return Explanation(failure.headline, sides_of(fault.calls), details, failure.advice)


def _where_raised(failure: LoggedFailure) -> Iterator[str]:
    """Name the user's line in a traceback, and the function of a library that it called."""
    frames = failure.error.frames if failure.error else ()
    line = innermost_of_user(frames)
    if line is None:
        return
    words = f"Raised at {line}"
    if callees := frames[: frames.index(line)]:
        words += f", in its call of {_callee(line, callees)}"
    if line.code:
        words += f": {line.code}"
    yield words
    if failure.role is Role.ORIGIN and not failure.site:
        yield "Different tracebacks are interleaved here, so that may be the line of another process."


def _callee(caller: Frame, callees: Sequence[Frame]) -> str:
    """Return the outermost function that the caller's code names, and so not that of a decorator."""
    for frame in reversed(callees):
        if f"{frame.function.rpartition('.')[2]}(" in caller.code:
            return frame.function
    return callees[-1].function
