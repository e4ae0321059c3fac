"""How a rank has spent the steady part of a cell, in sums whose size does not grow with its length."""

from __future__ import annotations

import enum
from collections import Counter
from typing import Annotated

import msgspec

from allranks import ranges
from allranks.trace.entries.base import CellNumber, Entry, Frame, Part, Time

LEAST_RUN_SECONDS = 0.3  # a shorter steady run gets no note
_MUCH_TIME = 0.25  # of that which the costliest call takes

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Spent(enum.StrEnum):
    """How time was spent. These are the words of the column `reason` in `Report.delays`."""

    COMPUTING = "computing"
    WAITING = "waiting"  # for anything but another rank or a device
    COLLECTING = "garbage collection"  # or waiting for the GIL while another thread collects
    COMPILING = "compiling"  # JAX traces, lowers or compiles
    DESCHEDULED = "descheduled"  # ready to run while others have the CPU, or stopped by a signal
    THROTTLED = "throttled"  # ready to run, but its control group has used up its share
    DEVICE = "device"
    UNKNOWN = "unknown"


class TimedCall(Part, frozen=True):
    """The calls of one kind from one stack."""

    key: _Number  # the same on all ranks
    name: str = ""
    frame: Frame | None = None


class Lengths(Part, frozen=True, array_like=True):
    """Some gaps of about one length."""

    count: Annotated[int, msgspec.Meta(gt=0, le=2**63 - 1)]
    seconds: Seconds  # of them all


class Gaps(Part, frozen=True):
    """The times that a rank took to get from the end of one call to the start of another."""

    after: TimedCall
    before: TimedCall
    lengths: Annotated[tuple[Lengths, ...], msgspec.Meta(min_length=1)]  # shortest first
    waited: Seconds = 0  # in the second call
    at_best: Seconds = 0  # the length of one of its shortest waits
    usual: Seconds = 0  # the length of a gap that holds no pause

    @property
    def count(self) -> int:
        return sum(each.count for each in self.lengths)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.lengths)


class Spot(Part, frozen=True):
    """A line of the user's, and what the rank was doing there."""

    frame: Frame | None
    spent: Spent
    awaited: str = ""  # the name of the thread, or of the program, that it waited for
    awaited_at: Frame | None = None  # and the user's line in that thread
    is_stopped: bool = False  # it was descheduled by a signal, and not for want of a CPU


class SampledTime(Part, frozen=True):
    spot: Spot
    samples: _Number
    seconds: Seconds
    in_pauses: Seconds = 0  # the part that lay in gaps with a pause


class Periods(Part, frozen=True):
    """The run, cut into equal periods."""

    period: Seconds = 0
    calls: tuple[_Number, ...] = ()  # that ended in each
    own: tuple[Seconds, ...] = ()  # the gaps before those
    waited: tuple[Seconds, ...] = ()

    def __post_init__(self) -> None:
        if not len(self.calls) == len(self.own) == len(self.waited):
            raise ValueError("the columns differ in length")


class Timing(Entry, tag="timing", frozen=True):
    """One rank's sums over the steady run. A later entry for the same cell replaces it.

    The run consists of gaps, in which the rank has no call open, and of the waits in its calls. A pause is the excess
    of a gap that is far longer than is usual between its two calls.
    """

    cell: CellNumber
    began: Time
    ended: Time  # with the latest call that is counted
    calls: _Number
    own: Seconds  # in gaps, without polling
    waited: Seconds  # in calls, and polling
    excused: Seconds = 0  # neither: first compilations, the prompt and suspension
    in_programs: Seconds = 0  # the part of `waited` in launches, which includes the devices' own work
    ahead: Seconds = 0  # the part of `waited` in which the host worked on
    as_root: Seconds = 0  # the part of `waited` as the root of a collective
    device_cpu: Seconds | None = None  # used by XLA, where the devices are CPUs
    spread: Seconds = 0  # the standard deviation that `own` has by chance
    paused: Seconds = 0  # the part of `own` in pauses
    pause: Seconds = 0  # the length of a typical one
    stalled: Seconds = 0  # the excess of those waits that were longer than at best by half such a pause
    cores: str = ""  # on which it may run, such as 0-7; empty if unknown
    may_have_polled: bool = False  # it has ended requests by testing them, and no stack shows how long that took
    keys: tuple[_Number, ...] = ()  # of the calls that it repeats
    groups: tuple[_Number, ...] = ()  # in which it makes those
    gaps: tuple[Gaps, ...] = ()  # those that matter most
    sampled: tuple[SampledTime, ...] = ()  # outside the waits; none where stacks cannot be read
    periods: Periods = Periods()

    def __post_init__(self) -> None:
        if self.cores:
            ranges.parse(self.cores)

    @property
    def span(self) -> float:
        return max(0, self.ended - self.began) / 1e9

    @property
    def seconds(self) -> float:
        """The length of the steady run."""
        return self.own + self.waited

    @property
    def steps(self) -> int:
        """How often the rank made the most frequent of the calls that take much time. The first is among them."""
        counts: Counter[int] = Counter()
        seconds: dict[int, float] = {}
        for gaps in self.gaps:
            key = gaps.before.key
            counts[key] += gaps.count
            seconds[key] = seconds.get(key, 0.0) + gaps.seconds + gaps.waited
        least = _MUCH_TIME * max(seconds.values(), default=0.0)
        return max((count + 1 for key, count in counts.items() if seconds[key] >= least), default=0)
