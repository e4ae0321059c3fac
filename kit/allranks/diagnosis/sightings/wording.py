"""Words that the findings and the notes on stacks share."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.faults import Doing, Side
from allranks.diagnosis.forks import Callers, compare_stacks
from allranks.diagnosis.grouping import variants
from allranks.diagnosis.state.stacks import native_stack_lines
from allranks.english import label, subject
from allranks.trace.cell import Cell
from allranks.trace.sightings import Sighting, Sightings
from allranks.trace.stacks import telling_frames

MOST_ROWS = 12
RECORD = "`allranks record` on the next run"


def sides_seen(job: Sightings) -> list[Side]:
    """Group the ranks by what they did and where. Small groups lead."""
    doings = {}
    for rank, seen in job.ranks.items():
        line = seen.place.line if seen.place else None
        doings[rank] = Doing(_describe(seen), frame=line)
    sides = [Side(ranks, *doing) for ranks, doing in variants(doings, lambda doing: (doing.what, str(doing.frame)))]
    sides.sort(key=lambda side: len(side.ranks))
    if job.unseen:
        sides.append(Side(tuple(sorted(job.unseen)), "no stack" if job.dumps else "not found"))
    return sides


def callers_seen(cell: Cell, job: Sightings) -> Callers | None:
    """Compare the stacks of the ranks that have any frames."""
    stacks = {rank: place.frames for rank, place in job.places.items() if telling_frames(place.frames)}
    if not stacks:
        return None
    return compare_stacks(stacks, cell.tables.sources)


def _describe(seen: Sighting) -> str:
    if seen.stopped:
        return "stopped"
    if seen.ended:
        return "ended"
    if seen.place is None:
        return "its stack cannot be read"
    if not seen.moved:
        return seen.place.what
    if seen.place.guessed:
        return "moving"
    return f"moving, mostly {seen.place.what}"


def with_peek_again(job: Sightings, advice: str) -> str:
    if job.dumps:
        return advice
    return f"{advice} Peek again later: if the ranks have moved on, it was only slow."


def slow_or_stuck(job: Sightings) -> str:
    if job.dumps == 1:
        return "One stack of each rank cannot tell slow from stuck. This assumes that the job stood still."
    if job.dumps:
        return f"The last {job.dumps} stacks of each rank are the same. They cannot tell slow from stuck beyond that."
    return f"The wait lasted for all {job.seconds:.0f} s of the watch. Stacks cannot tell slow from stuck beyond that."


def initialize_arguments(job: Sightings) -> Iterator[str]:
    """Say what the ranks passed to jax.distributed.initialize."""
    starts = {rank: seen.start for rank, seen in job.ranks.items() if seen.start}
    for ranks, start in variants(starts, lambda start: (start.coordinator, start.size))[:MOST_ROWS]:
        who = subject(ranks, "expects", "expect").capitalize()
        yield f"{who} {start.size} processes, and the coordinator at {start.coordinator}."
    for ranks, start in variants(starts, lambda start: start.rank)[:MOST_ROWS]:
        if len(ranks) > 1:
            yield f"{label(ranks).capitalize()} claim the same process_id, {start.rank}."


def native_stacks(job: Sightings) -> list[str]:
    return native_stack_lines({rank: place.native for rank, place in job.places.items()})
