"""Find where some ranks spent more time than their peers, and share a loss out among those spots."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from allranks.diagnosis.delays.table import SpotComparison
from allranks.diagnosis.delays.workloads import Workload
from allranks.trace.entries.timing import Spent, Spot

NOWHERE = Spot(None, Spent.UNKNOWN)

_MOST_RANKS = 16  # of each side, whose samples are pooled
_MOST_SPOTS = 12
_LEAST_SAMPLES = 4
_LEAST_FOUND = 0.25  # of the excess; if the samples show less, their largest difference may be chance
_LEAST_SHARE = 0.05  # of the excess at all spots


@dataclass
class SpotSums:
    """The samples at one spot, in seconds for each rank."""

    spot: Spot
    seconds: float = 0.0
    peer_seconds: float = 0.0
    variance: float = 0.0  # of the difference, if the samples fell at random

    @property
    def excess(self) -> float:
        return self.seconds - self.peer_seconds

    @property
    def error(self) -> float:
        return math.sqrt(self.variance)


def identity(spot: Spot) -> Hashable:
    """What is the same for a spot on all hosts, wherever its file lies."""
    return str(spot.frame), spot.spent, spot.is_stopped


def _sums_at(pool: dict[Hashable, SpotSums], spot: Spot) -> SpotSums:
    """Get or make a spot's sums. Samples come largest first, so it is named after the thread that was awaited most."""
    return pool.setdefault(identity(spot), SpotSums(spot))


def against_peers(late: Sequence[Workload], peers: Sequence[Workload], excess: float) -> list[SpotSums]:
    """Compare the mean profile of the late ranks with that of their peers, whom they exceed by so many seconds."""
    late, peers = late[:_MOST_RANKS], peers[:_MOST_RANKS]
    pool: dict[Hashable, SpotSums] = {}
    for side in (late, peers):
        for workload in side:
            for time in workload.timing.sampled:
                sums, seconds = _sums_at(pool, time.spot), time.seconds * workload.scale / len(side)
                sums.variance += seconds**2 / max(time.samples, 1)
                if side is late:
                    sums.seconds += seconds
                else:
                    sums.peer_seconds += seconds
    spots = list(pool.values())
    on_device = _mean([workload.on_device for workload in late])
    found = sum(sums.excess for sums in with_excess(spots))
    can_compare = _has_samples(late) and _is_comparable(peers[0], late[0], excess)
    if not can_compare or found + on_device < _LEAST_FOUND * excess:
        on_host = _mean([workload.seconds for workload in late]) - on_device
        spots = [SpotSums(NOWHERE, on_host, on_host - max(excess - on_device, 0.0))]
    if on_device:
        typical = late[0].typical_on_device
        spots.append(SpotSums(_in_longest_launch(late[0]), typical + on_device, typical))
    return spots


def against_usual_steps(pausing: Sequence[Workload]) -> list[SpotSums]:
    """Compare what ranks did in the gaps that held a pause with what they would usually have done in those."""
    pausing = pausing[:_MOST_RANKS]
    pool: dict[Hashable, SpotSums] = {}
    for workload in pausing:
        sampled = workload.timing.sampled
        inside = sum(time.in_pauses for time in sampled)
        outside = sum(time.seconds for time in sampled) - inside
        usual_share = max(0.0, inside - workload.timing.paused) / max(outside, 1e-9)
        for time in sampled:
            sums, weight = _sums_at(pool, time.spot), workload.scale / len(pausing)
            sums.seconds += time.in_pauses * weight
            sums.peer_seconds += (time.seconds - time.in_pauses) * usual_share * weight
            sums.variance += time.in_pauses * time.seconds / max(time.samples, 1) * weight**2
    spots = list(pool.values())
    if not (_has_samples(pausing) and with_excess(spots)):
        return [SpotSums(NOWHERE, _mean([workload.timing.paused * workload.scale for workload in pausing]))]
    return spots


def with_excess(spots: Sequence[SpotSums]) -> list[SpotSums]:
    """Return the spots whose excess is more than chance, largest first, or else the one with the largest."""
    larger = sorted((sums for sums in spots if sums.excess > 0), key=lambda sums: -sums.excess)
    least = _LEAST_SHARE * sum(sums.excess for sums in larger)
    return [sums for sums in larger if sums.excess > max(least, sums.error)] or larger[:1]


def share_out(spots: Sequence[SpotSums], seconds: float) -> tuple[SpotComparison, ...]:
    """Give each spot with an excess its part of a loss. The largest of the other spots follow, for comparison."""
    losing = with_excess(spots)
    excess = sum(sums.excess for sums in losing)
    compared = []
    for sums in losing:
        compared.append(SpotComparison(sums.spot, sums.seconds, sums.peer_seconds, seconds * sums.excess / excess))
    others = sorted((sums for sums in spots if sums not in losing), key=lambda sums: -sums.seconds - sums.peer_seconds)
    for sums in others[: max(0, _MOST_SPOTS - len(compared))]:
        compared.append(SpotComparison(sums.spot, sums.seconds, sums.peer_seconds))
    return tuple(compared)


def _has_samples(workloads: Sequence[Workload]) -> bool:
    return sum(time.samples for time in workloads[0].timing.sampled) >= _LEAST_SAMPLES


def _is_comparable(peer: Workload, late: Workload, excess: float) -> bool:
    """Whether two profiles compare. They do not if only the peer's lacks lines, and it has much time of its own."""
    return _has_lines(peer) or not _has_lines(late) or peer.timing.own < _LEAST_FOUND * excess


def _has_lines(workload: Workload) -> bool:
    return any(time.spot.frame for time in workload.timing.sampled)


def _in_longest_launch(workload: Workload) -> Spot:
    call = max(workload.timing.gaps, key=lambda gaps: gaps.waited).before
    return Spot(call.frame, Spent.DEVICE, awaited=call.name)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
