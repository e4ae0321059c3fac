"""Find ranks that are slow in different parts of a step. Their workloads may be equal, yet the job pays for both.

One may have a slow loader in every step, while another writes a checkpoint now and then, or between other calls.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from allranks.diagnosis.delays.certainty import scatter
from allranks.diagnosis.delays.peers import do_same_work
from allranks.diagnosis.delays.workloads import Workload, shares_of_excess
from allranks.trace.entries.timing import Gaps

_LEAST_SHARE = 0.03  # of the run, for one part of a step
_LEAST_RATIO = 1.2  # to the typical rank's time in that part
_LEAST_WAITED_FOR = 0.75
_NEGLIGIBLE_SHARE = 0.1

_Pair = tuple[int, int]  # the keys of two calls


def due_by_phase(peers: Sequence[Workload]) -> dict[int, float]:
    """Return the seconds that are due to each rank if the parts of a step are judged apart.

    That is right only if each rank has waited for the parts of the others. Otherwise this returns nothing.
    """
    by_rank = {workload.rank: _gaps_by_pair(workload) for workload in peers}
    pairs = set.intersection(*(set(gaps) for gaps in by_rank.values()))
    if not pairs or not _are_in_lockstep(peers):
        return {}
    due = dict.fromkeys(by_rank, 0.0)
    needless_waits = dict.fromkeys(by_rank, 0.0)
    margin = max(_LEAST_SHARE * peers[0].run_seconds, min(scatter(workload) for workload in peers))
    for pair in pairs:
        at_best = min(gaps[pair].at_best for gaps in by_rank.values())
        regular, irregular = {}, {}
        for workload in peers:
            gaps = by_rank[workload.rank][pair]
            regular[workload.rank] = min(gaps.count * gaps.usual, gaps.seconds) * workload.scale
            irregular[workload.rank] = gaps.seconds * workload.scale - regular[workload.rank]
            needless_waits[workload.rank] += (gaps.waited - gaps.count * at_best) * workload.scale
        for part in (regular, irregular):
            for rank, seconds in _excess(part, margin).items():
                due[rank] += seconds

    total = sum(due.values())
    late = {rank: seconds for rank, seconds in due.items() if seconds}
    if len(late) < 2:
        return {}
    waited_for = min(needless_waits[rank] / (total - due[rank]) for rank in due)
    if waited_for < _LEAST_WAITED_FOR:
        return {}
    return {rank: seconds * min(waited_for, 1.0) for rank, seconds in late.items()}


def _gaps_by_pair(workload: Workload) -> dict[_Pair, Gaps]:
    return {(gaps.after.key, gaps.before.key): gaps for gaps in workload.timing.gaps}


def _are_in_lockstep(peers: Sequence[Workload]) -> bool:
    """Whether all have the same phases. A host that works ahead may hide one, and a root may have its own."""
    timings = [workload.timing for workload in peers]
    first = timings[0]
    for timing in timings:
        if set(timing.keys) != set(first.keys) or timing.ahead >= _NEGLIGIBLE_SHARE * timing.seconds:
            return False
    if any(timing.as_root >= _NEGLIGIBLE_SHARE * timing.seconds for timing in timings):
        return all(do_same_work(timing, first) for timing in timings)
    return True


def _excess(seconds: Mapping[int, float], margin: float) -> dict[int, float]:
    typical = statistics.median_low(seconds.values())
    limit = max(typical + margin, typical * _LEAST_RATIO)
    late = {rank: each for rank, each in seconds.items() if each > limit}
    return shares_of_excess(late, max(each for each in seconds.values() if each <= limit))
