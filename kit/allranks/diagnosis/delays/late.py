"""Find the ranks of a team whose load is larger than their peers'."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from allranks.diagnosis.delays import spots
from allranks.diagnosis.delays.certainty import sure_share_of_lateness
from allranks.diagnosis.delays.loads import Load
from allranks.diagnosis.delays.table import Holdup, WeighedHoldup
from allranks.trace.entries.timing import Gaps, Timing
from allranks.trace.timing.histograms import typical_length

_LEAST_SHARE = 0.01  # of the run
_SHARE_OF_LATEST = 0.15  # a rank that is late by less, beside the latest, counts as on time
_MANY_RANKS, _DEVIATIONS = 8, 6  # from so many on, their own scatter says what is late
_SPREADS = 4  # by which chance does not set two ranks apart
_PAUSES_BY_CHANCE = 0.3  # the share by which the pauses that all ranks take may differ
_MOST_EXPLAINED = 64  # late ranks, each by its own samples


def late_ranks(peers: Sequence[Load], team: Sequence[Load], crowded: Collection[int]) -> list[WeighedHoldup]:
    """Return a holdup for each set of ranks that is late at one spot. Both lists have the largest load first."""
    limit = _limit_of_lateness(peers)
    late = [load for load in peers if load.seconds > limit]
    if not late:
        return []
    is_late = {load.rank for load in late}
    on_time = peers[len(late) :]
    # The next rank sets the pace once these are on time, whatever its role.
    next_largest = next(load.seconds for load in team if load.rank not in is_late)
    due = _shares([load for load in late if load.seconds > next_largest], next_largest)
    late = [load for load in late if load.rank in due]

    typical = on_time[len(on_time) // 4 :]
    holdups = []
    for alike in _by_spot(late, typical):
        seconds = {load.rank: due[load.rank] for load in alike}
        holdups.append(_holdup(alike, typical, seconds, is_crowded=alike[0].rank in crowded))
    return holdups


def _limit_of_lateness(peers: Sequence[Load]) -> float:
    """At most half of the ranks are late. If more were, it would be the others that have less to do."""
    loads = [load.seconds for load in peers]
    median = statistics.median_low(loads)
    margin = max(_LEAST_SHARE * peers[0].run_seconds, _SHARE_OF_LATEST * (loads[0] - median))
    if len(loads) >= _MANY_RANKS:
        margin = max(margin, _DEVIATIONS * statistics.median_low(abs(load - median) for load in loads))
    return median + margin


def _shares(late: Sequence[Load], floor: float) -> dict[int, float]:
    """Share out the time by which the largest load exceeds `floor`. Each second is due equally to all who need it."""
    due, so_far = {}, 0.0
    for index in reversed(range(len(late))):
        so_far += (late[index].seconds - floor) / (index + 1)
        floor = late[index].seconds
        due[late[index].rank] = so_far
    return due


def _by_spot(late: Sequence[Load], peers: Sequence[Load]) -> list[list[Load]]:
    if len(late) > _MOST_EXPLAINED:
        return [list(late)]
    alike: dict[Hashable, list[Load]] = {}
    for load in late:
        largest = spots.with_excess(spots.against_peers([load], peers))[0]
        alike.setdefault(spots.identity(largest.spot), []).append(load)
    return list(alike.values())


def _holdup(late: Sequence[Load], peers: Sequence[Load], due: dict[int, float], *, is_crowded: bool) -> WeighedHoldup:
    first, peer = late[0], peers[0]
    seconds, steps = sum(due.values()), first.timing.steps
    compared = spots.against_peers(late, peers)
    gaps = max(first.timing.gaps, key=lambda gaps: gaps.seconds - gaps.count * usual_gap(peer.timing, gaps))
    late_steps = steps
    if 2 * first.on_device < seconds:
        late_steps = steps_with_excess(gaps, usual_gap(peer.timing, gaps), steps)
    holdup = Holdup(
        ranks=due,
        peer=peer.rank,
        run_seconds=max(first.run_seconds, seconds),
        steps=steps,
        late_steps=late_steps,
        spots=spots.share_out(compared, seconds),
        between=(gaps.after, gaps.before),
    )
    by_chance = (_SPREADS * peer.timing.spread + _PAUSES_BY_CHANCE * peer.timing.paused) * peer.scale
    if steps != peer.timing.steps:  # the peer's sums may end before something that all ranks did
        by_chance += max(0.0, first.timing.span - peer.timing.span)
    if first.seconds - peer.seconds < by_chance:
        return WeighedHoldup(holdup, 0.0)
    return WeighedHoldup(holdup, seconds * sure_share_of_lateness(compared, late, peers, is_crowded=is_crowded))


def usual_gap(timing: Timing, like: Gaps) -> float:
    """The median of a rank's gaps between the same two lines. If it has none, that of its gaps in each step."""
    for gaps in timing.gaps:
        if (str(gaps.after.frame), str(gaps.before.frame)) == (str(like.after.frame), str(like.before.frame)):
            return _median(gaps)
    return max((_median(gaps) for gaps in timing.gaps if 2 * gaps.count >= timing.steps), default=0.0)


def _median(gaps: Gaps) -> float:
    shorter = 0
    for lengths in gaps.lengths:
        shorter += lengths.count
        if 2 * shorter >= gaps.count:
            return lengths.seconds / lengths.count
    return 0.0


def least_excess(gaps: Gaps, usual: float) -> float:
    """The excess over `usual` from which on one of these gaps counts as late: a quarter of the typical excess."""
    counts = np.array([lengths.count for lengths in gaps.lengths])
    excess = np.array([lengths.seconds for lengths in gaps.lengths]) / counts - usual
    return typical_length(excess[excess > 0], counts[excess > 0]) / 4


def steps_with_excess(gaps: Gaps, usual: float, steps: int) -> int:
    limit = usual + least_excess(gaps, usual)
    count = sum(lengths.count for lengths in gaps.lengths if lengths.seconds / lengths.count > limit)
    if count >= steps - 1:  # the first step is not measured
        return steps
    return max(count, 1)
