"""Deaths that are no `crash`, since a scheduler, a runtime or Ray has ended the job. They are taken out of the cell."""

from __future__ import annotations

import dataclasses

from allranks.diagnosis.causes.shutdown import late_ranks, looks_stuck
from allranks.diagnosis.faults import (
    sentence,
)
from allranks.diagnosis.pairing.alignment import align
from allranks.diagnosis.state.echoes import died_of_a_peer, own_last_words
from allranks.diagnosis.state.lifecycle import (
    TOGETHER_SECONDS,
    Meeting,
    as_timed_out,
    meetings,
    seconds_into_cell,
)
from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.waiting.waits import Wait, Waits
from allranks.english import subject
from allranks.runtimes.launchers import RAY_WORKER
from allranks.trace.cell import Cell, RankCell
from allranks.trace.records import State

_HUNG_SECONDS = 5.0


def without_deaths_from_outside(cell: Cell) -> Cell:
    """The cell without its deaths, if a job that had long hung was killed as a whole. Then the hang is the finding.

    Nor is it a death that Ray ends its actors.
    """
    if _was_ended_for_a_frozen_rank(cell):
        note = "The runtime then took the frozen rank for lost, and ended the job."
    elif _was_killed_as_a_whole(cell) and _has_hung(cell):
        note = "All ranks then died together. The trace cannot tell what ended the job."
    elif _was_ended_by_ray(cell):
        return _as_ended_by_ray(cell)
    else:
        return cell
    ranks = {rank: dataclasses.replace(seen, death=None) for rank, seen in cell.ranks.items()}
    return as_timed_out(cell, ranks, note)


def _was_ended_by_ray(cell: Cell) -> bool:
    """Whether workers of Ray have died, and no call has suffered. Ray kills its actors once their work is done."""
    dead = [seen for seen in cell.ranks.values() if seen.death]
    if cell.name != RAY_WORKER or not dead:
        return False
    if not all(_died_silently(seen) or died_of_a_peer(seen) for seen in dead):
        return False
    if any((seen.events["state"] == State.FAILED).any() for seen in cell.ranks.values()):
        return False
    if meetings(cell, at_exit=False):
        return False
    return not any(wait.missing for wait in Waits(cell, align(cell)).all)


def _died_silently(seen: RankCell) -> bool:
    assert seen.death
    return not (seen.death.how or seen.death.out_of_memory or own_last_words(seen))


def _as_ended_by_ray(cell: Cell) -> Cell:
    """The cell as if the ranks that died had ended their work."""
    ranks = dict(cell.ranks)
    dead = [rank for rank, seen in ranks.items() if seen.death]
    for rank in dead:
        ranks[rank] = dataclasses.replace(ranks[rank], death=None, ended=True)
    note = (
        f"{subject(dead, 'was', 'were')} killed while no rank waited, which is how Ray ends an actor. "
        "If that came too early, Ray's own output has the reason"
    )
    return dataclasses.replace(cell, ranks=ranks, problems=(*cell.problems, sentence(note)))


def _was_ended_for_a_frozen_rank(cell: Cell) -> bool:
    """Whether a recorded rank is stopped, and all others that died did so for the loss of a peer."""
    if not cell.recorded or not any(seen.condition for seen in cell.ranks.values()):
        return False
    dead = [seen for seen in cell.ranks.values() if seen.death and not seen.condition]
    return bool(dead) and all(map(died_of_a_peer, dead))


def _was_killed_as_a_whole(cell: Cell) -> bool:
    """Whether all ranks that still ran ended together, and none in a known way."""
    times = []
    for seen in cell.ranks.values():
        if seen.ended and not seen.is_in_last_barrier:
            continue
        end = seen.death or seen.exited
        if end is None or end.how:
            return False
        times.append(seconds_into_cell(seen, end.time))
    all_are_traced = len(cell.ranks) == cell.size
    if all_are_traced and len(times) < min(2, cell.size):  # one alone may have died of anything
        return False
    if max(times, default=0) - min(times, default=0) <= TOGETHER_SECONDS:
        return True
    # Before they have joined, processes have no moment in common.
    return bool(meetings(cell, at_exit=False))


def _has_hung(cell: Cell) -> bool:
    """Whether some rank has died, and some wait had lasted unusually long by then."""
    if not any(seen.death for seen in cell.ranks.values()):
        return False
    stays: list[Wait | Meeting] = [*Waits(cell, align(cell)).all, *meetings(cell, at_exit=False).values()]
    if any(looks_stuck(cell.ranks[rank]) for rank in late_ranks(cell)):
        stays += meetings(cell, at_exit=True).values()
    limit = max(_HUNG_SECONDS, usual_wait(cell))
    if cell.timeout:
        limit = min(limit, cell.timeout)
    return any(stay.seconds >= limit for stay in stays)
