"""The panel of the user's code."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from allranks.diagnosis.findings import Finding
from allranks.diagnosis.memory.leaks import Leak
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.views.folds import short_label
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.timeline import Timeline

_MAX_FILES = 12
_MAX_SOURCE_LINES = 150
_CONTEXT_LINES = 5


class _Annotation(NamedTuple):
    words: str  # beside the line
    look: str


def source_panel(timeline: Timeline, finding: Finding | None, leaks: Iterable[Leak], others: Iterable[Panel]) -> Panel:
    """Show each of the user's files that the finding, the timeline or the `others` point into, the finding's first."""
    found = _who_stands_where(finding) if finding else {}
    annotations = _whose_memory_grows_where(leaks) | _who_lost_time_where(timeline) | found
    frames: list[Frame | None] = [*found, *annotations]
    for panel in others:
        frames += panel.frames()
    for row in timeline.rows:
        frames += [call.frame for call in row.last_calls]

    files: dict[str, dict[int, Frame]] = defaultdict(dict)
    for frame in frames:
        if frame and frame.user:
            files[frame.file].setdefault(frame.line, frame)
    tables = [_source_table(timeline.cell, file, files[file], annotations) for file in list(files)[:_MAX_FILES]]
    return Panel("source", "Source", tables)


def _who_stands_where(finding: Finding) -> dict[Frame, _Annotation]:
    """Label each line of a finding with the ranks that stand on it. The line of the divergence comes first."""
    site = finding.site
    ranks: dict[Frame, list[int]] = defaultdict(list)
    for side in finding.sides:
        if side.frame:
            ranks[side.frame].extend(side.ranks)
    annotations = {}
    if site:
        annotations[site] = _Annotation("", "divergence")
    for frame, there in ranks.items():
        is_the_site = site is not None and (frame.file, frame.line) == (site.file, site.line)
        look = "divergence" if is_the_site else "differs"
        annotations[frame] = _Annotation(f"◀ {_label(there)}", look)
    return annotations


def _who_lost_time_where(timeline: Timeline) -> dict[Frame, _Annotation]:
    ranks: dict[Frame, list[int]] = defaultdict(list)
    for row in timeline.rows:
        if row.lost and row.lost.frame:
            ranks[row.lost.frame].extend(row.fold.ranks)
    return {frame: _Annotation(f"◀ late: {_label(late)}", "late") for frame, late in ranks.items()}


def _whose_memory_grows_where(leaks: Iterable[Leak]) -> dict[Frame, _Annotation]:
    ranks: dict[Frame, set[int]] = defaultdict(set)
    for leak in leaks:
        if leak.site:
            ranks[leak.site].add(leak.rank)
    return {frame: _Annotation(f"◀ grows: {_label(growing)}", "grows") for frame, growing in ranks.items()}


def _label(ranks: Iterable[int]) -> str:
    return short_label(tuple(sorted(ranks)))


def _source_table(
    cell: Cell, file: str, frames: Mapping[int, Frame], annotations: Mapping[Frame, _Annotation]
) -> PanelTable:
    by_line = {frame.line: annotation for frame, annotation in annotations.items() if frame.file == file}
    excerpt = _excerpt(cell.tables.sources.get(file, ""), frames)
    lines: list[PanelLine] = []
    for number, code in excerpt.items():
        if lines and number - 1 not in excerpt:
            lines.append(PanelLine(["⋮", "", ""]))
        words, look = by_line.get(number, ("", ""))
        lines.append(PanelLine([str(number), code, words], frame=frames.get(number), look=look))
    return PanelTable([], lines, caption=file)


def _excerpt(source: str, frames: Mapping[int, Frame]) -> dict[int, str]:
    """Return the code to show, by line number and in order. Of a long file, that is only the lines near `frames`."""
    code = {number: frame.code for number, frame in frames.items()}
    if source:
        code.update(enumerate(source.rstrip("\n").split("\n"), start=1))
    numbers = list(code)
    if len(code) > _MAX_SOURCE_LINES:
        near = list(frames)  # these come first, since a click in another panel may select any of them
        for line in frames:
            near.extend(range(line - _CONTEXT_LINES, line + _CONTEXT_LINES + 1))
        numbers = [number for number in dict.fromkeys(near) if number in code][:_MAX_SOURCE_LINES]

    def is_blank(number: int) -> bool:
        return not code[number] and number not in frames

    return {number: code[number].rstrip() for number in itertools.dropwhile(is_blank, sorted(numbers))}
