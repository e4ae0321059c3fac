"""Compare one rank's gaps between two calls with another's."""

from __future__ import annotations

import numpy as np

from allranks.trace.entries.timing import Gaps, Timing
from allranks.trace.timing.histograms import typical_length


def usual_gap(timing: Timing, like: Gaps) -> float:
    """The median of a rank's gaps between the same two lines. If it has none, that of its gaps in each step."""
    for gaps in timing.gaps:
        if (str(gaps.after.frame), str(gaps.before.frame)) == (str(like.after.frame), str(like.before.frame)):
            return median_gap(gaps)
    return max((median_gap(gaps) for gaps in timing.gaps if 2 * gaps.count >= timing.steps), default=0.0)


def median_gap(gaps: Gaps) -> float:
    shorter = 0
    for lengths in gaps.lengths:
        shorter += lengths.count
        if 2 * shorter >= gaps.count:
            return lengths.seconds / lengths.count
    return 0.0


def least_excess(gaps: Gaps, usual: float) -> float:
    """The excess over `usual` from which on one of these gaps counts as late: a quarter of the typical excess."""
    counts = np.array([lengths.count for lengths in gaps.lengths])
    excess = np.array([lengths.seconds for lengths in gaps.lengths]) / counts - usual
    return typical_length(excess[excess > 0], counts[excess > 0]) / 4


def steps_with_excess(gaps: Gaps, usual: float, steps: int) -> int:
    limit = usual + least_excess(gaps, usual)
    count = sum(lengths.count for lengths in gaps.lengths if lengths.seconds / lengths.count > limit)
    if count >= steps - 1:  # the first step is not measured
        return steps
    return max(count, 1)
