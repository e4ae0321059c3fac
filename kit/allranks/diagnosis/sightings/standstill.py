"""Tell ranks that stand still from a healthy job that merely looks so.

A finding needs ranks that stayed in one wait for all of the watch. If the others may be communicating, that wait may
be an ordinary one. So too if they compute, since no watch is long enough to tell a long step from an endless one.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from allranks.english import subject
from allranks.trace.sightings import Sightings, ThreadState

_COMMUNICATING = {ThreadState.COLLECTIVE, ThreadState.MESSAGE, ThreadState.STARTING, ThreadState.EXITING}


class Inconclusive(NamedTuple):
    """Why the stacks may be those of a healthy job."""

    note: str
    loose_end: str = ""  # completes "no finding, but ..."


@dataclass(frozen=True)
class Standstill:
    job: Sightings
    waiting: list[int]  # the ranks that stayed in one wait
    others: list[int]  # the rest of those whose stack was read


def standstill_of(job: Sightings) -> Standstill | Inconclusive:
    """Return who waits and who does not, or else why that shows nothing."""
    if ended := [rank for rank, seen in job.ranks.items() if seen.ended]:
        who = subject(ended, "has", "have").capitalize()
        return Inconclusive(f"{who} just ended, so the job is changing. Peek again if it goes on.")

    waiting = [rank for rank, seen in job.ranks.items() if seen.stayed_in_a_wait]
    others = sorted(job.places.keys() - set(waiting))
    if not waiting:
        return _nobody_waits(job)
    standstill = Standstill(job, waiting, others)
    for check in (_unseen_loop, _others_communicate, _others_work, _others_compute):
        if inconclusive := check(standstill):
            return inconclusive
    return standstill


def _nobody_waits(job: Sightings) -> Inconclusive:
    if spinning := _may_spin(job, job.ranks):
        loose_end = _computes_or_waits(spinning)
        if in_host_code := [rank for rank, place in job.places.items() if place.state is ThreadState.HOST]:
            loose_end += f", while {subject(in_host_code, 'is', 'are')} in host code"
        return Inconclusive(_looks_alike(spinning), loose_end)
    if all(seen.moved for seen in job.ranks.values()):
        return Inconclusive("The ranks move, and none stays in one wait. A loop that never ends would look the same.")
    return Inconclusive(
        f"No rank stayed in a wait for another. {job.seconds:.0f} s of stacks cannot tell whether those that stay at "
        "one line are slow or stuck."
    )


def _unseen_loop(standstill: Standstill) -> Inconclusive | None:
    """Ranks that seem to wait may pass through their call again and again, if they have anybody to do so with."""
    job, others = standstill.job, standstill.others
    looping = [rank for rank in standstill.waiting if job.ranks[rank].may_loop]
    if not looping or len(looping) + len(others) + len(job.unseen) < 2:
        return None
    if not all(job.ranks[rank].ran for rank in others):
        return None
    return Inconclusive(
        f"{subject(looping, 'was', 'were').capitalize()} in the same call in every sample, in a loop whose passes "
        "cannot be counted from outside. That may be one call that is stuck, or many that complete.",
        f"{subject(looping, 'was', 'were')} in one call whenever seen",
    )


def _others_communicate(standstill: Standstill) -> Inconclusive | None:
    job = standstill.job
    moving = [rank for rank in standstill.others if job.ranks[rank].moved]
    signs = set(_COMMUNICATING)
    if len(moving) > 1:  # whether a compiled program communicates is not seen, but it cannot do so alone
        signs |= {ThreadState.DEVICE, ThreadState.POLLING}
    communicating = [rank for rank in moving if job.ranks[rank].passed & signs]
    if not communicating:
        return None
    return Inconclusive(
        f"{subject(standstill.waiting, 'was', 'were').capitalize()} in one wait for {job.seconds:.0f} s, but "
        f"{subject(communicating, 'seems', 'seem')} to go on communicating. Stacks cannot tell an idle rank from a "
        "stuck one."
    )


def _others_work(standstill: Standstill) -> Inconclusive | None:
    """Ranks may well wait for a result or for the end, while all the others are at work."""
    job, waiting, others = standstill.job, standstill.waiting, standstill.others
    if not others or _may_spin(job, others):
        return None
    for rank in others:
        seen = job.ranks[rank]
        if not seen.busy or seen.passed == {ThreadState.COMPILING}:
            return None
    for rank in waiting:
        if job.places[rank].state not in (ThreadState.MESSAGE, ThreadState.EXITING):
            return None
    return Inconclusive(
        f"{subject(waiting, 'waits', 'wait').capitalize()} for a message or to exit, while "
        f"{subject(others, 'computes', 'compute')}. That is usual, but {job.seconds:.0f} s of stacks cannot tell slow "
        "from stuck."
    )


def _others_compute(standstill: Standstill) -> Inconclusive | None:
    job = standstill.job
    computing = [rank for rank in standstill.others if job.ranks[rank].computes]
    if not computing:
        return None
    waits = subject(standstill.waiting, "waits", "wait")
    if spinning := _may_spin(job, computing):
        return Inconclusive(_looks_alike(spinning), f"{waits} while {_computes_or_waits(spinning)}")
    work = "computing"
    if all(ThreadState.COMPILING in job.ranks[rank].passed for rank in computing):
        work = "tracing or compiling"
    return Inconclusive(
        f"{subject(computing, 'uses', 'use').capitalize()} the CPU, and {job.seconds:.0f} s of stacks cannot tell a "
        "long step from a loop that never ends. Peek again later: if nothing has changed, look at the line below.",
        f"{waits} while {subject(computing, 'is', 'are')} still {work}",
    )


def _may_spin(job: Sightings, ranks: Collection[int]) -> list[int]:
    return [rank for rank in ranks if job.ranks[rank].may_spin]


def _computes_or_waits(ranks: Collection[int]) -> str:
    return f"{subject(ranks, 'computes or waits', 'compute or wait')} in a compiled program"


def _looks_alike(ranks: Collection[int]) -> str:
    return (
        f"{subject(ranks, 'uses', 'use').capitalize()} the CPU, but MPI does so too while it waits: from outside, "
        "computing and waiting look alike. Peek again later. If nothing has changed, look at the lines below, first "
        "at any that is in host code."
    )
