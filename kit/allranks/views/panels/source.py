"""The panel of the user's code."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from allranks.diagnosis.findings import Finding
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.views.folds import short_label
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.timeline import Timeline

_MAX_FILES = 12
_MAX_SOURCE_LINES = 150
_CONTEXT_LINES = 5


def source_panel(timeline: Timeline, finding: Finding | None, others: Iterable[Panel]) -> Panel:
    """Show each of the user's files that the finding, the timeline or the `others` point into, the finding's first."""
    site = None
    notes: dict[Frame, str] = {}
    if finding:
        site = finding.site
        notes = _who_stands_where(finding)
    frames = [site, *notes]
    for panel in others:
        frames += panel.frames()
    for row in timeline.rows:
        frames += [call.frame for call in row.last_calls]

    files: dict[str, dict[int, Frame]] = defaultdict(dict)
    for frame in frames:
        if frame and frame.user:
            files[frame.file].setdefault(frame.line, frame)
    tables = [_source_table(timeline.cell, file, files[file], site, notes) for file in list(files)[:_MAX_FILES]]
    return Panel("source", "Source", tables)


def _who_stands_where(finding: Finding) -> dict[Frame, str]:
    """Label each line of a finding with the ranks that stand on it."""
    ranks: dict[Frame, list[int]] = defaultdict(list)
    for side in finding.sides:
        if side.frame:
            ranks[side.frame].extend(side.ranks)
    return {frame: f"◀ {short_label(tuple(sorted(there)))}" for frame, there in ranks.items()}


def _source_table(
    cell: Cell, file: str, frames: Mapping[int, Frame], site: Frame | None, notes: Mapping[Frame, str]
) -> PanelTable:
    notes_by_line = {frame.line: note for frame, note in notes.items() if frame.file == file}
    looks = dict.fromkeys(notes_by_line, "differs")
    if site and site.file == file:
        looks[site.line] = "divergence"
    excerpt = _excerpt(cell.tables.sources.get(file, ""), frames)
    lines: list[PanelLine] = []
    for number, code in excerpt.items():
        if lines and number - 1 not in excerpt:
            lines.append(PanelLine(["⋮", "", ""]))
        cells = [str(number), code, notes_by_line.get(number, "")]
        lines.append(PanelLine(cells, frame=frames.get(number), look=looks.get(number, "")))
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
