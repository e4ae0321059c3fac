"""Decide which of a log's failures count, and put them in the order of cause and effect.

When one rank fails, every other soon fails too, and writes more. So a failure's role counts before its place: the
earliest origin, or else the earliest loss of a rank, or else the earliest echo.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from allranks.runtimes.messages import WAIT_KEYWORDS, Role
from allranks.trace.cause import Cause
from allranks.trace.logged import STRAY_STEPS, LoggedFailure, LoggedSteps

_NEARBY_LINES = 40

_Writers = set[int | None]  # ranks, and None for a process without a label


def standing(failures: Iterable[LoggedFailure], steps: LoggedSteps) -> list[LoggedFailure]:
    """Return the failures that count, the first cause first."""
    ordered = sorted(failures, key=lambda failure: failure.line.place)
    ordered = _without_echoed_losses(ordered, steps)
    ordered = _not_outlived(ordered, steps)
    ordered = _before_the_end(ordered)
    ordered = _without_echoes_of_interrupts(ordered)

    certain = [failure for failure in ordered if not failure.caught]
    certain.sort(key=lambda failure: (failure.role, not failure.may_be_finding, failure.vague))
    if not certain:
        return []
    if death := _death_before(certain[0], certain):
        certain.remove(death)
        certain.insert(0, death)
    if certain[0].role not in (Role.LOSS, Role.ECHO):
        return certain

    waiters = {failure.line.rank for failure in certain if failure.role is Role.ECHO}
    for failure in reversed(ordered):
        if failure.caught and _leads_to(failure, certain[0], waiters):
            return [failure, *certain]
    return certain


def _without_echoed_losses(failures: list[LoggedFailure], steps: LoggedSteps) -> list[LoggedFailure]:
    """Take the blame off ranks that went down after they had waited for a peer, or lost one."""
    kept: list[LoggedFailure] = []
    ever_waited: _Writers = set()
    still_waiting: _Writers = set()
    last_echo = 0  # its index in `kept`
    for failure in failures:
        if failure.role is Role.ECHO:
            last_echo = len(kept)
            ever_waited.add(failure.line.rank)
            if steps.after(failure.line, of_any_writer=False) <= STRAY_STEPS:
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


def _is_loss_of(waiters: _Writers, loss: LoggedFailure) -> bool:
    if not waiters:
        return False
    if not loss.culprits:
        return loss.may_echo
    if loss.may_echo and None in waiters:
        return True
    return loss.culprits <= waiters


def _not_outlived(failures: list[LoggedFailure], steps: LoggedSteps) -> list[LoggedFailure]:
    """Leave out what the job outlived. This goes backwards, since a later failure confirms an earlier one."""
    first_endings = {failure.line.file: failure for failure in reversed(failures) if failure.ends_job}
    kept: list[LoggedFailure] = []
    failed_later: _Writers = set()
    leavers: set[int] = set()  # those that leave later, for no reason seen so far
    for failure in reversed(failures):
        if explained := _leavers_explained_by(failure, leavers):
            # Any number of steps may follow it, since Python writes out a buffered stdout when it exits.
            leavers -= explained
        elif _was_outlived(failure, steps, failed_later, first_endings.get(failure.line.file)):
            continue
        kept.append(failure)
        if not failure.caught and failure.role < Role.ENDING:
            failed_later.update(failure.culprits or [failure.line.rank])
            leavers |= failure.leavers
    return kept[::-1]


def _leavers_explained_by(failure: LoggedFailure, leavers: set[int]) -> set[int]:
    """Return the ranks that may have left because of this exception. Without a label, it may be anybody's."""
    if failure.caught or not failure.is_exception:
        return set()
    if failure.culprits:
        return leavers & failure.culprits
    return set(leavers)


def _was_outlived(
    failure: LoggedFailure, steps: LoggedSteps, failed_later: _Writers, ending: LoggedFailure | None
) -> bool:
    """Whether the job went on after a failure. The more certain it is that it failed, the more steps that takes."""
    line = failure.line
    job_went_on = steps.went_on_after(line)
    if job_went_on and _is_effect_of(ending, failure):
        return True  # the job was requeued
    if failure.lasts or _is_beyond_recovery(failure):
        return False
    # Often only one rank prints its steps, and it would soon stand still if another's runtime had failed.
    is_of_runtime = failure.cause == Cause.RUNTIME or failure.role is Role.WARNING
    if is_of_runtime and job_went_on and line.rank not in failed_later:
        return True

    later_steps = steps.after(line, of_any_writer=failure.ends_job or not line.label)
    if failed_later or failure.role is Role.ENDING:
        return later_steps > STRAY_STEPS
    if line.label:
        return later_steps > 0
    return later_steps > 1  # one more step may be that of a peer which has yet to notice


