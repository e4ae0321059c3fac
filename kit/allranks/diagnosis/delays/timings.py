"""Get the sums of a cell's ranks: those that their agents have kept, or else those of the records that are left."""

from __future__ import annotations

import numpy as np

from allranks.trace.cell import Cell, Events, RankCell
from allranks.trace.entries.timing import Timing
from allranks.trace.reading.rings import select
from allranks.trace.records import State
from allranks.trace.timing.sums import TimingSums
from allranks.trace.timing.threads import LoopThread

_MOST_SUMMED = 64  # ranks, since each takes milliseconds


def timings_of(cell: Cell) -> dict[int, Timing]:
    """Return the sums of the ranks that have a steady run."""
    if not cell.source.shows_times:
        return {}
    stored = {rank: seen.timing for rank, seen in cell.ranks.items() if seen.timing}
    others = [seen for seen in cell.ranks.values() if not seen.timing and not seen.torn]
    for seen in _worth_summing(others):
        sums = TimingSums(cell.number, seen.rank, cell.tables)
        sums.add(timed_records(seen))
        if timing := sums.timing():
            stored[seen.rank] = timing
    return dict(sorted(stored.items()))


def timed_records(seen: RankCell) -> Events:
    """Those of the loop's thread since the rank's last suspension or prompt, since a cell tells of no earlier one."""
    return LoopThread().pick(select(seen.events, seen.events["start"] >= seen.resumed))


def _worth_summing(ranks: list[RankCell]) -> list[RankCell]:
    """Of many, take those that waited least, and more that stand for the rest."""
    if len(ranks) <= _MOST_SUMMED:
        return ranks
    ranks = sorted(ranks, key=_mean_wait)
    suspects = _MOST_SUMMED // 3
    others = np.linspace(suspects, len(ranks) - 1, _MOST_SUMMED - suspects).astype(int)
    return ranks[:suspects] + [ranks[index] for index in others]


def _mean_wait(seen: RankCell) -> float:
    events = seen.events
    waits = (events["end"] - events["start"])[events["state"] == State.DONE]
    if not len(waits):
        return np.inf
    return float(waits.mean())
