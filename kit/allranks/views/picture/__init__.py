"""Draw a small PNG, which is what a notebook saves of a dashboard.

It is a stack of strips: the verdict's first line and its notes, the timeline, and where a rank is late or its memory
grows, the delays and the charts. A comparison of two runs has its chart and its tables in their place.
"""

from __future__ import annotations

import io

from PIL import Image, PngImagePlugin

from allranks.views import palette
from allranks.views.html import clipped
from allranks.views.model import Model
from allranks.views.panels.parts import Panel, PanelTable
from allranks.views.picture.charts import charts_strip
from allranks.views.picture.strip import LINE_HEIGHT, MARGIN, MUTED, TEXT, WIDTH, Strip, text_strip, wrapped
from allranks.views.picture.timeline import timeline_strip
from allranks.views.text import heading, quiet_line

_COLOURS = 96
_MAX_TITLE_LINES = 3
_MAX_NOTE_LINES = 12
_MAX_TABLES = 2
_COLUMN_GAP = 12  # pixels
_BAR_WIDTH = 110


def draw(model: Model, tag: str = "") -> bytes:
    """Return the PNG. `tag` is not drawn, but is among its first bytes."""
    strips = [text_strip(_title(model), TEXT)]
    if notes := _notes(model):
        strips.append(text_strip(notes, MUTED))
    if model.cell.pair:
        strips += [charts_strip(model.differences.charts), *_table_strips(model.within)]
        return _png(strips, tag)
    strips.append(timeline_strip(model.timeline))
    if model.late:
        strips += _table_strips(model.delays)
    if model.late or model.verdict.evidence.leaks:
        strips.append(charts_strip(model.history.charts))
    return _png(strips, tag)


def _title(model: Model) -> list[str]:
    """Return the lines that give the verdict, which a loaded trace shows nowhere else."""
    verdict = model.headline()
    title = heading(verdict.findings[0]) if verdict.findings else quiet_line(model.cell, verdict)
    name = model.name
    if model.live:
        name += ", while it ran"
    if name:
        title = f"{name}: {title}"
    return wrapped(clipped(title), WIDTH - 2 * MARGIN, _MAX_TITLE_LINES)


def _notes(model: Model) -> list[str]:
    lines = []
    for note in model.headline().notes:
        for paragraph in clipped(f"note: {note}", 1_000).splitlines():
            lines += wrapped(paragraph, WIDTH - 2 * MARGIN, _MAX_NOTE_LINES)
    if len(lines) > _MAX_NOTE_LINES:
        lines[_MAX_NOTE_LINES:] = ["…"]
    return lines


def _table_strips(panel: Panel) -> list[Strip]:
    tables = [table for table in panel.tables if table.lines]
    return [_table_strip(table) for table in tables[:_MAX_TABLES]]


def _table_strip(table: PanelTable) -> Strip:
    """Draw a table whose untitled column holds the bars of its lines. Long cells are cut."""
    bottom = 4 + LINE_HEIGHT * (len(table.lines) + 2)
    strip = Strip(bottom + 8 + LINE_HEIGHT * bool(table.footer))
    strip.text(MARGIN, 4, table.caption, TEXT)
    strip.text(MARGIN, bottom, table.footer, MUTED)
    for row, line in enumerate(table.lines, start=2):
        if line.look == "divergence":
            top = 4 + LINE_HEIGHT * row
            strip.pen.rectangle((0, top, WIDTH, top + LINE_HEIGHT - 1), palette.on_white(palette.CULPRIT, 0.2))
    left = MARGIN
    for column, title in enumerate(table.header):
        room = min(WIDTH // 3 + _BAR_WIDTH // 2, WIDTH - MARGIN - left)
        width = strip.text(left, 4 + LINE_HEIGHT, title, MUTED, room)
        for row, line in enumerate(table.lines, start=2):
            top = 4 + LINE_HEIGHT * row
            width = max(width, strip.text(left, top, line.cells[column], TEXT, room))
            if line.bar and not title:
                _bar(strip, left, top, line.bar)
                width = _BAR_WIDTH
        left += width + _COLUMN_GAP
    return strip


def _bar(strip: Strip, left: int, top: int, lengths: tuple[float, float]) -> None:
    for length, colour in zip(lengths, (palette.NEUTRAL, palette.LATE)):
        if width := round(_BAR_WIDTH * length):
            strip.pen.rectangle((left, top + 3, left + width, top + LINE_HEIGHT - 4), colour)
            left += width


def _png(strips: list[Strip], tag: str) -> bytes:
    image = Image.new("RGB", (WIDTH, sum(strip.image.height for strip in strips)))
    top = 0
    for strip in strips:
        image.paste(strip.image, (0, top))
        top += strip.image.height
    file, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text("allranks", tag)
    # A palette keeps the file to a few kilobytes.
    image.quantize(_COLOURS, Image.Quantize.MAXCOVERAGE).save(file, "PNG", optimize=True, pnginfo=info)
    return file.getvalue()
