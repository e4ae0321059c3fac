"""A failure that a log tells of in words, of any cause. The log reader has already weighed it against all else."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.causes.crash import held_up_by
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Cause, Explanation, Fault, sides_of


def failures(cause: Cause, evidence: Evidence) -> Iterator[Fault]:
    failure = evidence.cell.logged_failure
    if failure and failure.cause == cause:
        waiters = held_up_by(evidence, failure.culprits)
        yield Fault(culprits=failure.culprits, calls=waiters, others=range(evidence.cell.size), site=failure.site)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    failure = evidence.cell.logged_failure
    assert failure
    return Explanation(failure.summary, sides_of(fault.calls), [failure.quotation], failure.advice)
