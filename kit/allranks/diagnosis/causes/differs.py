"""`differs`: two runs give other numbers than rounding explains. `diagnosis/numbers` does the work."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault


def first_differences(evidence: Evidence) -> Iterator[Fault]:
    if difference := evidence.comparison.difference:
        yield Fault(site=difference.site)


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    assert evidence.comparison.difference
    return evidence.comparison.difference.words
