"""How long a wait is usual in a trace. A job whose steps are slow shows that by the waits which have ended."""

from __future__ import annotations

from allranks.trace.cell import Cell
from allranks.trace.masks import is_progress

_MARGIN = 2.0  # steps vary


def longest_wait(cell: Cell) -> float:
    """The seconds of the longest communication that any rank has completed; 0 if there is none."""
    longest = 0
    for seen in cell.ranks.values():
        durations = seen.events["end"] - seen.events["start"]
        longest = max(longest, int(durations[is_progress(seen.events)].max(initial=0)))
    return longest / 1e9


def usual_wait(cell: Cell) -> float:
    """The seconds up to which a wait is this job's ordinary pace, and so no sign of a hang."""
    return _MARGIN * longest_wait(cell)
