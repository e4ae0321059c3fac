"""Find the ranks of a team whose workload is larger than their peers'."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from allranks.diagnosis.delays import spots
from allranks.diagnosis.delays.certainty import excess_by_chance, stands_out, sure_share_of_lateness
from allranks.diagnosis.delays.gaps import late_steps, latest_gaps
from allranks.diagnosis.delays.peers import do_same_work
from allranks.diagnosis.delays.phases import due_by_phase
from allranks.diagnosis.delays.table import Holdup, WeighedHoldup
from allranks.diagnosis.delays.workloads import Workload, shares_of_excess

_LEAST_SHARE = 0.01  # of the run
_SHARE_OF_LATEST = 0.15  # a rank that is late by less, beside the latest, counts as on time
_MANY_RANKS, _DEVIATIONS = 8, 6  # from so many on, their own scatter says what is late
_MUCH_MORE = 1.2  # the phases must show, to be judged apart
_MOST_EXPLAINED = 64  # late ranks, each by its own samples


def late_ranks(peers: Sequence[Workload], team: Sequence[Workload], crowded: Collection[int]) -> list[WeighedHoldup]:
    """Return a holdup for each set of ranks that is late at one spot. Both lists have the largest workload first."""
    if holdups := _late_majority(peers, team, crowded):
        return holdups
    due = _due_by_workload(peers, team, typical=peers[len(peers) // 2])
    if len(peers) == len(team):
        by_phase = due_by_phase(peers)
        if sum(by_phase.values()) > _MUCH_MORE * sum(due.values()):
            due = by_phase
    return _holdups(peers, due, crowded)


def _late_majority(
    peers: Sequence[Workload], team: Sequence[Workload], crowded: Collection[int]
) -> list[WeighedHoldup]:
    """Up to three ranks in four may be late, but only if it is plain that the others have not just less to do."""
    quick = peers[3 * len(peers) // 4]
    due = _due_by_workload(peers, team, typical=quick)
    if 2 * len(due) <= len(peers) or not do_same_work(quick.timing, peers[0].timing):
        return []
    holdups = _holdups(peers, due, crowded)
    if all(2 * each.sure_seconds > each.holdup.seconds and stands_out(each.holdup) for each in holdups):
        return holdups
    return []


def _due_by_workload(peers: Sequence[Workload], team: Sequence[Workload], typical: Workload) -> dict[int, float]:
    """The seconds of the loss that are due to each late rank. Without them, the next slowest would set the pace."""
    margin = max(_LEAST_SHARE * peers[0].run_seconds, _SHARE_OF_LATEST * (peers[0].seconds - typical.seconds))
    if len(peers) >= _MANY_RANKS:
        deviations = [typical.seconds - workload.seconds for workload in peers if workload.seconds <= typical.seconds]
        margin = max(margin, _DEVIATIONS * statistics.median_low(deviations))
    late = {workload.rank: workload.seconds for workload in peers if workload.seconds > typical.seconds + margin}
    next_slowest = next(workload for workload in team if workload.rank not in late)
    return shares_of_excess(late, next_slowest.seconds)


def _holdups(peers: Sequence[Workload], due: Mapping[int, float], crowded: Collection[int]) -> list[WeighedHoldup]:
    late = [workload for workload in peers if workload.rank in due]
    late.sort(key=lambda workload: -due[workload.rank])
    on_time = [workload for workload in peers if workload.rank not in due]

    def others(alike: Sequence[Workload]) -> Sequence[Workload]:
        """Typical ranks to compare these with."""
        if on_time:
            return on_time[len(on_time) // 4 :]
        return [workload for workload in late if workload not in alike] or late[1:]

    holdups = []
    for alike in _by_spot(late, others, due):
        seconds = {workload.rank: due[workload.rank] for workload in alike}
        holdups.append(_holdup(alike, others(alike), seconds, is_crowded=alike[0].rank in crowded))
    return holdups


def _by_spot(
    late: Sequence[Workload], others: Callable[[Sequence[Workload]], Sequence[Workload]], due: Mapping[int, float]
) -> list[list[Workload]]:
    if len(late) > _MOST_EXPLAINED:
        return [list(late)]
    alike: dict[Hashable, list[Workload]] = {}
    for workload in late:
        peers = others([workload])
        compared = spots.against_peers([workload], peers, _excess(workload, peers[0], due))
        largest = spots.with_excess(compared)[0]
        alike.setdefault(spots.identity(largest.spot), []).append(workload)
    return list(alike.values())


def _excess(late: Workload, peer: Workload, due: Mapping[int, float]) -> float:
    """By how much a rank is late. That may exceed its part of a shared loss or, in one phase, its whole excess."""
    return max(late.seconds - peer.seconds, due[late.rank])


def _holdup(
    late: Sequence[Workload], peers: Sequence[Workload], due: dict[int, float], *, is_crowded: bool
) -> WeighedHoldup:
    first, peer = late[0], peers[0]
    seconds, steps = sum(due.values()), first.timing.steps
    excess = _excess(first, peer, due)
    compared = spots.against_peers(late, peers, excess)
    gaps = latest_gaps(first.timing, peer.timing)
    is_on_device = 2 * first.on_device >= seconds
    holdup = Holdup(
        ranks=due,
        peer=peer.rank,
        run_seconds=max(first.run_seconds, seconds),
        steps=steps,
        late_steps=steps if is_on_device else late_steps(first.timing, peer.timing, excess),
        spots=spots.share_out(compared, seconds),
        between=(gaps.after, gaps.before),
    )
    if excess < excess_by_chance(holdup, first, peer):
        return WeighedHoldup(holdup, 0.0)
    return WeighedHoldup(
        holdup, seconds * sure_share_of_lateness(compared, first, peers, excess, is_crowded=is_crowded)
    )
