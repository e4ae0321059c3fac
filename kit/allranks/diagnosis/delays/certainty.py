"""Say how much of a loss is sure enough for a note.

Ranks that do the same work take unequal times on a machine that is shared, or has fewer cores than ranks. That is in
the table, but a note on it would come and go with the machine's other jobs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from allranks import ranges
from allranks.diagnosis.delays.spots import SpotSums, with_excess
from allranks.diagnosis.delays.table import Holdup
from allranks.diagnosis.delays.workloads import Workload
from allranks.trace.entries.timing import Spent, Spot, Timing

_WITHOUT_CPU = (Spent.WAITING, Spent.THROTTLED, Spent.DESCHEDULED)

# Chance
_SPREADS = 4  # standard deviations, by which it does not set two ranks apart
_PAUSES_BY_CHANCE = 0.3  # the share by which it makes the pauses that all ranks take differ

# A calm machine
_LONGER = 1.15  # its caches and clocks make the same work differ by less
_LONG_RUN_SECONDS = 30.0  # in which even that cancels out

# A busy machine
_BUSY_SHARE = 0.1  # it has left a rank without a CPU for so much of its own time
_MUCH_LONGER = 2.0  # a core that is shared runs at half speed at the worst
_STARVED_RATIO, _STARVED_SECONDS = 5.0, 1.0  # its other jobs come and go, and hit no one rank so much more, for so long
_TIME_SLICE_SECONDS = 0.01  # its scheduler causes pauses up to that
_HICCUP_SECONDS = 0.1  # and now and then up to that, which only samples tell from the program's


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


def scatter(workload: Workload) -> float:
    """The seconds by which chance may change a rank's workload."""
    return _SPREADS * workload.timing.spread * workload.scale


def excess_by_chance(holdup: Holdup, late: Workload, peer: Workload) -> float:
    """The seconds by which one rank's workload could exceed another's though it is no slower."""
    peer_paused = peer.timing.paused * peer.scale
    more_paused = max(0.0, late.timing.paused * late.scale - peer_paused)
    seconds = min(more_paused, _PAUSES_BY_CHANCE * peer_paused)
    if holdup.losses[0].peer_seconds:  # chance does not explain a spot at which the peers never are
        seconds += max(scatter(late), scatter(peer))
    # A longer span may end with something that all ranks did. Without samples, it may also begin with a wait.
    if late.timing.steps != peer.timing.steps or (late.timing.ahead and not late.timing.sampled):
        seconds += _LONGER * max(0.0, late.timing.span - peer.timing.span)
    return seconds


def sure_share_of_lateness(
    spots: Sequence[SpotSums], late: Workload, peers: Sequence[Workload], excess: float, *, is_crowded: bool
) -> float:
    """The share of a late rank's `excess` seconds that the machine cannot explain."""
    overall = late.seconds / max(late.seconds - excess, 1e-9)
    is_busy = _is_machine_busy([late, *peers[:4]])
    extra_lines = _lines_of_extra_work(spots)

    def is_sure(sums: SpotSums) -> bool:
        if str(sums.spot.frame) in extra_lines:
            return True
        spent = sums.spot.spent
        is_longer = max(_least_ratio(sums), overall) >= _LONGER
        if _is_starved(sums.spot):
            return not is_crowded and _is_starved_alone(late, peers)
        if spent in _WITHOUT_CPU:
            return is_longer or not is_busy
        if is_busy or spent is Spent.COMPILING:  # compilers take all cores, and so make any machine busy
            return _least_ratio(sums) >= _MUCH_LONGER
        if spent is Spent.UNKNOWN:
            return is_longer
        return is_longer or late.run_seconds >= _LONG_RUN_SECONDS

    return _share_of(spots, is_sure)


def sure_share_of_pauses(spots: Sequence[SpotSums], pausing: Sequence[Workload]) -> float:
    """The same for pauses that ranks take in turn, as a busy machine makes them do all the time."""
    pause = pausing[0].timing.pause
    least_ratio = _MUCH_LONGER
    if _is_machine_busy(pausing[:4]):
        least_ratio *= _MUCH_LONGER

    def is_sure(sums: SpotSums) -> bool:
        spent = sums.spot.spent
        if _is_starved(sums.spot):
            return False
        if spent is Spent.COLLECTING:
            return True
        if spent is Spent.UNKNOWN:
            return pause >= _HICCUP_SECONDS
        return pause >= _TIME_SLICE_SECONDS and (spent in _WITHOUT_CPU or _least_ratio(sums) >= least_ratio)

    return _share_of(spots, is_sure)


def stands_out(holdup: Holdup) -> bool:
    """Whether a spot took so much longer than on the peers that no uneven split of the work explains it."""
    loss = holdup.losses[0]
    if loss.spot.spent in (Spent.COMPUTING, Spent.DEVICE, Spent.UNKNOWN):  # a peer may have got a small remainder
        return loss.seconds >= _MUCH_LONGER**2 * loss.peer_seconds
    return loss.seconds >= _MUCH_LONGER * loss.peer_seconds


def _lines_of_extra_work(spots: Sequence[SpotSums]) -> set[str]:
    """Those on which only the late ranks compute. A busy machine makes that take longer, but is not its cause."""
    lines = set()
    for sums in spots:
        if sums.spot.frame and sums.spot.spent is Spent.COMPUTING and _least_ratio(sums) >= _MUCH_LONGER:
            lines.add(str(sums.spot.frame))
    return lines - {str(sums.spot.frame) for sums in spots if sums.peer_seconds}


def _share_of(spots: Sequence[SpotSums], is_sure: Callable[[SpotSums], bool]) -> float:
    losing = with_excess(spots)
    return sum(sums.excess for sums in losing if is_sure(sums)) / sum(sums.excess for sums in losing)


def _is_machine_busy(workloads: Sequence[Workload]) -> bool:
    return any(_starved_share(workload.timing) >= _BUSY_SHARE for workload in workloads)


def _least_ratio(sums: SpotSums) -> float:
    """How many times as long the late ranks took at a spot, at the least that the samples allow."""
    return (sums.seconds - sums.error) / max(sums.peer_seconds + sums.error, 1e-9)


def _is_starved(spot: Spot) -> bool:
    """Whether the rank could have run, but had no CPU."""
    return spot.spent is Spent.DESCHEDULED and not spot.is_stopped


def _is_starved_alone(late: Workload, peers: Sequence[Workload]) -> bool:
    starved = _starved_seconds(late.timing)
    if starved < max(_BUSY_SHARE * late.timing.seconds, _STARVED_SECONDS):
        return False
    return starved >= _STARVED_RATIO * _starved_seconds(peers[0].timing)


def _starved_seconds(timing: Timing) -> float:
    return sum(time.seconds for time in timing.sampled if _is_starved(time.spot))


def _starved_share(timing: Timing) -> float:
    return _starved_seconds(timing) / max(timing.own + timing.ahead, 1e-9)
