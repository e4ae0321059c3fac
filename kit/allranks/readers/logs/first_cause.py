"""Merge the first cause with the same failure on other ranks, and find its culprits, if the log names any."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from allranks.diagnosis.faults import Cause
from allranks.readers.logs.failures import Failure
from allranks.readers.logs.progress import Progress
from allranks.runtimes.messages import Role

_MAX_SUPPORT = 2  # lines of other ranks that are quoted too


def first_cause(failures: Sequence[Failure], ranks: set[int], progress: Progress) -> Failure:
    """Return the first of the standing failures, with all that the others add. `ranks` are those seen in the log."""
    first = failures[0]
    same = [failure for failure in failures if is_same(failure, first)]
    others = [failure for failure in failures if not is_same(failure, first)]
    named = set(first.culprits)
    lines = list(first.lines)
    for failure in same[1:]:
        if not failure.culprits <= named and len(lines) < len(first.lines) + _MAX_SUPPORT:
            lines.append(failure.line)
        named |= failure.culprits

    culprits = frozenset(named)
    if culprits:
        support = [other for other in others if other.role <= Role.LOSS and other.culprits == culprits][:1]
        lines += [other.line for other in support]
    elif witness := _witness(first, len(same), others):
        culprits = witness.culprits if first.cause is Cause.CRASH else witness.leavers
        lines += witness.lines
    merged = replace(first, culprits=culprits, lines=sorted(set(lines)))
    is_everywhere = len(culprits) > 1 and len(culprits) > max(ranks)
    if is_everywhere and (first.cause in (Cause.ERROR, Cause.RUNTIME) or first.may_echo):
        return _without_blame(merged)
    if first.may_echo and first.cause is Cause.CRASH and not progress.ran_before(first.line):
        return _without_blame(merged)  # the last lines of a failed JAX job are the aborts of the innocent
    if not culprits and len(same) > 1 and first.cause is Cause.ERROR:
        return replace(merged, summary=first.summary.replace("{ranks}", "several processes"))
    return merged


def is_same(failure: Failure, first: Failure) -> bool:
    if failure.site or first.site:  # an exception's message may hold a rank's own values
        return failure.site == first.site and failure.summary.split(":")[0] == first.summary.split(":")[0]
    return (failure.role, failure.summary) == (first.role, first.summary)


def _without_blame(failure: Failure) -> Failure:
    return replace(failure, summary=failure.headline, culprits=frozenset())


def _witness(failure: Failure, count: int, others: Sequence[Failure]) -> Failure | None:
    """Return a failure that gives the rank of one that has none, and that was seen `count` times."""
    if failure.role > Role.LOSS:
        return None
    losses = [other for other in others if other.role is Role.LOSS]
    if failure.cause is Cause.CRASH:
        return next((loss for loss in losses if loss.cause is Cause.CRASH and loss.culprits), None)
    exceptions = count + sum(other.is_exception for other in others)
    leavers = {rank for loss in losses for rank in loss.leavers}
    if failure.cause is Cause.ERROR and exceptions == 1 and len(leavers) == 1:
        return next(loss for loss in losses if loss.leavers)
    return None
