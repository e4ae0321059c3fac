"""Charts of a quantity over a run, mostly by rank and time, whose size does not grow with the ranks or the run.

`static/chart.js` and `picture` draw them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allranks.trace.entries.base import Frame
from allranks.views import palette
from allranks.views.folds import short_label
from allranks.views.html import clipped
from allranks.views.schema import ChartJson, SeriesJson

POINTS = 80  # of a series
_MAX_NAMED = 3
_HEADROOM = 1.08
_FARTHEST_LIMIT = 4  # times the highest value; beyond that, the limit would press the curves flat


class Unit(NamedTuple):
    name: str
    size: float


BYTES = (Unit("MB", 1e6), Unit("GB", 1e9), Unit("TB", 1e12))
SECONDS = (Unit("µs", 1e-6), Unit("ms", 1e-3), Unit("s", 1))
_PLAIN = Unit("", 1)
_LONG_TIMES = (Unit("s", 1), Unit("min", 60), Unit("h", 3600))


class Curve(NamedTuple):
    """The values of one rank."""

    times: np.ndarray  # seconds since the cell began, rising
    values: np.ndarray


class Band(NamedTuple):
    low: np.ndarray
    high: np.ndarray


@dataclass
class Series:
    """The values of some ranks: a line for their median, in a band from the lowest to the highest."""

    ranks: tuple[int, ...]  # empty if it is of the whole job
    times: np.ndarray
    median: np.ndarray
    band: Band | None  # a single rank has none
    colour: str = palette.NEUTRAL
    dash: str = "solid"  # one of plotly's
    remark: str = ""
    frame: Frame | None = None  # the line that the remark names
    dot: int = 0  # the diameter in pixels, if each value has one

    @property
    def highest(self) -> float:
        values = self.band.high if self.band else self.median
        return float(values.max())

    @property
    def label(self) -> str:
        if not self.ranks:
            return clipped(self.remark, 200)
        if not self.remark:
            return short_label(self.ranks)
        return clipped(f"{short_label(self.ranks)}: {self.remark}", 200)


class Limit(NamedTuple):
    value: float
    label: str


class Tick(NamedTuple):
    place: float
    label: str


class Ticks(NamedTuple):
    """For axes without units, such as a count and a logarithmic scale. Places are as the series give them."""

    across: list[Tick]
    up: list[Tick]


@dataclass
class Chart:
    title: str
    units: Sequence[Unit]  # to choose from, the smallest first
    series: list[Series]
    extent: float  # seconds
    limit: Limit | None = None
    ticks: Ticks | None = None  # in place of `units` and seconds

    @property
    def top(self) -> float:
        """The value at the upper edge. That at the lower is 0."""
        if self.ticks:
            return _HEADROOM * self.ticks.up[-1].place
        highest = max(series.highest for series in self.series)
        if self.limit and self.limit.value <= _FARTHEST_LIMIT * highest:
            highest = max(highest, self.limit.value)
        return _HEADROOM * highest or self.units[0].size

    @property
    def limit_label(self) -> str:
        if self.limit is None:
            return ""
        if self.limit.value > self.top:
            return f"{self.limit.label} (above the chart)"
        return self.limit.label

    @property
    def unit(self) -> Unit:
        if self.ticks:
            return _PLAIN
        return _suitable(self.units, self.top / 2)

    @property
    def time_unit(self) -> Unit:
        if self.ticks:
            return _PLAIN
        return _suitable(_LONG_TIMES, self.extent / 5)

    def json(self, drawn_ranks: Mapping[int, int]) -> ChartJson:
        unit, time_unit = self.unit, self.time_unit
        all_series = []
        for series in self.series:
            data: SeriesJson = {
                "label": series.label,
                "colour": series.colour,
                "dash": series.dash,
                "times": series.times.tolist() if self.ticks else _rounded(series.times, time_unit),
                "median": _rounded(series.median, unit),
                "band": None,
                "dot": series.dot,
                "target": {},
            }
            if series.ranks:
                data["target"]["rank"] = drawn_ranks[series.ranks[0]]
            if series.band:
                data["band"] = _rounded(series.band.low, unit), _rounded(series.band.high, unit)
            if series.frame:
                data["target"].update({"file": clipped(series.frame.file), "line": series.frame.line})
            all_series.append(data)
        limit = None
        if self.limit:
            limit = self.limit.value / unit.size, self.limit_label
        return {
            "title": self.title,
            "unit": unit.name,
            "top": self.top / unit.size,
            "time_unit": time_unit.name,
            "extent": self.extent / time_unit.size,
            "series": all_series,
            "limit": limit,
            "ticks": self.ticks,
        }


def series_by_rank(curves: Mapping[int, Curve], odd: Sequence[int], colour: str) -> list[Series]:
    """Make a series in this colour for each of the `odd` ranks, and a grey one for all others.

    Where there are too many odd ranks, they share one too.
    """
    odd = [rank for rank in odd if rank in curves]
    groups = [[rank] for rank in odd]
    if len(groups) > _MAX_NAMED:
        groups = [odd]
    all_series = []
    for ranks, dash in zip(groups, ("solid", "dash", "dot")):
        series = series_of(curves, ranks)
        series.colour, series.dash = colour, dash
        all_series.append(series)
    if others := curves.keys() - set(odd):
        all_series.append(series_of(curves, list(others)))
    return all_series


def series_of(curves: Mapping[int, Curve], ranks: Sequence[int]) -> Series:
    """Put the curves of these ranks on common times. Each counts only from its first point to its last."""
    start = min(curves[rank].times[0] for rank in ranks)
    end = max(curves[rank].times[-1] for rank in ranks)
    times = np.linspace(start, end, POINTS)
    values = np.array([np.interp(times, *curves[rank], left=np.nan, right=np.nan) for rank in ranks])
    known = ~np.isnan(values).all(axis=0)
    values = values[:, known]
    band = None
    if len(ranks) > 1:
        band = Band(np.nanmin(values, axis=0), np.nanmax(values, axis=0))
    return Series(tuple(sorted(ranks)), times[known], np.nanmedian(values, axis=0), band)


def _suitable(units: Sequence[Unit], value: float) -> Unit:
    """Choose the largest unit of which the value is at least one."""
    return max([unit for unit in units if unit.size <= value], key=lambda unit: unit.size, default=units[0])


def _rounded(values: np.ndarray, unit: Unit) -> list[float]:
    return [float(f"{value:.4g}") for value in (values / unit.size).tolist()]
