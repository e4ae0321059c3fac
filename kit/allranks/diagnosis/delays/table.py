"""The result of the judgement, as the note and the views read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from allranks.trace.entries.base import Frame
from allranks.trace.entries.timing import Spent, Spot, TimedCall, Timing


@dataclass(frozen=True)
class SpotComparison:
    """The time that a late rank spent at one spot, beside that of a typical peer. Of several, it is their mean."""

    spot: Spot
    seconds: float
    peer_seconds: float
    lost: float = 0.0  # the part of the job's loss that lies here


@dataclass(frozen=True)
class Holdup:
    """Some ranks that held the job up together, or in turn."""

    ranks: Mapping[int, float]  # the seconds that are due to each, largest first
    peer: int  # a typical one of those that they are compared with
    run_seconds: float  # the length of the steady run
    steps: int
    late_steps: int
    spots: tuple[SpotComparison, ...]  # those with a loss first, largest first; the losses add up to `seconds`
    between: tuple[TimedCall, TimedCall] | None = None  # the calls between which most was lost
    is_in_turn: bool = False
    is_notable: bool = False  # it is large enough, and sure enough, for a note

    @property
    def seconds(self) -> float:
        """The time that the job would gain."""
        return sum(self.ranks.values())

    @property
    def share(self) -> float:
        return self.seconds / self.run_seconds

    @property
    def losses(self) -> list[SpotComparison]:
        return [each for each in self.spots if each.lost]


@dataclass(frozen=True)
class DelayRow:
    """What one rank lost at one spot."""

    rank: int
    seconds: float
    share: float  # of the steady run
    reason: Spent
    frame: Frame | None


@dataclass(frozen=True)
class Delays:
    holdups: tuple[Holdup, ...] = ()  # largest first, also those that are too small for a note
    unmeasured: tuple[str, ...] = ()  # sentences on what the evidence cannot tell
    timings: Mapping[int, Timing] = field(default_factory=dict)  # of the ranks that have a steady run

    def rows(self) -> list[DelayRow]:
        """The whole table, largest first."""
        rows = []
        for holdup in self.holdups:
            total = holdup.seconds
            for loss in holdup.losses:
                for rank, due in holdup.ranks.items():
                    seconds = loss.lost * due / total
                    rows.append(DelayRow(rank, seconds, seconds / holdup.run_seconds, loss.spot.spent, loss.spot.frame))
        return sorted(rows, key=lambda row: -row.seconds)


@dataclass(frozen=True)
class WeighedHoldup:
    holdup: Holdup
    sure_seconds: float  # that neither chance nor a busy machine explains
