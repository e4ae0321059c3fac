"""Say how much of a loss is sure enough for a note.

Ranks that do the same work take unequal times on a machine that is shared, or has fewer cores than ranks. That is in
the table, but a note on it would come and go with the machine's load.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from allranks import ranges
from allranks.diagnosis.delays.loads import Load
from allranks.diagnosis.delays.spots import SpotSums, with_excess
from allranks.trace.entries.timing import Spent, Timing

_BUSY_SHARE = 0.1  # of a rank's own time, for which it had no CPU
_LONG_RUN_SECONDS = 30.0  # in which the passing moods of a calm machine cancel out

# By how much the same work must take longer than on a peer:
_ON_CALM_MACHINE, _ON_BUSY_MACHINE = 1.15, 2.0
_WAIT_ON_BUSY_MACHINE = 1.1
_STARVED_RATIO = 5.0
_LEAST_STARVED_SHARE, _LEAST_STARVED_SECONDS = 0.1, 1.0

_LEAST_PAUSE_SECONDS = 0.01  # a scheduler causes shorter ones
_LEAST_UNEXPLAINED_PAUSE_SECONDS = 0.1


def crowded_ranks(timings: Mapping[int, Timing], hosts: Mapping[int, str]) -> set[int]:
    """The ranks whose host has more of them than cores."""
    crowded: set[int] = set()
    for neighbours in ranges.alike({rank: hosts.get(rank, "") for rank in timings}):
        cores: set[int] = set()
        for spelt in filter(None, {timings[rank].cores for rank in neighbours}):
            cores |= ranges.parse(spelt)
        if len(neighbours) > len(cores):
            crowded.update(neighbours)
    return crowded


def sure_share_of_lateness(
    spots: Sequence[SpotSums], late: Load, peers: Sequence[Load], excess: float, *, is_crowded: bool
) -> float:
    """The share of a late rank's `excess` seconds that the machine cannot explain."""
    overall = late.seconds / max(late.seconds - excess, 1e-9)
    is_busy = _is_machine_busy([late, *peers[:4]])

    def is_sure(sums: SpotSums) -> bool:
        ratio = max(_least_ratio(sums), overall)
        match sums.spot.spent:
            case Spent.DESCHEDULED:
                return not is_crowded and _is_starved_alone(late, peers)
            case Spent.WAITING | Spent.THROTTLED:
                return not is_busy or ratio >= _WAIT_ON_BUSY_MACHINE
            case _ if is_busy:
                return _least_ratio(sums) >= _ON_BUSY_MACHINE
            case Spent.UNKNOWN:
                return ratio >= _ON_CALM_MACHINE
        return ratio >= _ON_CALM_MACHINE or late.run_seconds >= _LONG_RUN_SECONDS

    return _share_of(spots, is_sure)


def sure_share_of_pauses(spots: Sequence[SpotSums], pausing: Sequence[Load]) -> float:
    """The same for pauses that ranks take in turn, as a busy machine makes them do all the time."""
    pause = pausing[0].timing.pause
    least_ratio = _ON_BUSY_MACHINE
    if _is_machine_busy(pausing[:4]):
        least_ratio *= 2

    def is_sure(sums: SpotSums) -> bool:
        match sums.spot.spent:
            case Spent.DESCHEDULED:
                return False
            case Spent.COLLECTING:
                return True
            case Spent.UNKNOWN:
                return pause >= _LEAST_UNEXPLAINED_PAUSE_SECONDS
            case Spent.WAITING | Spent.THROTTLED:
                return pause >= _LEAST_PAUSE_SECONDS
        return pause >= _LEAST_PAUSE_SECONDS and _least_ratio(sums) >= least_ratio

    return _share_of(spots, is_sure)


def _share_of(spots: Sequence[SpotSums], is_sure: Callable[[SpotSums], bool]) -> float:
    losing = with_excess(spots)
    return sum(sums.excess for sums in losing if is_sure(sums)) / sum(sums.excess for sums in losing)


def _is_machine_busy(loads: Sequence[Load]) -> bool:
    return any(_starved_share(load.timing) >= _BUSY_SHARE for load in loads)


def _least_ratio(sums: SpotSums) -> float:
    """How many times as long the late ranks took at a spot, at the least that the samples allow."""
    return (sums.seconds - sums.error) / max(sums.peer_seconds + sums.error, 1e-9)


def _is_starved_alone(late: Load, peers: Sequence[Load]) -> bool:
    starved = _starved_seconds(late.timing)
    if starved < max(_LEAST_STARVED_SHARE * late.timing.seconds, _LEAST_STARVED_SECONDS):
        return False
    return starved >= _STARVED_RATIO * _starved_seconds(peers[0].timing)


def _starved_seconds(timing: Timing) -> float:
    return sum(time.seconds for time in timing.sampled if time.spot.spent is Spent.DESCHEDULED)


def _starved_share(timing: Timing) -> float:
    return _starved_seconds(timing) / max(timing.own + timing.ahead, 1e-9)
