"""Place delays in time, for the pictures."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from allranks.diagnosis.delays.gaps import least_excess, usual_gap
from allranks.diagnosis.delays.table import Delays, Holdup
from allranks.diagnosis.delays.timings import timed_records
from allranks.trace.cell import Cell
from allranks.trace.entries.timing import Spent, Timing
from allranks.trace.records import Flag
from allranks.trace.timing.rounds import RoundCutter, Rounds
from allranks.trace.timing.steady import SteadyRun


class StepTimes(NamedTuple):
    """The mean step in each period in which one ended."""

    times: np.ndarray  # the period's end, in nanoseconds on the rank's clock
    seconds: np.ndarray
    own: np.ndarray  # without the waits


def step_times(timing: Timing) -> StepTimes:
    sums = timing.periods
    calls = np.array(sums.calls)
    periods = np.flatnonzero(calls)
    steps = calls[periods] * max(timing.steps - 1, 1) / max(timing.calls, 1)
    own, waited = np.array(sums.own)[periods], np.array(sums.waited)[periods]
    times = timing.began + ((periods + 1) * sums.period * 1e9).astype(np.int64)
    return StepTimes(np.minimum(times, timing.ended), (own + waited) / steps, own / steps)


def lost_intervals(cell: Cell, delays: Delays, rank: int) -> np.ndarray:
    """Return the start and end of each interval for which a rank was late, as far as its records are still there.

    The records do not say where in a gap the excess lay, so it is put at the end.
    """
    holdup = next((holdup for holdup in delays.holdups if rank in holdup.ranks), None)
    cutter = RoundCutter(rank, cell.tables)
    rounds = cutter.cut(timed_records(cell.ranks[rank]))
    if holdup is None or rounds is None:
        return np.zeros((0, 2), np.int64)
    rounds, timing = SteadyRun().pick(rounds), delays.timings[rank]
    if holdup.losses[0].spot.spent is Spent.DEVICE and 2 * holdup.ranks[rank] > timing.own:
        return _in_launches(rounds, holdup, timing)

    compared = timing if holdup.is_in_turn else delays.timings[holdup.peer]
    keys = np.array([call.key for call in cutter.calls])
    lost = np.zeros(len(rounds))
    for gaps in timing.gaps:
        usual = usual_gap(compared, gaps)
        least = max(least_excess(gaps, usual), holdup.ranks[rank] / gaps.count / 4)
        is_between = (keys[rounds.previous] == gaps.after.key) & (keys[rounds.call] == gaps.before.key)
        is_late = is_between & (rounds.gaps > usual + least)
        lost[is_late] = rounds.gaps[is_late] - usual
    return _ending_at(rounds.arrived, lost)


def _in_launches(rounds: Rounds, holdup: Holdup, timing: Timing) -> np.ndarray:
    share = min(holdup.seconds / max(timing.in_programs, 1e-9), 1.0)
    return _ending_at(rounds.ended, np.where(rounds.flags & Flag.LAUNCH > 0, rounds.waits * share, 0))


def _ending_at(ends: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    return np.stack([ends - (seconds * 1e9).astype(np.int64), ends], axis=1)[seconds > 0]
