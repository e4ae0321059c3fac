"""Find the ranks of a team whose load is larger than their peers'."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from allranks.diagnosis.delays import spots
from allranks.diagnosis.delays.certainty import sure_share_of_lateness
from allranks.diagnosis.delays.gaps import steps_with_excess, usual_gap
from allranks.diagnosis.delays.loads import Load, shares_of_excess
from allranks.diagnosis.delays.phases import due_by_phase
from allranks.diagnosis.delays.table import Holdup, WeighedHoldup

_LEAST_SHARE = 0.01  # of the run
_SHARE_OF_LATEST = 0.15  # a rank that is late by less, beside the latest, counts as on time
_MANY_RANKS, _DEVIATIONS = 8, 6  # from so many on, their own scatter says what is late
_SPREADS = 4  # by which chance does not set two ranks apart
_PAUSES_BY_CHANCE = 0.3  # the share by which the pauses that all ranks take may differ
_MUCH_MORE = 1.2  # the phases must show, to be judged apart
_MOST_EXPLAINED = 64  # late ranks, each by its own samples


def late_ranks(peers: Sequence[Load], team: Sequence[Load], crowded: Collection[int]) -> list[WeighedHoldup]:
    """Return a holdup for each set of ranks that is late at one spot. Both lists have the largest load first."""
    due = _due_by_load(peers, team)
    if len(peers) == len(team):
        by_phase = due_by_phase(peers)
        if sum(by_phase.values()) > _MUCH_MORE * sum(due.values()):
            due = by_phase
    late = sorted((load for load in peers if load.rank in due), key=lambda load: -due[load.rank])
    on_time = [load for load in peers if load.rank not in due]

    def others(alike: Sequence[Load]) -> Sequence[Load]:
        """Typical ranks to compare these with."""
        if on_time:
            return on_time[len(on_time) // 4 :]
        return [load for load in late if load not in alike] or late[1:]

    holdups = []
    for alike in _by_spot(late, others, due):
        seconds = {load.rank: due[load.rank] for load in alike}
        holdups.append(_holdup(alike, others(alike), seconds, is_crowded=alike[0].rank in crowded))
    return holdups


def _due_by_load(peers: Sequence[Load], team: Sequence[Load]) -> dict[int, float]:
    """Once the late ranks are on time, the next one sets the pace, whatever its role."""
    limit = _limit_of_lateness(peers)
    late = {load.rank: load.seconds for load in peers if load.seconds > limit}
    return shares_of_excess(late, next(load.seconds for load in team if load.rank not in late))


def _limit_of_lateness(peers: Sequence[Load]) -> float:
    """At most half of the ranks are late. If more were, it would be the others that have less to do."""
    loads = [load.seconds for load in peers]
    median = statistics.median_low(loads)
    margin = max(_LEAST_SHARE * peers[0].run_seconds, _SHARE_OF_LATEST * (loads[0] - median))
    if len(loads) >= _MANY_RANKS:
        margin = max(margin, _DEVIATIONS * statistics.median_low(abs(load - median) for load in loads))
    return median + margin


def _by_spot(
    late: Sequence[Load], others: Callable[[Sequence[Load]], Sequence[Load]], due: Mapping[int, float]
) -> list[list[Load]]:
    if len(late) > _MOST_EXPLAINED:
        return [list(late)]
    alike: dict[Hashable, list[Load]] = {}
    for load in late:
        peers = others([load])
        largest = spots.with_excess(spots.against_peers([load], peers, _excess(load, peers[0], due)))[0]
        alike.setdefault(spots.identity(largest.spot), []).append(load)
    return list(alike.values())


def _excess(late: Load, peer: Load, due: Mapping[int, float]) -> float:
    """A rank's due is less where it shares the loss, and its load says less where it is late only in a phase."""
    return max(late.seconds - peer.seconds, due[late.rank])


def _holdup(late: Sequence[Load], peers: Sequence[Load], due: dict[int, float], *, is_crowded: bool) -> WeighedHoldup:
    first, peer = late[0], peers[0]
    seconds, steps = sum(due.values()), first.timing.steps
    excess = _excess(first, peer, due)
    compared = spots.against_peers(late, peers, excess)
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
    if excess < by_chance:
        return WeighedHoldup(holdup, 0.0)
    return WeighedHoldup(
        holdup, seconds * sure_share_of_lateness(compared, first, peers, excess, is_crowded=is_crowded)
    )
