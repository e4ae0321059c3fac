"""Draw the verdict's first line and the timeline as a small PNG, which is what a notebook saves of a dashboard."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from allranks.views import palette
from allranks.views.html import clipped
from allranks.views.model import Model
from allranks.views.rows import Row
from allranks.views.spans import STYLES, is_timed
from allranks.views.text import heading, quiet_line
from allranks.views.timeline import Highlight

# In pixels.
_WIDTH = 760
_LEFT_MARGIN = 124
_RIGHT_MARGIN = 14
_TITLE_LINE_HEIGHT = 16
_ROW_HEIGHT = 42
_FOOTER_HEIGHT = 46

_TITLE_WIDTH = 115  # characters
_COLOURS = 96

_TEXT_COLOUR = "#333333"
_AXIS_COLOUR = "#cccccc"


def draw(model: Model, tag: str = "") -> bytes:
    """Return a PNG of the window on which the timeline opens. `tag` is not drawn, but is among its first bytes."""
    timeline = model.timeline
    start, end = timeline.opening
    canvas = _Canvas(_title(model), start, end, len(timeline.rows))
    for index, row in enumerate(timeline.rows):
        canvas.row(index, row)
    spans = sorted(timeline.layer(start, end)["spans"], key=lambda span: span.style)
    for span in spans:
        canvas.bar(STYLES[span.style], canvas.x(span.start), canvas.x(span.end), canvas.y(span.row))
    for highlight in timeline.marks:
        canvas.highlight(highlight)
    canvas.axis(with_times=is_timed(timeline.cell))
    drawn = dict.fromkeys(STYLES[span.style] for span in spans)
    canvas.legend(list(drawn))
    return canvas.png(tag)


def _title(model: Model) -> list[str]:
    """Return the lines above the timeline. They give the verdict, which a loaded trace shows nowhere else."""
    verdict = model.headline()
    title = heading(verdict.findings[0]) if verdict.findings else quiet_line(model.cell, verdict)
    name = model.cell.name
    if model.live:
        name += ", while it ran"
    if name:
        title = f"{name}: {title}"
    return textwrap.wrap(clipped(title), _TITLE_WIDTH, max_lines=3)


class _Canvas:
    """An image of the time from `start` to `end`, with a method to draw each of its parts."""

    def __init__(self, title: Sequence[str], start: float, end: float, row_count: int) -> None:
        self._start = start
        self._end = end
        self._top = _TITLE_LINE_HEIGHT * len(title) + 10
        self._bottom = self._top + _ROW_HEIGHT * row_count
        self._image = Image.new("RGB", (_WIDTH, self._bottom + _FOOTER_HEIGHT), "white")
        self._pen = ImageDraw.Draw(self._image)
        self._pen.font = ImageFont.load_default(12)
        for index, line in enumerate(title):
            self._pen.text((8, 4 + _TITLE_LINE_HEIGHT * index), line, _TEXT_COLOUR)

    def x(self, time: float) -> int:
        fraction = (time - self._start) / (self._end - self._start)
        fraction = min(1.0, max(0.0, fraction))
        return round(_LEFT_MARGIN + (_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN) * fraction)

    def y(self, row: int) -> int:
        """Return the middle of a row's bars. It is low in the row, to leave room for the text of a highlight."""
        return self._top + _ROW_HEIGHT * row + 28

    def row(self, index: int, row: Row) -> None:
        colour = _TEXT_COLOUR
        if row.culprit:
            colour = palette.CULPRIT
            top = self._top + _ROW_HEIGHT * index
            self._pen.rectangle((0, top, _WIDTH, top + _ROW_HEIGHT), palette.CULPRIT_ON_WHITE)
        self._pen.text((_LEFT_MARGIN - 8, self.y(index)), row.label, colour, anchor="rm")

    def bar(self, style: str, left: int, right: int, middle: int) -> None:
        look = palette.LOOKS[style]
        half_height = round(_ROW_HEIGHT * look.height / 2)
        top, bottom = middle - half_height, middle + half_height
        fill = None if look.is_hollow else look.colour
        self._pen.rectangle((left, top, right, bottom), fill=fill, outline=look.colour)
        if style == "open":  # hatched
            for x in range(left, right - 5, 6):
                self._pen.line((x, bottom, x + 6, top), look.colour)

    def highlight(self, highlight: Highlight) -> None:
        colour, width = _TEXT_COLOUR, 1
        if highlight.culprit:
            colour, width = palette.CULPRIT, 2
        left, right, middle = self.x(highlight.start), self.x(highlight.end), self.y(highlight.row)
        self._pen.rectangle((left - 2, middle - 12, right + 2, middle + 12), outline=colour, width=width)
        text_left = min(left, _WIDTH - 4 - self._pen.textlength(highlight.text))
        self._pen.text((text_left, middle - 15), highlight.text, colour, anchor="ls")

    def axis(self, *, with_times: bool) -> None:
        self._pen.line((_LEFT_MARGIN, self._bottom + 2, _WIDTH - _RIGHT_MARGIN, self._bottom + 2), _AXIS_COLOUR)
        if not with_times:
            return
        digits = _decimal_places(self._end - self._start)
        middle = (self._start + self._end) / 2
        for time, anchor in ((self._start, "la"), (middle, "ma"), (self._end, "ra")):
            self._pen.text((self.x(time), self._bottom + 5), f"{time:.{digits}f} s", _TEXT_COLOUR, anchor=anchor)

    def legend(self, styles: Sequence[str]) -> None:
        widths = [34 + round(self._pen.textlength(style)) for style in styles]
        left = min(_LEFT_MARGIN, _WIDTH - sum(widths))
        middle = self._bottom + 33
        for style, width in zip(styles, widths):
            self.bar(style, left, left + 14, middle)
            self._pen.text((left + 20, middle), style, _TEXT_COLOUR, anchor="lm")
            left += width

    def png(self, tag: str) -> bytes:
        file, info = io.BytesIO(), PngImagePlugin.PngInfo()
        info.add_text("allranks", tag)
        # A palette keeps the file to a few kilobytes.
        self._image.quantize(_COLOURS, Image.Quantize.MAXCOVERAGE).save(file, "PNG", optimize=True, pnginfo=info)
        return file.getvalue()


def _decimal_places(seconds: float) -> int:
    """Return enough places to tell apart the times in a window of this length."""
    if seconds > 5:
        return 1
    if seconds > 0.02:
        return 3
    return 6
