"""The panels of two runs' comparison: how far each call is apart, and what within the first that differs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from allranks.diagnosis.numbers.outcome import FirstDifference, Point, RunComparison, percent
from allranks.english import joined
from allranks.views import palette
from allranks.views.charts import POINTS, Band, Chart, Series, Tick, Ticks
from allranks.views.html import clipped, rows_to_keep
from allranks.views.logarithmic import LogScale
from allranks.views.panels.parts import Panel, PanelLine, PanelTable
from allranks.views.text import left_out, place_of

_MAX_POINTS = 2 * POINTS
_MAX_ARRAYS = 8
_MAX_OTHER_ARRAYS = 4  # in a table that does not hold the cause
_MAX_OPERATIONS = 12
_NEIGHBOURS = 2  # calls that are listed on each side of the first that differs
_MAX_NEAREST = 3
_MAX_TICKS = 6


def differences_panel(comparison: RunComparison) -> Panel:
    """Chart all calls. List those around the first that differs, or else those that come nearest to it."""
    calls, title = comparison.calls, "Difference over the run"
    if not calls:
        return Panel("differences", title)
    blamed = _position_of_blamed(comparison)
    scale = _scale_of(calls)
    if blamed is None:
        nearest = sorted(calls, key=_excess, reverse=True)[:_MAX_NEAREST]
        lines = [_line(call, scale) for call in nearest if call.gap]
        caption = "The largest differences, relative to what rounding explains"
    else:
        around = range(len(calls))[max(0, blamed - _NEIGHBOURS) : blamed + _NEIGHBOURS + 1]
        lines = [_line(calls[position], scale, is_cause=position == blamed) for position in around]
        caption = "Around the first difference"
    table = PanelTable(_header("call"), lines, caption)
    return Panel("differences", title, [table], [_chart(comparison, scale, blamed)])


def within_panel(comparison: RunComparison) -> Panel:
    """List the operations, inputs and results of the first call that differs. Those that hold the cause come first."""
    difference = comparison.difference
    if difference is None:
        return Panel("within", "Within the first difference")
    inputs, results = difference.inputs, difference.results
    scale = _scale_of([*difference.operations, *inputs, *results])
    is_in_inputs = not difference.operations and any(point.is_blamed for point in inputs)
    is_in_results = not difference.operations and not is_in_inputs
    of_inputs = _arrays(inputs, "input", scale, holds_cause=is_in_inputs)
    of_results = _arrays(results, "result", scale, holds_cause=is_in_results)
    tables = [_operations(difference, scale), of_results, of_inputs]
    if is_in_inputs:
        tables = [of_inputs, of_results]
    return Panel("within", "Within the first difference", tables)


def _position_of_blamed(comparison: RunComparison) -> int | None:
    """A name alone does not decide: two lambdas share one, and a resumed run counts its launches anew."""
    calls, difference = comparison.calls, comparison.difference
    if difference is None:
        return None
    named = [position for position, call in enumerate(calls) if call.name == difference.title]
    for position in named or range(len(calls)):
        if _excess(calls[position]) > 1:
            return position
    return min(named, default=None)


def _excess(point: Point) -> float:
    """The gap, as a multiple of its allowance."""
    if math.isnan(point.gap):
        return math.inf
    return point.gap / max(point.allowance, math.ulp(1.0) ** 2)


def _scale_of(points: Sequence[Point]) -> LogScale:
    return LogScale([*(point.gap for point in points), *(point.allowance for point in points)])


# The chart


def _chart(comparison: RunComparison, scale: LogScale, blamed: int | None) -> Chart:
    calls = comparison.calls
    drawn = _worst_of_stretches(calls, blamed)
    places = np.array(drawn) + 0.5
    gaps = np.array([scale.height(calls[position].gap) for position in drawn])
    remark = "the difference of each call, in its worst result"
    if len(drawn) < len(calls):
        remark = f"the difference of the worst call among each {math.ceil(len(calls) / _MAX_POINTS):,}"
    all_series = [Series((), places, gaps, None, palette.SELECTED, remark=remark, dot=4)]

    # The area reaches both edges, so that a single call has one too.
    edges = np.array([0, *places, len(calls)])
    allowed = np.array([scale.height(calls[position].allowance) for position in (drawn[0], *drawn, drawn[-1])])
    all_series.append(
        Series((), edges, allowed, Band(np.zeros_like(allowed), allowed), remark="what rounding explains")
    )

    if blamed is not None:
        call, index = calls[blamed], drawn.index(blamed)
        mark = Series((), places[[index]], gaps[[index]], None, palette.CULPRIT, frame=call.frame, dot=10)
        mark.remark = f"the first difference: {call.name}"
        all_series.insert(0, mark)
    title = f"Between {comparison.names[0]} and {comparison.names[1]}, call by call"
    return Chart(title, (), all_series, len(calls), ticks=Ticks(_counts(len(calls)), scale.ticks()))


def _worst_of_stretches(calls: Sequence[Point], blamed: int | None) -> list[int]:
    """Choose the positions to draw. An average would hide the one call that stands out."""
    borders = {*range(0, len(calls), math.ceil(len(calls) / _MAX_POINTS)), len(calls)}
    if blamed is not None:
        borders |= {blamed, blamed + 1}
    positions = []
    for start, end in itertools.pairwise(sorted(borders)):
        positions.append(max(range(start, end), key=lambda position: _excess(calls[position])))
    return positions


def _counts(count: int) -> list[Tick]:
    """Put ticks on the first call and on round numbers."""
    power = 10 ** math.floor(math.log10(max(1, count / _MAX_TICKS)))
    step = next(power * digit for digit in (1, 2, 5, 10) if power * digit * _MAX_TICKS >= count)
    return [Tick(number - 0.5, f"{number:,}") for number in sorted({1, *range(step, count + 1, step)})]


# The tables


def _operations(difference: FirstDifference, scale: LogScale) -> PanelTable:
    points = difference.operations
    blamed = {position for position, point in enumerate(points) if point.is_blamed}
    kept = [points[position] for position in rows_to_keep(len(points), blamed, _MAX_OPERATIONS)]
    lines = [_line(point, scale, is_cause=point.is_blamed) for point in kept]
    caption = f"The operations of {difference.title}, around the first that differs"
    return PanelTable(_header("operation"), lines, caption, left_out(len(points), len(lines), "operation"))


def _arrays(points: Iterable[Point], noun: str, scale: LogScale, *, holds_cause: bool) -> PanelTable:
    ordered = sorted(points, key=lambda point: (point.is_blamed, _excess(point)), reverse=True)
    most = _MAX_ARRAYS if holds_cause else _MAX_OTHER_ARRAYS
    lines = []
    for point in ordered[:most]:
        lines.append(_line(point, scale, is_cause=holds_cause and point.is_blamed))
    footer = left_out(len(ordered), len(lines), noun)
    if differing := sum(point.is_blamed for point in ordered[most:]):
        footer = joined(", ", [footer, f"{differing:,} of them with a difference"])
    return PanelTable(_header(noun), lines, f"Its {noun}s, the clearest difference first", footer)


def _header(noun: str) -> list[str]:
    return ["differs by", "rounding explains", "", noun, "shape", "where"]


def _line(point: Point, scale: LogScale, *, is_cause: bool = False) -> PanelLine:
    figures = [percent(point.gap), percent(point.allowance)]
    line = PanelLine([*figures, "", _shortened(point.name), point.shape, place_of(point.frame)], frame=point.frame)
    explained = min(scale.height(point.gap), scale.height(point.allowance))
    line.bar = round(explained, 3), round(scale.height(point.gap) - explained, 3)
    if is_cause:
        line.look = "divergence"
    elif point.is_blamed or _excess(point) > 1:
        line.look = "differs"
    return line


def _shortened(name: str, width: int = 100) -> str:
    """Cut a name in its middle, since the leaves of a deep tree differ only at their ends."""
    if len(name) <= width:
        return name
    return clipped(name, width // 2) + name[-width // 2 :]
