"""Of all the failures in a log, pick the one that the others follow from.

When one rank fails, every other soon fails too, and writes more. So a failure's role counts before its place: the
earliest origin, or else the earliest loss of a rank, or else the earliest echo.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from allranks.diagnosis.faults import Cause
from allranks.logs.failures import Failure, Role
from allranks.logs.progress import Progress

# Launchers merge stdout and stderr out of order, so a rank's last steps may stand after its error.
_STRAY_STEPS = 2
_NEARBY_LINES = 40
_MAX_SUPPORT = 2


def standing(failures: Iterable[Failure], progress: Progress) -> list[Failure]:
    """Return the failures that count, the first cause first."""
    ordered = sorted(failures, key=lambda failure: failure.line[:2])
    ordered = _before_the_end(_not_survived(_without_echoed_losses(ordered), progress))
    certain = [failure for failure in ordered if not failure.caught]
    certain.sort(key=lambda failure: (failure.role, failure.cause is Cause.NONE, failure.vague))
    if certain and (death := _death_before(certain[0], certain)):
        certain.remove(death)
        certain.insert(0, death)
    if not certain or certain[0].role not in (Role.LOSS, Role.ECHO):
        return certain
    waiters = {failure.line.rank for failure in certain if failure.role is Role.ECHO}
    reasons = [failure for failure in ordered if failure.caught and _leads_to(failure, certain[0], waiters)]
    return reasons[-1:] + certain


def first_cause(failures: Sequence[Failure], ranks: set[int], progress: Progress) -> Failure:
    """Return the first of the standing failures, with all that the others add. `ranks` are those seen in the log."""
    first = failures[0]
    same = [failure for failure in failures if is_same(failure, first)]
    others = [failure for failure in failures if not is_same(failure, first)]
    named = set(first.culprits)
    lines = list(first.lines)
    for failure in same[1:]:
        if not failure.culprits <= named and len(lines) < len(first.lines) + _MAX_SUPPORT:
            lines.append(failure.line)
        named |= failure.culprits

    culprits = frozenset(named)
    if culprits:
        support = [other for other in others if other.role <= Role.LOSS and other.culprits == culprits][:1]
        lines += [other.line for other in support]
    elif witness := _witness(first, len(same), others):
        culprits = witness.culprits if first.cause is Cause.CRASH else _leavers(witness)
        lines += witness.lines
    merged = replace(first, culprits=culprits, lines=sorted(set(lines)))
    is_everywhere = len(culprits) > 1 and len(culprits) > max(ranks)
    if is_everywhere and (first.cause in (Cause.ERROR, Cause.RUNTIME) or first.may_echo):
        return _without_blame(merged)
    if first.may_echo and first.cause is Cause.CRASH and not progress.ran_before(first.line):
        return _without_blame(merged)  # the last lines of a failed JAX job are the aborts of the innocent
    if not culprits and len(same) > 1 and first.cause is Cause.ERROR:
        return replace(merged, summary=first.summary.replace("{ranks}", "several processes"))
    return merged


def _without_blame(failure: Failure) -> Failure:
    return replace(failure, summary=failure.headline, culprits=frozenset())


def _not_survived(failures: list[Failure], progress: Progress) -> list[Failure]:
    """Leave out what the job outlived. This goes backwards, since a later failure confirms an earlier one."""
    first_endings = {failure.line.file: failure for failure in reversed(failures) if failure.ends_job}
    kept: list[Failure] = []
    failed_later: set[int | None] = set()  # None for a process without a rank
    leavers: set[int] = set()  # those that leave later, for no reason seen so far
    for failure in reversed(failures):
        if failure.is_exception and not failure.caught and leavers & (failure.culprits or leavers):
            # Any number of steps may follow it, since Python writes out a buffered stdout when it exits.
            leavers -= failure.culprits or set(leavers)
        elif _was_outlived(failure, progress, failed_later, first_endings.get(failure.line.file)):
            continue
        kept.append(failure)
        if not failure.caught and failure.role < Role.ENDING:
            failed_later.update(failure.culprits or [failure.line.rank])
            leavers |= _leavers(failure)
    return kept[::-1]


def _was_outlived(failure: Failure, progress: Progress, failed_later: set[int | None], ending: Failure | None) -> bool:
    """The more certain it is that the job failed, the more steps it takes to show that it went on."""
    line = failure.line
    job_went_on = progress.steps_after(line, of_any_writer=True) > _STRAY_STEPS
    if ending and ending.line < line and _follows_from(failure, ending) and job_went_on:
        return True  # the job was requeued
    if _is_beyond_recovery(failure):
        return False
    # Often only one rank prints its steps, and it would soon stand still if another's runtime had failed.
    is_of_runtime = failure.cause is Cause.RUNTIME or failure.role is Role.WARNING
    if is_of_runtime and job_went_on and line.rank not in failed_later:
        return True
    steps = progress.steps_after(line, of_any_writer=not line.label or failure.ends_job)
    if failed_later or failure.role is Role.ENDING:
        return steps > _STRAY_STEPS
    # Without labels, one more step may be that of a peer which has yet to notice.
    return steps > (0 if line.label else 1)


def _death_before(exception: Failure, failures: Sequence[Failure]) -> Failure | None:
    """Return the death of another process before an exception. Losing a peer can raise an exception of any type."""
    if not exception.is_exception:
        return None
    deaths = [
        failure
        for failure in failures
        if (failure.role, failure.cause) == (Role.LOSS, Cause.CRASH) and not failure.may_echo and not failure.vague
    ]
    if any(death.culprits & exception.culprits for death in deaths):
        return None
    for death in deaths:
        is_earlier = death.line.file == exception.line.file and death.line.number < exception.line.number
        # Without ranks, the silent or killed process may be the one that raised, with its lines shown late.
        is_another = death.own_doing or bool(death.culprits and exception.culprits)
        if is_earlier and is_another:
            return death
    return None


def _is_beyond_recovery(failure: Failure) -> bool:
    """A process that has died stays dead, whatever its peers go on to print."""
    return failure.role <= Role.LOSS and (failure.cause is Cause.CRASH or failure.leaver is not None)


def _before_the_end(failures: list[Failure]) -> list[Failure]:
    """Leave out what follows once the job is being ended. A launcher may state its reason only afterwards."""
    kept = []
    ended: dict[int, Failure] = {}  # by file
    for failure in failures:
        ending = ended.get(failure.line.file)
        if ending is None or not _follows_from(failure, ending):
            kept.append(failure)
        if failure.ends_job and (ending is None or ending.cause is Cause.NONE):
            ended[failure.line.file] = failure
    return kept


def _follows_from(failure: Failure, ending: Failure) -> bool:
    if failure.role is Role.ENDING:
        return False
    if failure.role is Role.ORIGIN and failure.cause is Cause.CRASH:
        return False  # Slurm tells of memory and nodes last of all
    if failure.role is Role.ORIGIN or failure.own_doing:
        return ending.cause is not Cause.NONE  # a cancellation without a reason may be its effect
    return True


def _without_echoed_losses(failures: list[Failure]) -> list[Failure]:
    """A rank that waited for a peer, or lost one, is not to blame for going down afterwards."""
    kept = []
    waiters: set[int | None] = set()  # None for one without a label
    for failure in failures:
        if failure.role is Role.ECHO:
            waiters.add(failure.line.rank)
        if failure.role is Role.LOSS:
            if failure.may_echo and waiters and (None in waiters or not failure.culprits):
                continue
            if failure.culprits and failure.culprits <= waiters:
                continue
            failure = replace(failure, culprits=failure.culprits - waiters)
        kept.append(failure)
    return kept


def _leads_to(caught: Failure, later: Failure, waiters: set[int | None]) -> bool:
    """Whether an exception that the program printed is the reason for a later failure."""
    if caught.role is not Role.ORIGIN or caught.line[:2] > later.line[:2]:
        return False
    is_nearby = caught.line.file == later.line.file and later.line.number - caught.line.number <= _NEARBY_LINES
    if not caught.culprits:
        return is_nearby and (later.cause is Cause.ERROR or later.leaver is not None)
    if later.role is Role.ECHO:
        return is_nearby and later.line.rank is not None and caught.line.rank not in waiters
    return caught.culprits <= later.culprits | _leavers(later) and (is_nearby or later.cause is not Cause.CRASH)


def is_same(failure: Failure, first: Failure) -> bool:
    if failure.site or first.site:  # an exception's message may hold a rank's own values
        return failure.site == first.site and failure.summary.split(":")[0] == first.summary.split(":")[0]
    return (failure.role, failure.summary) == (first.role, first.summary)


def _witness(failure: Failure, count: int, others: Sequence[Failure]) -> Failure | None:
    """Return a failure that gives the rank of one that has none, and that was seen `count` times."""
    if failure.role > Role.LOSS:
        return None
    losses = [other for other in others if other.role is Role.LOSS]
    if failure.cause is Cause.CRASH:
        return next((loss for loss in losses if loss.cause is Cause.CRASH and loss.culprits), None)
    exceptions = count + sum(other.is_exception for other in others)
    leavers = {rank for loss in losses for rank in _leavers(loss)}
    if failure.cause is Cause.ERROR and exceptions == 1 and len(leavers) == 1:
        return next(loss for loss in losses if _leavers(loss))
    return None


def _leavers(failure: Failure) -> frozenset[int]:
    """Return the ranks that, by this failure, left their program of their own accord."""
    if failure.leaver is not None:
        return frozenset([failure.leaver])
    if failure.role is Role.LOSS and failure.cause is Cause.ERROR:
        return failure.culprits
    return frozenset()
