"""Find ranks that are slow in different parts of a step. Their loads may be equal, yet the job pays for both.

One may have a slow loader in every step, while another writes a checkpoint now and then, or between other calls.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from allranks.diagnosis.delays.gaps import median_gap
from allranks.diagnosis.delays.loads import Load, shares_of_excess
from allranks.trace.entries.timing import Gaps

_LEAST_SHARE = 0.03  # of the run, for one part of a step
_LEAST_RATIO = 1.2  # to the typical rank's time in that part
_LEAST_WAITED_FOR = 0.75
_NEGLIGIBLE_SHARE = 0.1

_Pair = tuple[int, int]  # the keys of two calls


def due_by_phase(peers: Sequence[Load]) -> dict[int, float]:
    """Return the seconds that are due to each rank if the parts of a step are judged apart.

    That is right only if each rank has waited for the parts of the others. Otherwise this returns nothing.
    """
    by_rank = {load.rank: _gaps_by_pair(load) for load in peers}
    pairs = set.intersection(*(set(gaps) for gaps in by_rank.values()))
    if not pairs or not all(_is_in_lockstep(load, peers[0]) for load in peers):
        return {}
    due = dict.fromkeys(by_rank, 0.0)
    needless_waits = dict.fromkeys(by_rank, 0.0)
    for pair in pairs:
        at_best = min(gaps[pair].at_best for gaps in by_rank.values())
        regular, irregular = {}, {}
        for load in peers:
            gaps = by_rank[load.rank][pair]
            regular[load.rank] = min(gaps.count * median_gap(gaps), gaps.seconds) * load.scale
            irregular[load.rank] = gaps.seconds * load.scale - regular[load.rank]
            needless_waits[load.rank] += (gaps.waited - gaps.count * at_best) * load.scale
        for part in (regular, irregular):
            for rank, seconds in _excess(part, peers[0].run_seconds).items():
                due[rank] += seconds

    total = sum(due.values())
    late = {rank: seconds for rank, seconds in due.items() if seconds}
    if len(late) < 2:
        return {}
    waited_for = min(needless_waits[rank] / (total - due[rank]) for rank in due)
    if waited_for < _LEAST_WAITED_FOR:
        return {}
    return {rank: seconds * min(waited_for, 1.0) for rank, seconds in late.items()}


def _gaps_by_pair(load: Load) -> dict[_Pair, Gaps]:
    return {(gaps.after.key, gaps.before.key): gaps for gaps in load.timing.gaps}


def _is_in_lockstep(load: Load, other: Load) -> bool:
    """A root may have a phase of its own by design, and a host that works ahead may hide one."""
    timing = load.timing
    is_plain = max(timing.as_root, timing.ahead) < _NEGLIGIBLE_SHARE * timing.seconds
    return is_plain and set(timing.keys) == set(other.timing.keys)


def _excess(seconds: Mapping[int, float], run_seconds: float) -> dict[int, float]:
    typical = statistics.median_low(seconds.values())
    limit = max(typical + _LEAST_SHARE * run_seconds, typical * _LEAST_RATIO)
    late = {rank: each for rank, each in seconds.items() if each > limit}
    return shares_of_excess(late, max(each for each in seconds.values() if each <= limit))
