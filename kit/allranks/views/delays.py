"""The table of who held a job up."""

from __future__ import annotations

from typing import NamedTuple

from allranks.diagnosis.delays.table import Delays
from allranks.diagnosis.delays.wording import headline, reason_of, seconds_text
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.hosts import hosts_of
from allranks.english import label
from allranks.views.text import MAX_ROWS, code_of, place_of


class DelaysTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    marked: set[int]  # the rows that a note tells of
    caption: str


def delays_table(evidence: Evidence) -> DelaysTable:
    """Make a row for each set of late ranks and each line at which they lost time."""
    delays, cell = evidence.delays, evidence.cell
    rows: list[list[str]] = []
    marked = set()
    for holdup in delays.holdups:
        for loss in holdup.losses:
            if holdup.is_notable:
                marked.add(len(rows))
            frame, share = loss.spot.frame, loss.lost / holdup.run_seconds
            lost = [label(holdup.ranks), seconds_text(loss.lost), f"{share:.0%}"]
            rows.append([*lost, reason_of(holdup, loss.spot), place_of(frame), code_of(frame)])
    hosts = hosts_of(cell, cell.ranks)
    sentences = [f"{headline(holdup, hosts)}." for holdup in delays.holdups[:MAX_ROWS]]
    caption = "\n".join([*sentences, *remarks_on(delays), *delays.unmeasured])
    return DelaysTable(["ranks", "lost", "share", "reason", "line", "code"], rows, marked, caption)


def remarks_on(delays: Delays) -> list[str]:
    if len(delays.timings) < 2:
        return []
    if not delays.holdups:
        seconds = max(timing.seconds for timing in delays.timings.values())
        return [f"No rank was seen to hold the others up, in a steady run of {seconds_text(seconds)}."]
    if all(holdup.is_notable for holdup in delays.holdups):
        return []
    return ["A row that is not marked is small, or could be due to chance or to a busy machine."]
