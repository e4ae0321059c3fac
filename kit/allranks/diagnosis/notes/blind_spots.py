"""Notes on what was not seen or not checked, and so limits what the verdict can claim."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.traffic import comms
from allranks.errors import without_magics


def gaps(evidence: Evidence) -> Iterable[str]:
    return evidence.cell.gaps


def problems(evidence: Evidence) -> Iterable[str]:
    cell = evidence.cell
    if cell.in_notebook:
        return cell.problems
    return [without_magics(problem) for problem in cell.problems]


def custom_calls(evidence: Evidence) -> Iterable[str]:
    return comms.unseen_calls(evidence.cell)


def skipped_values(evidence: Evidence) -> Iterator[str]:
    cell = evidence.cell
    if cell.no_values and any(seen.numbers for seen in cell.ranks.values()):
        yield "Values were not compared between ranks, as they are not under `diff` or with --no-values."
    elif cell.no_values:
        yield "Values were not compared between ranks, because of --no-values."
