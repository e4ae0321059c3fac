"""Decide which of a log's failures count, and put them in the order of cause and effect.

When one rank fails, every other soon fails too, and writes more. So a failure's role counts before its place: the
earliest origin, or else the earliest loss of a rank, or else the earliest echo.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from allranks.diagnosis.faults import Cause
from allranks.readers.logs.failures import Failure
from allranks.readers.logs.progress import Progress
from allranks.runtimes.messages import Role

# Launchers merge stdout and stderr out of order, so a rank's last steps may stand after its error.
STRAY_STEPS = 2
_NEARBY_LINES = 40


def standing(failures: Iterable[Failure], progress: Progress) -> list[Failure]:
    """Return the failures that count, the first cause first."""
    ordered = sorted(failures, key=lambda failure: failure.line[:2])
    ordered = _without_echoed_losses(ordered, progress)
    ordered = _not_outlived(ordered, progress)
    ordered = _before_the_end(ordered)

    certain = [failure for failure in ordered if not failure.caught]
    certain.sort(key=lambda failure: (failure.role, failure.cause is Cause.NONE, failure.vague))
    if not certain:
        return []
    if death := _death_before(certain[0], certain):
        certain.remove(death)
        certain.insert(0, death)
    if certain[0].role not in (Role.LOSS, Role.ECHO):
        return certain
    waiters = {failure.line.rank for failure in certain if failure.role is Role.ECHO}
    reasons = [failure for failure in ordered if failure.caught and _leads_to(failure, certain[0], waiters)]
    return reasons[-1:] + certain


def _without_echoed_losses(failures: list[Failure], progress: Progress) -> list[Failure]:
    """A rank that waited for a peer, or lost one, is not to blame for going down afterwards."""
    kept: list[Failure] = []
    ever_waited: set[int | None] = set()  # None for a process without a label
    still_waiting: set[int | None] = set()
    last_echo = 0  # its index in `kept`
    for failure in failures:
        if failure.role is Role.ECHO:
            last_echo = len(kept)
            ever_waited.add(failure.line.rank)
            if progress.steps_after(failure.line, of_any_writer=False) <= STRAY_STEPS:
                still_waiting.add(failure.line.rank)
        if failure.role is not Role.LOSS:
            kept.append(failure)
            continue
        # Steps before an exit may come from a buffer, and so do not show that the wait had ended.
        waiters = ever_waited if failure.may_echo else still_waiting
        if _is_loss_of(waiters, failure):
            kept[last_echo] = replace(kept[last_echo], caught=False)  # whatever caught it, the process did not go on
        else:
            kept.append(replace(failure, culprits=failure.culprits - waiters))
    return kept


def _is_loss_of(waiters: set[int | None], loss: Failure) -> bool:
    if loss.may_echo and waiters and (None in waiters or not loss.culprits):
        return True
    return bool(loss.culprits) and loss.culprits <= waiters


def _not_outlived(failures: list[Failure], progress: Progress) -> list[Failure]:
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
            leavers |= failure.leavers
    return kept[::-1]


def _was_outlived(failure: Failure, progress: Progress, failed_later: set[int | None], ending: Failure | None) -> bool:
    """The more certain it is that the job failed, the more steps it takes to show that it went on."""
    line = failure.line
    job_went_on = progress.steps_after(line, of_any_writer=True) > STRAY_STEPS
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
        return steps > STRAY_STEPS
    # Without labels, one more step may be that of a peer which has yet to notice.
    return steps > (0 if line.label else 1)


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


def _leads_to(caught: Failure, later: Failure, waiters: set[int | None]) -> bool:
    """Whether an exception that the program printed is the reason for a later failure."""
    if caught.role is not Role.ORIGIN or caught.line[:2] > later.line[:2]:
        return False
    is_nearby = caught.line.file == later.line.file and later.line.number - caught.line.number <= _NEARBY_LINES
    if not caught.culprits:
        return is_nearby and (later.cause is Cause.ERROR or later.leaver is not None)
    if later.role is Role.ECHO:
        return is_nearby and later.line.rank is not None and caught.line.rank not in waiters
    return caught.culprits <= later.culprits | later.leavers and (is_nearby or later.cause is not Cause.CRASH)
