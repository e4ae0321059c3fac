"""Decide when a job that runs on is worth a judgement, and whether its verdict ends it.

As in `timeouts`, times are seconds on the caller's clock, and nothing here may need NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

_FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 3600.0
_LONGEST_PERIOD_SECONDS = 5.0
_PERIODS_PER_AGE = 20
_LONGEST_BUCKET_PERIOD_SECONDS = 60.0  # each write there is paid for


class Backoff(NamedTuple):
    """The pause before a suspicion that has been judged is judged again."""

    until: float = -math.inf
    pause: float = _FIRST_PAUSE_SECONDS / 2


def comparison_period(poll_seconds: float, age: float, *, is_in_bucket: bool) -> float:
    """The seconds between two comparisons. Most faults begin early, so an older job is compared less often."""
    if is_in_bucket:
        return max(poll_seconds, min(age / 2, _LONGEST_BUCKET_PERIOD_SECONDS))
    return max(poll_seconds, min(age / _PERIODS_PER_AGE, _LONGEST_PERIOD_SECONDS))


def is_judgement_due(
    suspicions: Collection[Hashable], backoffs: Mapping[Hashable, Backoff], now: float, *, is_leaving: bool
) -> bool:
    """Whether to call for a judgement now. A new suspicion never waits, and none does at the rank's end."""
    if is_leaving:
        return bool(suspicions)
    return any(now >= backoffs.get(each, Backoff()).until for each in suspicions)


def backed_off(
    suspicions: Iterable[Hashable], backoffs: Mapping[Hashable, Backoff], now: float
) -> dict[Hashable, Backoff]:
    """Return the back-offs after a judgement. Each pause doubles, since rounding differs again at every launch."""
    updated = dict(backoffs)
    for each in suspicions:
        pause = min(2 * backoffs.get(each, Backoff()).pause, _LONGEST_PAUSE_SECONDS)
        updated[each] = Backoff(now + pause, pause)
    return updated


def cause_to_abort_on(causes: Iterable[str], abort_on: Collection[str]) -> str:
    """The first of a verdict's causes for which the user wants the job ended, or an empty string."""
    for cause in causes:
        if cause in abort_on:
            return cause
    return ""