def _is_beyond_recovery(failure: LoggedFailure) -> bool:
    """Whether a process has died or left. It stays gone, whatever its peers go on to print."""
    if failure.role > Role.LOSS:
        return False
    return failure.is_crash or failure.leaver is not None


def _before_the_end(failures: list[LoggedFailure]) -> list[LoggedFailure]:
    """Leave out what follows once the job is being ended. A launcher may state its reason only afterwards."""
    kept = []
    endings: dict[int, LoggedFailure] = {}  # by file
    for failure in failures:
        ending = endings.get(failure.line.file)
        if ending is None or not _follows_from(ending, failure):
            kept.append(failure)
        has_reason = ending is not None and ending.may_be_finding
        if failure.ends_job and not has_reason:
            endings[failure.line.file] = failure
    return kept


def _without_echoes_of_interrupts(failures: list[LoggedFailure]) -> list[LoggedFailure]:
    """Leave out what ranks write into files of their own when Ctrl-C has ended a peer, however healthy the job was."""
    interrupts = [failure.line for failure in failures if failure.is_interrupt]
    files, ranks = {line.file for line in interrupts}, {line.rank for line in interrupts}
    kept = []
    for failure in failures:
        has_interrupt_elsewhere = len(files) > 1 or (bool(files) and failure.line.file not in files)
        if not (has_interrupt_elsewhere and _follows_exit_of(ranks, failure)):
            kept.append(failure)
    return kept


def _follows_exit_of(ranks: _Writers, failure: LoggedFailure) -> bool:
    if failure.role is Role.ECHO:
        return not any(words in failure.line.text for words in WAIT_KEYWORDS)  # XLA may have waited long before
    if failure.role is not Role.LOSS or failure.own_doing:
        return False
    if failure.is_crash and failure.culprits and failure.culprits <= ranks:
        return True
    return failure.at_exit or failure.may_echo


def _is_effect_of(ending: LoggedFailure | None, failure: LoggedFailure) -> bool:
    if ending is None:
        return False
    return ending.line < failure.line and _follows_from(ending, failure)


def _follows_from(ending: LoggedFailure, later: LoggedFailure) -> bool:
    """Whether the end of the job explains a failure that comes after it."""
    if later.role is Role.ENDING:
        return False
    if later.role is Role.ORIGIN and later.is_crash:
        return False  # Slurm tells of memory and nodes last of all
    if later.role is Role.ORIGIN or later.own_doing:
        return ending.may_be_finding  # a cancellation without a reason may be its effect
    return True


def _death_before(exception: LoggedFailure, failures: Sequence[LoggedFailure]) -> LoggedFailure | None:
    """Return the death of another process before an exception. Losing a peer can raise an exception of any type."""
    if not exception.is_exception:
        return None
    deaths = [failure for failure in failures if _is_certain_death(failure)]
    if any(death.culprits & exception.culprits for death in deaths):
        return None
    for death in deaths:
        if death.line.file != exception.line.file or death.line.number >= exception.line.number:
            continue
        if death.own_doing:
            return death
        # Without ranks, the silent or killed process may be the one that raised, with its lines shown late.
        if death.culprits and exception.culprits:
            return death
    return None


def _is_certain_death(failure: LoggedFailure) -> bool:
    if failure.may_echo or failure.vague:
        return False
    return failure.role is Role.LOSS and failure.is_crash


def _leads_to(caught: LoggedFailure, later: LoggedFailure, waiters: _Writers) -> bool:
    """Whether an exception that the program printed is the reason for a later failure."""
    if caught.role is not Role.ORIGIN or caught.line.place > later.line.place:
        return False
    distance = later.line.number - caught.line.number
    is_nearby = caught.line.file == later.line.file and distance <= _NEARBY_LINES
    if not caught.culprits:
        has_left = later.is_error or later.leaver is not None
        return is_nearby and has_left
    if later.role is Role.ECHO:
        if later.line.rank is None or caught.line.rank in waiters:
            return False
        return is_nearby
    if later.is_crash and not is_nearby:
        return False
    return caught.culprits <= later.culprits | later.leavers
