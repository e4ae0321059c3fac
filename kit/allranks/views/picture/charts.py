"""The charts in the picture, side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from allranks.views import palette
from allranks.views.charts import Chart, Series, Ticks
from allranks.views.picture.strip import AXIS, LINE_HEIGHT, MARGIN, MUTED, TEXT, WIDTH, Strip, wrapped

# In pixels.
_TOP, _BOTTOM = 28, 118  # of the curves
_LEGEND_TOP = _BOTTOM + 22
_LEFT_MARGIN, _RIGHT_MARGIN = 62, 14
_SWATCH = 20
_MAX_LABEL_LINES = 3

# Of a line's segments in turn, which are drawn.
_DASHES = {"solid": (True,), "dash": (True, True, True, False), "dot": (True, False)}

_Point = tuple[float, float]


def charts_strip(charts: Sequence[Chart]) -> Strip:
    width = WIDTH // max(1, len(charts))
    strip = Strip(WIDTH)  # higher than any legend, and cut to size below
    bottom = 0
    for index, chart in enumerate(charts):
        canvas = _ChartCanvas(strip, chart, index * width, width)
        canvas.frame()
        canvas.curves()
        bottom = max(bottom, canvas.legend())
    strip.image = strip.image.crop((0, 0, WIDTH, bottom + 6))
    return strip


class _ChartCanvas:
    """The part of a strip that one chart has."""

    def __init__(self, strip: Strip, chart: Chart, left: int, width: int) -> None:
        self._strip = strip
        self._chart = chart
        self._edge = left + MARGIN
        self._left = left + _LEFT_MARGIN
        if chart.ticks:
            self._left = self._edge + 4 + round(max(strip.pen.textlength(tick.label) for tick in chart.ticks.up))
        self._right = left + width - _RIGHT_MARGIN

    def _points(self, times: np.ndarray, values: np.ndarray) -> list[_Point]:
        xs = self._left + (self._right - self._left) * np.clip(times / self._chart.extent, 0, 1)
        ys = _BOTTOM - (_BOTTOM - _TOP) * values / self._chart.top
        return list(zip(xs.tolist(), ys.tolist()))

    def frame(self) -> None:
        chart, pen = self._chart, self._strip.pen
        self._strip.text(self._edge, 4, chart.title, TEXT)
        pen.line((self._left, _TOP, self._left, _BOTTOM, self._right, _BOTTOM), AXIS)
        if chart.ticks:
            self._fixed_ticks(chart.ticks)
        else:
            self._units()

    def _fixed_ticks(self, ticks: Ticks) -> None:
        pen = self._strip.pen
        for place, label in ticks.up:
            ((_, y),) = self._points(np.zeros(1), np.array([place]))
            pen.line((self._left, y, self._right, y), AXIS)
            pen.text((self._left - 4, y), label, MUTED, anchor="rm")
        for place, label in ticks.across:
            ((x, _),) = self._points(np.array([place]), np.zeros(1))
            pen.text((min(x, WIDTH - pen.textlength(label) / 2), _BOTTOM + 3), label, MUTED, anchor="ma")

    def _units(self) -> None:
        chart, pen = self._chart, self._strip.pen
        unit = chart.unit.name.replace("µ", "u")  # the font lacks it
        tick = _round_down(chart.top / chart.unit.size)
        y = round(_BOTTOM - (_BOTTOM - _TOP) * tick * chart.unit.size / chart.top)
        pen.line((self._left, y, self._right, y), AXIS)
        pen.text((self._left - 4, y), f"{tick:g} {unit}", MUTED, anchor="rm")
        pen.text((self._left - 4, _BOTTOM), "0", MUTED, anchor="rm")
        length = f"{chart.extent / chart.time_unit.size:.3g} {chart.time_unit.name}"
        pen.text((self._right, _BOTTOM + 3), length, MUTED, anchor="ra")

    def curves(self) -> None:
        chart = self._chart
        for series in reversed(chart.series):  # the first matter most, so they lie on top
            self._series(series)
        if chart.limit and chart.limit.value <= chart.top:
            times = np.linspace(0, chart.extent, 80)
            self._line(self._points(times, np.full(len(times), chart.limit.value)), palette.CULPRIT, "dash")

    def _series(self, series: Series) -> None:
        if series.band:
            outline = self._points(series.times, series.band.low) + self._points(series.times, series.band.high)[::-1]
            self._strip.pen.polygon(outline, palette.on_white(series.colour, 0.2))
        points = self._points(series.times, series.median)
        self._line(points, series.colour, series.dash)
        if series.dot:
            for point in points:
                self._dot(point, series)

    def _dot(self, point: _Point, series: Series) -> None:
        (x, y), radius = point, series.dot / 2
        self._strip.pen.ellipse((x - radius, y - radius, x + radius, y + radius), series.colour)

    def _line(self, points: Sequence[_Point], colour: str, dash: str) -> None:
        for segment, is_drawn in zip(itertools.pairwise(points), itertools.cycle(_DASHES[dash])):
            if is_drawn:
                self._strip.pen.line(segment, colour, width=2)

    def legend(self) -> int:
        """Name the lines, and return where the text ends."""
        top = _LEGEND_TOP
        for series in self._chart.series:
            if series.dot:
                self._dot((self._edge + _SWATCH / 2 - 1, top + 8), series)
            top = self._entry(top, series.label, series.colour, series.dash)
        if self._chart.limit:
            top = self._entry(top, self._chart.limit_label, palette.CULPRIT, "dash")
        return top

    def _entry(self, top: int, label: str, colour: str, dash: str) -> int:
        self._line([(self._edge + x, top + 8) for x in range(0, _SWATCH, 3)], colour, dash)
        left = self._edge + _SWATCH + 4
        for line in wrapped(label, self._right - left, _MAX_LABEL_LINES):
            self._strip.text(left, top, line, TEXT, self._right - left)
            top += LINE_HEIGHT
        return top


def _round_down(value: float) -> float:
    """Keep only the first digit."""
    power = 10.0 ** math.floor(math.log10(value))
    return math.floor(value / power) * power
