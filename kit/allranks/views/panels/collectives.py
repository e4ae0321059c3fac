"""The two panels that compare the ranks' collectives: in order, and by shape."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from allranks.diagnosis.findings import Finding
from allranks.diagnosis.pairing.alignment import Alignment, Track
from allranks.trace.records import Kind
from allranks.views.panels.grid import Grid
from allranks.views.panels.parts import Panel
from allranks.views.spans import is_over
from allranks.views.text import left_out
from allranks.views.timeline import Timeline

_MAX_GROUPS = 4


def collectives_panels(
    alignments: Mapping[int, Alignment], finding: Finding | None, timeline: Timeline, *, live: bool
) -> tuple[Panel, Panel]:
    """Make a table in each panel for the groups in which ranks diverge, and then for the busiest ones."""
    culprits = frozenset(finding.culprits if finding else ())
    divergences = _divergences(finding, timeline)

    def interest(alignment: Alignment) -> tuple[bool, int]:
        calls = sum(len(track.rows) for track in alignment.tracks.values())
        return alignment.group in divergences, calls

    chosen = sorted(alignments.values(), key=interest, reverse=True)[:_MAX_GROUPS]
    if live and not finding:
        chosen.sort(key=lambda alignment: alignment.group)  # which of them is the busiest may change at any time
        chosen = list(filter(None, map(_finished_by_all, chosen)))
    grids = [Grid(alignment, culprits, divergences.get(alignment.group)) for alignment in chosen]

    in_order = [grid.in_order() for grid in grids]
    if in_order:
        in_order[-1].add_to_footer(left_out(len(alignments), _MAX_GROUPS, "group"))
    by_shape = [grid.by_shape() for grid in grids]
    for table in by_shape:
        table.mention_unread_records(timeline.cell)
    return Panel("collectives", "Collectives, side by side", in_order), Panel("shapes", "Shapes", by_shape)


def _divergences(finding: Finding | None, timeline: Timeline) -> dict[int, int]:
    """Return the position at which the ranks diverge, by group."""
    divergences = {}
    if finding and finding.position:
        divergences[finding.group] = finding.position
    for mark in timeline.marks:
        if mark.call and mark.call.kind == Kind.COLLECTIVE:
            divergences.setdefault(mark.call.group_id, mark.call.seq)
    return divergences


def _finished_by_all(alignment: Alignment) -> Alignment | None:
    """Keep the positions that all members have finished. In a running cell, one that is behind does not differ."""
    if alignment.members - alignment.tracks.keys():
        return None
    first, last = alignment.common.start, alignment.common.stop - 1
    for track in alignment.tracks.values():
        finished = np.flatnonzero(is_over(track.column("state")))
        last = min(last, track.first + int(finished.max(initial=-1)))
    if last < first:
        return None
    tracks = {}
    for rank, track in alignment.tracks.items():
        rows = track.rows[first - track.first : last + 1 - track.first]
        tracks[rank] = Track(track.events, rows, first, track.singles)
    return dataclasses.replace(alignment, tracks=tracks)
