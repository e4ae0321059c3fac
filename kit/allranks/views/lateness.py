"""Which ranks the diagnosis calls late, and the words by which the timeline names their lost time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.delays.table import Holdup
from allranks.diagnosis.delays.timeline import lost_intervals
from allranks.diagnosis.delays.wording import reason_of, seconds_text
from allranks.diagnosis.evidence import Evidence
from allranks.english import joined
from allranks.trace.entries.base import Frame
from allranks.views.folds import short_label
from allranks.views.html import clipped
from allranks.views.spans import LOST, SPAN, Spans
from allranks.views.text import place_of


@dataclass(frozen=True)
class LostTime:
    """When one rank held the job up, as far as its records reach back, and the place at which it lost most."""

    spans: Spans  # they stand for no record, so their `event` means nothing
    holdup: Holdup
    frame: Frame | None
    reason: str

    @property
    def text(self) -> str:
        where = ""
        if self.frame:
            where = joined("  ", [self.frame.function, place_of(self.frame)])
        lost = f"lost {seconds_text(self.holdup.seconds)}"
        if len(self.holdup.ranks) > 1:
            lost = f"{short_label(tuple(sorted(self.holdup.ranks)))} {lost}"
        return clipped(f"{lost}: {joined(', ', [where, self.reason])}", 120)


def late_ranks(evidence: Evidence) -> dict[int, Holdup]:
    """Return the ranks whose delays are worth a note, the latest first."""
    late: dict[int, Holdup] = {}
    for holdup in evidence.delays.holdups:
        if holdup.is_notable:
            for rank in holdup.ranks:
                late.setdefault(rank, holdup)
    return late


def lost_time(evidence: Evidence, holdup: Holdup, rank: int, origin: int) -> LostTime:
    stretches = np.maximum(lost_intervals(evidence.cell, evidence.delays, rank) - origin, 0)
    spans = np.zeros(len(stretches), SPAN)
    spans["start"], spans["end"], spans["style"] = stretches[:, 0], stretches[:, 1], LOST
    spot = holdup.losses[0].spot
    return LostTime(spans, holdup, spot.frame, reason_of(holdup, spot))
