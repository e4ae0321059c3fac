"""Find the ranks whose memory grows steadily, with the rate, the line and the time until a limit."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.grouping import only
from allranks.diagnosis.memory.growth import Growth, is_urgent, steady_growth
from allranks.diagnosis.memory.limits import Limits, SharedLimit, samples_of
from allranks.diagnosis.steps import StepRate, step_rate
from allranks.trace.cell import Cell, Events, RankCell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.memory import HostMemory, MemoryUse
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag, Kind

_HORIZON_SECONDS = 7 * 24 * 3600  # growth that takes longer to reach a limit does not matter
_SHARE_OF_KNOWN, _SHARE_OF_ALL = 0.6, 0.1  # that a line must have of the gains; the lines of brief ones are missed
_LEAST_STEPS = 3  # over which they were counted
_PERIODS, _PERIODS_WITH_COMPILES = 5, 4


@dataclass(frozen=True)
class Leak:
    """Steady growth of one rank's memory."""

    rank: int
    on_device: bool
    growth: Growth
    used: int  # the bytes that it has come to
    site: Frame | None
    step_rate: StepRate | None  # if the program has a step
    limit: SharedLimit | None = None  # the first that it will reach
    seconds_left: float = math.inf  # until then, with the growth of all ranks that share it

    @property
    def is_urgent(self) -> bool:
        seconds = self.growth.seconds
        return is_urgent(seconds, max(self.growth.share_of_room, seconds / (seconds + self.seconds_left)))

    @property
    def is_in_children(self) -> bool:
        first, last = self.growth.first, self.growth.last
        if not (isinstance(first, HostMemory) and isinstance(last, HostMemory)):
            return False
        return last.children - first.children > self.growth.size / 2


def find_leaks(cell: Cell) -> list[Leak]:
    """The leaks on hosts and devices, the fastest first."""
    leaks = [*_leaks(cell, on_device=False), *_leaks(cell, on_device=True)]
    return sorted(leaks, key=lambda leak: -leak.growth.per_second)


def _leaks(cell: Cell, *, on_device: bool) -> Iterator[Leak]:
    growths = {}
    for rank, seen in cell.ranks.items():
        if growth := _growth_of(seen, on_device):
            growths[rank] = growth
    if not growths:
        return
    limits = Limits(cell, on_device=on_device)
    for rank, growth in growths.items():
        seen = cell.ranks[rank]
        rate = step_rate(cell, rank, growth.settled.time, growth.last.time)
        fullest = _fullest_since(seen, growth, on_device)
        leak = Leak(rank, on_device, growth, fullest.used, _site(seen, growth, rate, on_device), rate)
        for limit in limits.of(rank, fullest):
            sharing = only(growths, {rank, *limit.ranks})
            seconds = limit.room / sum(each.per_second for each in sharing.values())
            if seconds < leak.seconds_left:
                leak = dataclasses.replace(leak, limit=limit, seconds_left=seconds)
        if leak.limit is None or leak.seconds_left <= max(_HORIZON_SECONDS, growth.seconds):
            yield leak


def _fullest_since(seen: RankCell, growth: Growth, on_device: bool) -> MemoryUse:
    """The sample that shows how far a leak has come. A program that has ended may have freed it all."""
    later = [sample for sample in samples_of(seen, on_device=on_device) if sample.time >= growth.last.time]
    return max(later, key=lambda sample: sample.used)


def _growth_of(seen: RankCell, on_device: bool) -> Growth | None:
    growth = steady_growth(samples_of(seen, on_device=on_device))
    if growth is None or growth.is_running_out:
        return growth
    if _is_compiling(seen, growth) or _is_a_queue(seen, growth):
        return None
    return growth


def _is_compiling(seen: RankCell, growth: Growth) -> bool:
    """Whether the rank compiled throughout the window, as far as its records reach back. Each program takes memory."""
    events = _events_during(seen, growth)
    starts = events["start"]
    if not len(starts):
        return False
    counts, _ = np.histogram(starts - starts.min(), _PERIODS, weights=(events["kind"] == Kind.COMPILE).astype(int))
    return bool(np.count_nonzero(counts) >= _PERIODS_WITH_COMPILES)


def _is_a_queue(seen: RankCell, growth: Growth) -> bool:
    """Whether the host only ran ahead of its devices, so that the inputs of its launches piled up."""
    events = _events_during(seen, growth)
    ends = events["end"][has_flag(events, Flag.LAUNCH)]
    unfinished = np.count_nonzero((ends == 0) | (ends > growth.last.time))
    return bool(unfinished > len(ends) / 3)


def _events_during(seen: RankCell, growth: Growth) -> Events:
    starts = seen.events["start"]
    return seen.events[(starts >= growth.first.time) & (starts <= growth.last.time)]


def _site(seen: RankCell, growth: Growth, rate: StepRate | None, on_device: bool) -> Frame | None:
    """The line at which most of the memory was taken that stayed. None where the evidence does not decide."""
    latest = {entry.since: entry for entry in seen.memory_gains if entry.on_device == on_device}
    sizes: Counter[Frame | None] = Counter()
    seconds = 0.0
    for entry in latest.values():
        if (entry.since + entry.time) / 2 >= growth.first.time and entry.since <= growth.last.time:
            seconds += (entry.time - entry.since) / 1e9
            for gain in entry.gains:
                sizes[gain.frame] += gain.size
    if rate and seconds * rate.per_second < _LEAST_STEPS:
        return None
    sizes = +sizes
    unknown = sizes.pop(None, 0)
    for frame, size in sizes.most_common(1):
        if size >= _SHARE_OF_KNOWN * sizes.total() and size >= _SHARE_OF_ALL * (sizes.total() + unknown):
            return frame
    return None
