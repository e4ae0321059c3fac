"""Notes on memory that grows steadily, and on a trace that breaks off at a limit."""

from __future__ import annotations

from collections.abc import Iterator

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.memory.figures import last_figures
from allranks.diagnosis.memory.wording import alike_leaks, leak_note


def leaks(evidence: Evidence) -> Iterator[str]:
    for alike in alike_leaks(evidence.leaks):
        yield leak_note(evidence.cell, alike)


def cut_off_at_limit(evidence: Evidence) -> Iterator[str]:
    """A kernel that kills a whole control group takes the agents too, so that nobody records the deaths."""
    cell = evidence.cell
    if not cell.recorded:
        return
    full = []
    for rank in cell.unfinished:
        samples = cell.ranks[rank].host_memory
        if samples and samples[-1].is_nearly_full:
            full.append(rank)
    if full:
        figures = last_figures(cell, [max(full, key=lambda rank: cell.ranks[rank].host_memory[-1].used)])
        yield f"{figures.text} If the job has ended, it may have been killed for lack of memory, with its agents."
