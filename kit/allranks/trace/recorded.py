"""What a recorded job has and a notebook's cell lacks: a start-up, an exit, and agents that can be lost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from allranks.english import label
from allranks.ranges import alike
from allranks.trace.cell import RankCell
from allranks.trace.entries import MPI_FINALIZE, MPI_INIT, Death, Exit, Join, Stop


def add_lifecycle(seen: RankCell, joins: Sequence[Join], step: Exit | None, stop: Stop | None) -> None:
    by_call: dict[str, Join] = {}
    for join in joins:
        by_call[join.call] = join.after(by_call.get(join.call))
    seen.joins, seen.exit, seen.stop = by_call, step, stop
    if joins:
        seen.host = seen.host or joins[0].host
    if stop:  # whatever died later, it was not the program that we traced
        seen.torn, seen.death = True, None
    has_run_its_hooks = seen.returned and step and step.step in ("", MPI_FINALIZE)
    if seen.death and (seen.ended or (has_run_its_hooks and not seen.death.how)):
        seen.exited, seen.death, seen.ended = seen.death, None, True


def mark_restarted(seen: RankCell, successor: Path) -> None:
    """The rank's peers went on with a later process. This one is over, whether or not its agent saw that."""
    if not (seen.death or seen.ended or seen.error or seen.stop):
        seen.death = Death(seen.now)
    seen.torn = seen.restarted = True
    seen.stop = Stop(seen.now, f"it was restarted. What it did then is not compared, and is in {successor}")


def mark_untraced(ranks: Mapping[int, RankCell]) -> None:
    """Beside ranks whose MPI calls are traced, one whose calls are not would seem to skip them all."""
    joins = {rank: seen.joins[MPI_INIT] for rank, seen in ranks.items() if MPI_INIT in seen.joins}
    untraced = [rank for rank, join in joins.items() if join.untraced]
    if len(untraced) < len(joins):
        for rank in untraced:
            ranks[rank].torn = True
            ranks[rank].stop = Stop(joins[rank].time, "its MPI calls could not be traced")


def mark_silent(ranks: Mapping[int, RankCell], size: int) -> None:
    """Mark the ranks whose trace stops well before the others'. All count their time from when they joined."""
    joined = [seen for seen in ranks.values() if seen.has_joined]
    longest = max((seen.now - seen.origin for seen in joined), default=0)
    margin = 8 + size / 100  # agents write, and a reader reads, one after the other
    for seen in joined:
        behind = (longest - (seen.now - seen.origin)) / 1e9
        if behind >= margin and not (seen.ended or seen.death or seen.torn):
            seen.torn, seen.seconds_behind = True, behind


def gaps(ranks: Mapping[int, RankCell]) -> Iterator[str]:
    reasons = {rank: seen.stop.reason for rank, seen in ranks.items() if seen.stop}
    for same in alike(reasons):
        yield f"The trace of {label(same)} stops early, because {reasons[same[0]]}."
    if silent := {rank: seen.seconds_behind for rank, seen in ranks.items() if seen.seconds_behind}:
        yield (
            f"The trace of {label(silent)} stops {min(silent.values()):.0f} s before the others'. Its host may have "
            "failed, it may have been killed together with its agent, or it could no longer write to the folder."
        )
