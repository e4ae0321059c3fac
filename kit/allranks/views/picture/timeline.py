"""The timeline in the picture."""

from __future__ import annotations

from collections.abc import Sequence

from allranks.views import palette
from allranks.views.picture.strip import AXIS, TEXT, WIDTH, Strip
from allranks.views.rows import Row
from allranks.views.spans import STYLES, is_timed
from allranks.views.timeline import Highlight, Timeline

# In pixels.
_TOP = 6
_LEFT_MARGIN = 124
_RIGHT_MARGIN = 14
_ROW_HEIGHT = 42
_FOOTER_HEIGHT = 46


def timeline_strip(timeline: Timeline) -> Strip:
    """Draw the window on which the timeline opens."""
    start, end = timeline.opening
    canvas = _Canvas(start, end, len(timeline.rows))
    marked = {highlight.row for highlight in timeline.marks}
    for index, row in enumerate(timeline.rows):
        canvas.row(index, row, is_marked=index in marked)
    spans = sorted(timeline.layer(start, end)["spans"], key=lambda span: span.style)
    for span in spans:
        canvas.bar(STYLES[span.style], canvas.x(span.start), canvas.x(span.end), canvas.y(span.row))
    for highlight in timeline.marks:
        canvas.highlight(highlight)
    canvas.axis(with_times=is_timed(timeline.cell))
    drawn = dict.fromkeys(STYLES[span.style] for span in spans)
    canvas.legend(list(drawn))
    return canvas


class _Canvas(Strip):
    """A strip of the time from `start` to `end`, with a method to draw each of its parts."""

    def __init__(self, start: float, end: float, row_count: int) -> None:
        self._start = start
        self._end = end
        self._bottom = _TOP + _ROW_HEIGHT * row_count
        super().__init__(self._bottom + _FOOTER_HEIGHT)

    def x(self, time: float) -> int:
        fraction = (time - self._start) / (self._end - self._start)
        fraction = min(1.0, max(0.0, fraction))
        return round(_LEFT_MARGIN + (WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN) * fraction)

    def y(self, row: int) -> int:
        """Return the middle of a row's bars. It is low in the row, to leave room for the text of a highlight."""
        return _TOP + _ROW_HEIGHT * row + 28

    def row(self, index: int, row: Row, *, is_marked: bool) -> None:
        top = _TOP + _ROW_HEIGHT * index
        colour = TEXT
        if row.culprit:
            colour = palette.CULPRIT
            self.pen.rectangle((0, top, WIDTH, top + _ROW_HEIGHT), palette.on_white(palette.CULPRIT, 0.1))
        elif row.lost:
            self.pen.rectangle((0, top, WIDTH, top + _ROW_HEIGHT), palette.on_white(palette.LATE, 0.1))
        if row.lost and not is_marked:
            self.text(_LEFT_MARGIN, top + 1, row.lost.text, TEXT, WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN)
        self.pen.text((_LEFT_MARGIN - 8, self.y(index)), row.label, colour, anchor="rm")

    def bar(self, style: str, left: int, right: int, middle: int) -> None:
        look = palette.LOOKS[style]
        half_height = round(_ROW_HEIGHT * look.height / 2)
        top, bottom = middle - half_height, middle + half_height
        fill = None if look.is_hollow else look.colour
        self.pen.rectangle((left, top, right, bottom), fill=fill, outline=look.colour)
        if style == "open":  # hatched
            for x in range(left, right - 5, 6):
                self.pen.line((x, bottom, x + 6, top), look.colour)

    def highlight(self, highlight: Highlight) -> None:
        colour, width = TEXT, 1
        if highlight.culprit:
            colour, width = palette.CULPRIT, 2
        left, right, middle = self.x(highlight.start), self.x(highlight.end), self.y(highlight.row)
        self.pen.rectangle((left - 2, middle - 12, right + 2, middle + 12), outline=colour, width=width)
        text_left = min(left, WIDTH - 4 - self.pen.textlength(highlight.text))
        self.pen.text((text_left, middle - 15), highlight.text, colour, anchor="ls")

    def axis(self, *, with_times: bool) -> None:
        self.pen.line((_LEFT_MARGIN, self._bottom + 2, WIDTH - _RIGHT_MARGIN, self._bottom + 2), AXIS)
        if not with_times:
            return
        digits = _decimal_places(self._end - self._start)
        middle = (self._start + self._end) / 2
        for time, anchor in ((self._start, "la"), (middle, "ma"), (self._end, "ra")):
            self.pen.text((self.x(time), self._bottom + 5), f"{time:.{digits}f} s", TEXT, anchor=anchor)

    def legend(self, styles: Sequence[str]) -> None:
        names = [palette.LOOKS[style].name for style in styles]
        widths = [34 + round(self.pen.textlength(name)) for name in names]
        left = min(_LEFT_MARGIN, WIDTH - sum(widths))
        middle = self._bottom + 33
        for style, name, width in zip(styles, names, widths):
            self.bar(style, left, left + 14, middle)
            self.pen.text((left + 20, middle), name, TEXT, anchor="lm")
            left += width


def _decimal_places(seconds: float) -> int:
    """Return enough places to tell apart the times in a window of this length."""
    if seconds > 5:
        return 1
    if seconds > 0.02:
        return 3
    return 6
