"""Find ranks that pause at different times. None is slower than the others, but each pays for all pauses."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from allranks.diagnosis.delays import spots
from allranks.diagnosis.delays.certainty import sure_share_of_pauses
from allranks.diagnosis.delays.table import Holdup, WeighedHoldup
from allranks.diagnosis.delays.workloads import Workload

_LEAST_SHARE = 0.01  # of the run
_LEAST_PAUSES = 4  # fewer are no pattern
_SHARE_OF_MOST = 0.2  # a rank that pauses less, beside the one that pauses most, takes no turns


def pauses_in_turn(peers: Sequence[Workload], late: Mapping[int, float]) -> list[WeighedHoldup]:
    """Return the holdup of these ranks, if there is one. `late` has the seconds that are put down to some already.

    Pauses that the ranks take together, as for a checkpoint, make nobody wait. So the loss is no larger than the long
    waits show.
    """
    if any(_seems_to_pause(workload) for workload in peers):
        return []
    paused = _pauses(peers)
    pausing = [workload for workload in peers if workload.rank in paused]
    pausing.sort(key=lambda workload: -paused[workload.rank])
    if len(pausing) < 2:
        return []
    total, lateness = sum(paused.values()), sum(late.values())
    # Where only late ranks pause so much, one rank's worth of their pauses is in their lateness.
    counted = max(paused.values()) - max((paused[rank] for rank in paused if rank not in late), default=0.0)
    shares_waited_for = []
    for workload in pausing:
        stalled = workload.timing.stalled * workload.scale
        if workload.rank not in late:
            stalled -= lateness - counted
        shares_waited_for.append(stalled / (total - paused[workload.rank]))
    share = min(statistics.median_low(shares_waited_for), 1.0)
    first = pausing[0]
    seconds = min(share * total - counted, first.run_seconds - lateness)
    if seconds < _LEAST_SHARE * first.run_seconds:
        return []

    compared = spots.against_usual_steps(pausing)
    gaps = max(first.timing.gaps, key=lambda gaps: gaps.seconds)
    holdup = Holdup(
        ranks={workload.rank: seconds * paused[workload.rank] / total for workload in pausing},
        peer=peers[-1].rank,
        run_seconds=first.run_seconds,
        steps=first.timing.steps,
        late_steps=min(first.timing.steps, max(2, round(share * total / first.timing.pause))),
        spots=spots.share_out(compared, seconds),
        between=(gaps.after, gaps.before),
        is_in_turn=True,
    )
    if holdup.late_steps < _LEAST_PAUSES:
        return [WeighedHoldup(holdup, 0.0)]
    return [WeighedHoldup(holdup, seconds * sure_share_of_pauses(compared, pausing))]


def _seems_to_pause(workload: Workload) -> bool:
    """Whether the host mostly runs ahead. Its usual work then shows only after each read, and looks like a pause."""
    return 2 * workload.timing.ahead > workload.timing.own


def _pauses(peers: Sequence[Workload]) -> dict[int, float]:
    """The seconds of the ranks that pause much. What one has more than any other is its lateness, and no turn."""
    paused = {workload.rank: workload.timing.paused * workload.scale for workload in peers}
    *_, second, most = sorted(paused.values())
    return {rank: min(seconds, second) for rank, seconds in paused.items() if seconds > _SHARE_OF_MOST * most}
