"""The verdict that stacks can support.

Every finding but that of a stopped rank needs ranks that stayed in one wait for all of the watch. The other ranks
then tell which it is. If they may be communicating, the wait may be an ordinary one, and there is only a note. So too
if they compute, since no watch is long enough to tell a long step from one that never ends.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection
from typing import NamedTuple

from allranks.diagnosis.faults import Cause, Explanation, minority
from allranks.diagnosis.findings import Finding
from allranks.diagnosis.pairing.alignment import locate
from allranks.diagnosis.state.stacks import merge_stacks
from allranks.ranges import alike
from allranks.readers.stacks import wording
from allranks.readers.stacks.numbering import Job
from allranks.readers.stacks.sightings import Doing, Place, Sighting
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame


class Outcome(NamedTuple):
    finding: Finding | None = None
    notes: tuple[str, ...] = ()
    loose_end: str = ""  # completes "no finding, but ..."
    may_pass: bool = False  # a longer watch may see the wait end


def judge(job: Job, cell: Cell, *, everywhere: bool) -> Outcome:
    def ranks_that(test: Callable[[Sighting], object]) -> list[int]:
        return [rank for rank, seen in job.ranks.items() if test(seen)]

    places = {rank: seen.place for rank, seen in job.ranks.items() if seen.place}
    waiting = ranks_that(lambda seen: seen.place and seen.place.doing.is_wait and not seen.moved)
    others = [rank for rank in places if rank not in waiting]

    if stopped := ranks_that(lambda seen: seen.stopped):
        return Outcome(_finding(cell, places, Cause.RUNTIME, stopped, wording.stopped(job, stopped)))
    if ended := ranks_that(lambda seen: seen.ended):
        return Outcome(notes=(wording.ended(ended), wording.overview(job)))
    if not waiting:
        return Outcome(notes=(wording.nobody_waits(job), wording.overview(job)))
    if doubt := _doubt(job, waiting, others):
        return Outcome(notes=(doubt, wording.overview(job)))
    if computing := [rank for rank in others if job.ranks[rank].computes]:
        loose_end = wording.waits_for_work(job, waiting, computing)
        return Outcome(notes=(wording.long_or_endless(job, computing), wording.overview(job)), loose_end=loose_end)

    on_accelerators = ranks_that(lambda seen: seen.awaits_accelerator)
    if compiling := [rank for rank in others if places[rank].doing is Doing.COMPILING]:
        finding = _finding(cell, places, Cause.COMPILE, compiling, wording.compiling(job, compiling, waiting))
    elif others:
        finding = _finding(cell, places, Cause.BLOCKED, others, wording.blocked(job, others, waiting))
    elif everywhere and job.unseen and len(places) == len(job.ranks):
        return Outcome(_finding(cell, places, Cause.ABSENT, job.unseen, wording.gone(job, waiting)))
    else:
        finding = _all_wait(job, cell, places)
        if finding.cause is Cause.RUNTIME and on_accelerators == waiting:
            notes = (wording.accelerators_work_or_wait(job), wording.overview(job))
            return Outcome(notes=notes, loose_end=wording.waits_for_accelerators(waiting))
    return Outcome(finding, may_pass=bool(on_accelerators or ranks_that(lambda seen: seen.may_go_on)))


def _doubt(job: Job, waiting: Collection[int], others: Collection[int]) -> str:
    """Why a healthy job could look like this one."""
    looping = [rank for rank in waiting if job.ranks[rank].may_loop]
    has_partner = len(looping) + len(others) + len(job.unseen) > 1
    if looping and has_partner and all(job.ranks[rank].ran for rank in others):
        return wording.may_loop(looping)
    moving = {rank: job.ranks[rank].passed for rank in others if job.ranks[rank].moved}
    # Whether a compiled program communicates is not seen, but it cannot do so alone.
    signs = {Doing.COLLECTIVE, Doing.MESSAGE, Doing.STARTING, Doing.EXITING}
    if len(moving) > 1:
        signs |= {Doing.DEVICE, Doing.POLLING}
    if communicating := [rank for rank, passed in moving.items() if passed & signs]:
        return wording.others_communicate(job, waiting, communicating)
    kinds = {place.doing for rank in waiting if (place := job.ranks[rank].place)}
    is_working = [job.ranks[rank].busy and job.ranks[rank].passed != {Doing.COMPILING} for rank in others]
    if others and all(is_working) and kinds <= {Doing.MESSAGE, Doing.EXITING}:
        return wording.others_work(job, waiting, others)
    return ""


def _all_wait(job: Job, cell: Cell, places: dict[int, Place]) -> Finding:
    def statements(place: Place) -> object:
        if place.doing in (Doing.STARTING, Doing.EXITING):
            return place.doing
        return tuple((frame.file, locate(cell, frame).line) for frame in place.frames if frame.user)

    sides = alike(places, statements)
    if len(sides) == 1:
        return _finding(cell, places, Cause.RUNTIME, (), wording.same_place(job, sides[0]))
    tracing = [rank for rank, place in places.items() if place.tracing]
    if 0 < len(tracing) < len(places):
        return _finding(cell, places, Cause.COMPILE, tracing, wording.communicates_while_tracing(job, tracing))

    inside = [side for side in sides if places[side[0]].doing is not Doing.EXITING]
    culprits = minority(sides) or (inside[0] if len(inside) == 1 else ())
    # The call to look at is the one that some ranks may pass over: that behind the most conditions.
    ranked = sorted(inside, key=lambda side: (-_conditions(cell, places[side[0]]), side[0] not in culprits))
    site = places[ranked[0][0]].line
    return _finding(cell, places, Cause.ABSENT, culprits, wording.different_places(job, sides, culprits), site)


def _conditions(cell: Cell, place: Place) -> int:
    return sum(len(locate(cell, frame).around(ast.If)) for frame in place.frames if frame.user)


def _finding(
    cell: Cell,
    places: dict[int, Place],
    cause: Cause,
    culprits: Collection[int],
    words: Explanation,
    site: Frame | None = None,
) -> Finding:
    lines = (places[rank].line for rank in (*culprits, *places) if rank in places)
    return Finding(
        **vars(words),
        cause=cause,
        culprits=tuple(sorted(culprits)),
        site=site or next(filter(None, lines), None),
        stacks=merge_stacks(cell),
    )
