"""Compare one rank's gaps between two calls with another's."""

from __future__ import annotations

import numpy as np

from allranks.trace.entries.timing import Gaps, Timing
from allranks.trace.timing.histograms import typical_length


def usual_gap(timing: Timing, like: Gaps) -> float:
    """The usual length of a rank's gaps between the same two lines. If it has none, that of its gaps in each step."""
    if same := _between_same_lines(timing, like):
        return same.usual
    return max((gaps.usual for gaps in timing.gaps if 2 * gaps.count >= timing.steps), default=0.0)


def least_excess(gaps: Gaps, usual: float) -> float:
    """The excess over `usual` from which on one of these gaps counts as late: a quarter of the typical excess."""
    counts = np.array([lengths.count for lengths in gaps.lengths])
    excess = np.array([lengths.seconds for lengths in gaps.lengths]) / counts - usual
    return typical_length(excess[excess > 0], counts[excess > 0]) / 4


def latest_gaps(late: Timing, peer: Timing) -> Gaps:
    """Those in which a rank has lost most."""

    def excess(gaps: Gaps) -> float:
        if same := _between_same_lines(peer, gaps):
            return gaps.seconds - gaps.count * same.seconds / same.count
        return gaps.seconds - gaps.count * usual_gap(peer, gaps)

    return max(late.gaps, key=excess)


def late_steps(late: Timing, peer: Timing, seconds: float) -> int:
    """Count the steps in which a rank has lost these seconds."""
    gaps = latest_gaps(late, peer)
    least = seconds / gaps.count / 2
    if _least_lateness(gaps, peer) >= least:
        alike = [each for each in late.gaps if each.before == gaps.before]
        count = sum(each.count for each in alike if _least_lateness(each, peer) >= least)
    else:
        usual = usual_gap(peer, gaps)
        limit = usual + least_excess(gaps, usual)
        count = sum(lengths.count for lengths in gaps.lengths if lengths.seconds / lengths.count > limit)
    if count >= late.steps - 1:  # the first step is not measured
        return late.steps
    return max(count, 1)


def _between_same_lines(timing: Timing, like: Gaps) -> Gaps | None:
    for gaps in timing.gaps:
        if _lines(gaps) == _lines(like):
            return gaps
    return None


def _lines(gaps: Gaps) -> tuple[str, str]:
    return str(gaps.after.frame), str(gaps.before.frame)


def _least_lateness(gaps: Gaps, peer: Timing) -> float:
    """By how much even the shortest of these gaps exceed the peer's shortest."""
    same = _between_same_lines(peer, gaps)
    if same is None:
        return 0.0
    own, other = gaps.lengths[0], same.lengths[0]
    return own.seconds / own.count - other.seconds / other.count
