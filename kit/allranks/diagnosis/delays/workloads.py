"""Work out how long each rank would need for the run if it never waited for another. That is its workload.

The job takes as long as the largest workload, so the difference between two is the time that it would gain.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from allranks.trace.entries.timing import Spent, Timing

_DEVICE_RATIO = 1.25  # equal programs take CPU times that differ by less
_DEVICE_SHARE = 0.03  # of the run; a few stray samples can make up less


@dataclass(frozen=True)
class Workload:
    rank: int
    timing: Timing
    scale: float  # makes its sums cover as much of the run as the others'
    seconds: float
    on_device: float = 0.0  # the part by which its devices took longer than is typical
    typical_on_device: float = 0.0

    @property
    def run_seconds(self) -> float:
        return self.timing.seconds * self.scale


def workloads_of(timings: Mapping[int, Timing]) -> list[Workload]:
    """Return the workloads of ranks that work together, largest first."""
    if len({timing.steps for timing in timings.values()}) == 1:
        return _workloads(timings, dict.fromkeys(timings, 1.0))

    # They have different roles, or their sums were stored at different moments.
    longest = max(timing.span for timing in timings.values())
    timings = {rank: timing for rank, timing in timings.items() if 2 * timing.span > longest}
    if not timings:
        return []
    busiest = _workloads(timings, {rank: longest / timing.span for rank, timing in timings.items()})[0].timing
    return _workloads(timings, {rank: _scale(timing, busiest) for rank, timing in timings.items()})


def _scale(timing: Timing, busiest: Timing) -> float:
    """Go by the time that is covered, unless the steps or calls speak more for the busiest rank.

    A longer span may be only a wait for that rank's start-up.
    """
    by_progress = max(busiest.steps / max(timing.steps, 1), busiest.calls / max(timing.calls, 1))
    return max(busiest.span / timing.span, min(by_progress, 1.0))


def _workloads(timings: Mapping[int, Timing], scales: Mapping[int, float]) -> list[Workload]:
    """A rank is as slow as the slower of its host and its devices, which work side by side.

    The devices need the gaps, in which they have nothing to do, and the time of the programs. No rank sees how much
    of a launch is a wait, but the rank that spends least time in them has waited least.
    """
    in_programs = {rank: timing.in_programs * scales[rank] for rank, timing in timings.items()}
    extras, typical = _extra_device_work(timings, scales)
    programs = min(in_programs[rank] - extras[rank] for rank in timings)
    workloads = []
    for rank, timing in timings.items():
        own, ahead = timing.own * scales[rank], timing.ahead * scales[rank]
        seconds = own + max(programs + extras[rank], ahead)
        workloads.append(Workload(rank, timing, scales[rank], seconds, extras[rank], typical))
    return sorted(workloads, key=lambda workload: -workload.seconds)


def _extra_device_work(timings: Mapping[int, Timing], scales: Mapping[int, float]) -> tuple[dict[int, float], float]:
    """Return by how many seconds each rank's devices worked longer than is typical, and the typical seconds.

    Only where the devices are CPUs does anything tell: there a rank that waits in a collective uses none.
    """
    extras = dict.fromkeys(timings, 0.0)
    used, threads = {}, 1.0
    for rank, timing in timings.items():
        if timing.device_cpu is None or not timing.in_programs:
            return extras, 0.0
        used[rank] = timing.device_cpu * scales[rank]
        threads = max(threads, timing.device_cpu / (timing.in_programs + _on_local_devices(timing)))
    typical = statistics.median_low(used.values()) / threads
    for rank, timing in timings.items():
        worked = min(used[rank] / threads, timing.in_programs * scales[rank])
        if worked > max(_DEVICE_RATIO * typical, typical + _DEVICE_SHARE * timing.seconds * scales[rank]):
            extras[rank] = worked - typical
    return extras, typical


def _on_local_devices(timing: Timing) -> float:
    """The seconds in gaps in which the rank waited for programs that do not communicate."""
    return sum(time.seconds for time in timing.sampled if time.spot.spent is Spent.DEVICE)


def shares_of_excess(seconds: Mapping[int, float], floor: float) -> dict[int, float]:
    """Share out the time by which the largest of some ranks' seconds exceeds `floor`.

    Each second is due equally to all ranks that need it.
    """
    late = sorted((rank for rank in seconds if seconds[rank] > floor), key=seconds.__getitem__)
    due, so_far = {}, 0.0
    for index, rank in enumerate(late):
        so_far += (seconds[rank] - floor) / (len(late) - index)
        due[rank], floor = so_far, seconds[rank]
    return due
