"""What a recorded job has and a notebook's cell lacks: a start-up, an exit, and agents that can be lost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from allranks.english import label
from allranks.ranges import alike
from allranks.trace.cell import RankCell, have_common_start
from allranks.trace.entries.process import MPI_FINALIZE, Death, Exit, Stop
from allranks.trace.entries.startup import MPI_INIT, Join
from allranks.trace.reading.origins import share_origin
from allranks.trace.snapshots import Schedule

_UPLOAD_SECONDS = 15.0  # that a slow store may take for a snapshot
_SAME_MOMENT_SECONDS = 2.0  # by which snapshots may differ that were due together


def add(seen: RankCell, joins: Sequence[Join], step: Exit | None, stop: Stop | None) -> None:
    """Give a rank its joins, the step that it has reached on its way out, and the early end of its trace."""
    by_call: dict[str, Join] = {}
    for join in joins:
        by_call[join.call] = join.after(by_call.get(join.call))
    seen.joins, seen.exit, seen.stop = by_call, step, stop
    if joins and not seen.host:
        seen.host = joins[0].host
    if stop:  # whatever died later, it was not the program that we traced
        seen.torn, seen.death = True, None
    if seen.death and _is_ordinary_exit(seen, seen.death):
        seen.exited = seen.death
        seen.death, seen.ended = None, True


def _is_ordinary_exit(seen: RankCell, death: Death) -> bool:
    """Whether the process had done its work when it ended."""
    if seen.ended:
        return True
    if not seen.returned or not seen.exit:
        return False
    has_run_its_hooks = seen.exit.step in ("", MPI_FINALIZE)
    return has_run_its_hooks and not death.how


def mark_restarted(seen: RankCell, successor: str) -> None:
    """Mark a rank whose peers went on with a later process, of which the trace is in the folder `successor`."""
    has_known_end = seen.death or seen.ended or seen.error or seen.stop
    if not has_known_end:  # it is over, though its agent did not see that
        seen.death = Death(seen.now)
    seen.torn = seen.restarted = True
    seen.stop = Stop(seen.now, f"it was restarted. What it did then is not compared, and is in {successor}")


def mark_untraced(ranks: Mapping[int, RankCell]) -> None:
    """Mark the ranks whose MPI calls are not traced. Beside ranks whose calls are, they would seem to skip them all."""
    joins = {rank: seen.joins[MPI_INIT] for rank, seen in ranks.items() if MPI_INIT in seen.joins}
    if all(join.untraced for join in joins.values()):
        return
    for rank, join in joins.items():
        if join.untraced:
            ranks[rank].torn = True
            ranks[rank].stop = Stop(join.time, "its MPI calls could not be traced")


def mark_silent(ranks: Mapping[int, RankCell], size: int, schedules: Mapping[int, Schedule | None]) -> None:
    """Mark the ranks whose trace stops well before the others'. All count their time from when they joined.

    `schedules` says for each rank whose trace is a snapshot when its next was due.
    """
    joined = [seen for seen in ranks.values() if seen.has_joined]
    if not share_origin(joined):
        return
    longest = max((seen.now - seen.origin for seen in joined), default=0)
    margin = 8 + size / 100  # agents write, and a reader reads, one after the other
    for seen in joined:
        if seen.ended or seen.death or seen.torn:
            continue
        behind = (longest - (seen.now - seen.origin)) / 1e9
        schedule = schedules[seen.rank]
        overdue = behind
        if schedule:
            overdue -= schedule.next_in + _UPLOAD_SECONDS
        if overdue >= margin:
            seen.torn, seen.seconds_behind = True, behind
        elif schedule and not schedule.is_still and behind >= _SAME_MOMENT_SECONDS:
            seen.torn = seen.is_outdated = True


def gaps(ranks: Mapping[int, RankCell]) -> Iterator[str]:
    """Yield a sentence for each set of ranks whose trace stops early, or begins at another point."""
    if not have_common_start(ranks.values()):
        yield (
            "The ranks may have called allranks.record() after different numbers of calls, so that theirs cannot be "
            "paired. Call it before the first collective, and before MPI starts."
        )
    reasons, silent = {}, {}
    for rank, seen in ranks.items():
        if seen.stop:
            reasons[rank] = seen.stop.reason
        if seen.seconds_behind:
            silent[rank] = seen.seconds_behind
    for same in alike(reasons):
        yield f"The trace of {label(same)} stops early, because {reasons[same[0]]}."
    if outdated := [rank for rank, seen in ranks.items() if seen.is_outdated]:
        yield (
            f"The trace of {label(outdated)} is older than the others', since a bucket gets that of a busy rank "
            "once a minute. If the job still runs, look again in a minute."
        )
    if silent:
        yield (
            f"The trace of {label(silent)} stops {min(silent.values()):.0f} s before the others'. Its host may have "
            "failed, it may have been killed together with its agent, or it could no longer write to the folder."
        )
