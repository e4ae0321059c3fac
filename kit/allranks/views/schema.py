"""The JSON that the dashboard's scripts receive. A change here needs the same change in `static`.

Times are seconds since the cell began. Ranks that share a row of the timeline all appear as the lowest of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NotRequired, TypedDict


class CallJson(TypedDict):
    """What the timeline's tooltip says about a call or lost time, and what links it to the panels."""

    title: str
    name: str
    status: NotRequired[str]
    key: NotRequired[str]  # see `spans.call_key`
    lane: NotRequired[str]  # the id of a collective's group
    counts: NotRequired[str]  # what the call's position counts, such as "iteration"
    file: str
    line: int
    where: str  # the line's place and its code


class SpanJson(NamedTuple):
    """One bar of the timeline. It is an array in JSON, since there are thousands."""

    row: int
    style: int  # an index into the timeline's styles
    start: float
    end: float
    merged: int  # the number of spans that it stands for
    call: int  # an index into the layer's calls; of merged spans, the first one's
    position: int


class LayerJson(TypedDict):
    """The spans of one window of time."""

    start: float
    end: float
    grain: float  # spans closer than this are merged; 0 if none are
    spans: list[SpanJson]
    calls: list[CallJson]


class BoxJson(NamedTuple):
    """A stretch of one row, which a selection surrounds with a box."""

    row: int
    start: float
    end: float


class RowJson(TypedDict):
    label: str
    rank: int
    culprit: bool
    lost: str  # how much time it lost and where, if it is late
    note: str


class HighlightJson(TypedDict):
    row: int
    start: float
    end: float
    text: str
    culprit: bool
    call: CallJson | None


class TimelineJson(TypedDict):
    styles: tuple[str, ...]
    timed: bool  # false for a log, which has only the order of its calls
    extent: float
    opening: tuple[float, float]  # the window to show first
    rows: list[RowJson]
    marks: list[HighlightJson]
    layers: list[LayerJson]  # the first covers the whole cell
    lines: dict[str, dict[int, list[BoxJson]]]  # by file and line, each row's last call from there


class TargetJson(TypedDict, total=False):
    """What a click selects. It is empty where a rank made no call."""

    rank: int
    key: str
    position: int
    file: str
    line: int
    box: BoxJson


class LineJson(TypedDict, total=False):
    """A `panels.parts.PanelLine` without its empty fields."""

    cells: list[str]
    ranks: list[int]
    keys: list[str]
    positions: tuple[int, int]
    look: str
    bar: tuple[float, float]
    file: str
    line: int
    target: TargetJson
    targets: list[TargetJson]  # of the last cells, if each is a call of its own


class TableJson(TypedDict):
    header: list[str]
    lines: list[LineJson]
    caption: str
    footer: str
    lane: str
    columns: list[list[int]]  # the ranks of each column


class SeriesJson(TypedDict):
    label: str
    colour: str
    dash: str
    times: list[float]
    median: list[float]
    band: tuple[list[float], list[float]] | None  # the lowest values and the highest, if it is of several ranks
    dot: int  # the diameter of a dot on each value, or 0
    target: TargetJson


class ChartJson(TypedDict):
    """Its times and values are in the units that it names."""

    title: str
    unit: str
    top: float
    time_unit: str
    extent: float
    series: list[SeriesJson]
    limit: tuple[float, str] | None  # its value and its label
    ticks: tuple[Sequence[tuple[float, str]], Sequence[tuple[float, str]]] | None  # across and up, in place of units


class PanelJson(TypedDict):
    name: str
    title: str
    charts: list[ChartJson]
    tables: list[TableJson]
    remarks: list[str]


class ModelJson(TypedDict):
    name: str
    verdict: str  # HTML
    timeline: TimelineJson | None  # a comparison of two runs has none
    panels: list[PanelJson]
