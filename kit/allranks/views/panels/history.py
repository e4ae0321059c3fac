"""The panel of step time and memory by rank, over the whole run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from allranks.diagnosis.delays.timeline import step_times
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.memory.leaks import Leak
from allranks.diagnosis.memory.limits import Limits, SharedLimit, samples_of
from allranks.diagnosis.memory.wording import time_left_text
from allranks.english import size_text
from allranks.trace.entries.memory import MemoryUse
from allranks.views import palette
from allranks.views.charts import BYTES, POINTS, SECONDS, Band, Chart, Curve, Limit, Series, series_by_rank, series_of
from allranks.views.lateness import late_ranks
from allranks.views.panels.parts import Panel
from allranks.views.spans import origins
from allranks.views.timeline import Timeline

_SHORTEST_SECONDS = 1.0  # a series that is any shorter has no course to show


def history_panel(evidence: Evidence, timeline: Timeline) -> Panel:
    origin_of = origins(evidence.cell)
    charts = [
        _step_chart(evidence, origin_of, timeline.extent),
        _memory_chart(evidence, origin_of, timeline.extent, on_device=False),
        _memory_chart(evidence, origin_of, timeline.extent, on_device=True),
    ]
    return Panel("history", "Over the run", charts=[chart for chart in charts if chart])


def _step_chart(evidence: Evidence, origin_of: Mapping[int, int], extent: float) -> Chart | None:
    """Ranks that meet in each step all take equally long over it, so only their own time shows who is late."""
    whole, own = {}, {}
    for rank, timing in evidence.delays.timings.items():
        steps = step_times(timing)
        if len(steps.times) > 1 and timing.span >= _SHORTEST_SECONDS:
            times = (steps.times - origin_of[rank]) / 1e9
            whole[rank], own[rank] = Curve(times, steps.seconds), Curve(times, steps.own)
    if not whole:
        return None
    all_series = series_by_rank(own, list(late_ranks(evidence)), palette.LATE)
    for series in all_series:
        series.remark = "own time, without waits"
    step = series_of(whole, list(whole))
    step.colour, step.remark = palette.SELECTED, "the whole step"
    step.band = Band(np.zeros_like(step.median), step.median)  # an area, since a late rank's line would cover a line
    return Chart("Time per step", SECONDS, [*all_series, step], extent)


def _memory_chart(evidence: Evidence, origin_of: Mapping[int, int], extent: float, *, on_device: bool) -> Chart | None:
    curves = {}
    for rank, seen in evidence.cell.ranks.items():
        samples = samples_of(seen, on_device=on_device)
        if samples and samples[-1].time - samples[0].time >= _SHORTEST_SECONDS * 1e9:
            curves[rank] = _memory_curve(samples, origin_of[rank])
    if not curves:
        return None
    leaks = {leak.rank: leak for leak in evidence.leaks if leak.on_device == on_device and leak.rank in curves}
    all_series = series_by_rank(curves, list(leaks), palette.GROWS)
    for series in all_series:
        _describe_memory(series, curves, leaks)

    chart = Chart("Memory on the device" if on_device else "Memory on the host", BYTES, all_series, extent)
    if leaks:
        leak = min(leaks.values(), key=lambda leak: leak.seconds_left)
        if leak.limit:
            chart.limit = _limit(leak.limit, leak.used)
    else:
        fullest = max(curves, key=lambda rank: curves[rank].values[-1])
        if limits := Limits(evidence.cell, on_device=on_device).of(fullest):
            chart.limit = _limit(limits[0], int(curves[fullest].values[-1]))
    return chart


def _memory_curve(samples: Sequence[MemoryUse], origin: int) -> Curve:
    stride = math.ceil(len(samples) / POINTS)
    kept = samples[::-stride][::-1]  # counted from the last, which matters most
    return Curve(np.array([each.time - origin for each in kept]) / 1e9, np.array([each.used for each in kept], float))


def _describe_memory(series: Series, curves: Mapping[int, Curve], leaks: Mapping[int, Leak]) -> None:
    growing = [leaks[rank] for rank in series.ranks if rank in leaks]
    if growing:
        leak = max(growing, key=lambda leak: leak.growth.per_second)
        bound = "up to " if len(growing) > 1 else ""
        series.remark = f"grows by {bound}{size_text(round(leak.growth.per_second))}/s"
        if leak.site:
            series.frame = leak.site
            series.remark += f" at {leak.site}"
        if leak.limit:
            series.remark += f", {time_left_text(leak.seconds_left)} from the limit"
        return
    fullest = max(series.ranks, key=lambda rank: curves[rank].values.max())
    series.remark = f"at most {size_text(int(curves[fullest].values.max()))}"
    if len(series.ranks) > 1:
        series.remark += f", on rank {fullest}"


def _limit(limit: SharedLimit, used: int) -> Limit:
    """Place a limit where a rank that has `used` so much would reach it. Other processes may have taken a part."""
    whole = f"the {limit.of}'s limit of {size_text(limit.size)}"
    reach = min(limit.size, used + limit.room)
    if size_text(reach) == size_text(limit.size):
        return Limit(limit.size, whole)
    return Limit(reach, f"{whole}, less what others use: {size_text(reach)}")
