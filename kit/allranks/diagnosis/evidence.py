"""The two structures that every cause, the supervisor and the views read."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from allranks.diagnosis.divergence.differences import Difference, Edit, find_differences
from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.pairing.alignment import align
from allranks.diagnosis.pairing.deserialised import with_copies_paired
from allranks.diagnosis.pairing.digests import Comparison, unequal_digests
from allranks.diagnosis.pairing.threads import with_threads_paired
from allranks.diagnosis.state.lifecycle import meeting
from allranks.diagnosis.state.stacks import current_line
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.ranges import alike
from allranks.trace.cell import Call, Cell
from allranks.trace.entries import Frame


class Evidence:
    """A cell, with the alignment of each group and the wait-for graph of all ranks."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell = with_threads_paired(with_copies_paired(cell))
        self.alignments = align(cell)
        self.graph = WaitGraph(cell, self.alignments)

    @functools.cached_property
    def differences(self) -> list[Difference]:
        return find_differences(self.graph)

    @functools.cached_property
    def unequal_digests(self) -> list[Comparison]:
        return list(unequal_digests(self.cell))

    @functools.cached_property
    def parted(self) -> set[int]:
        """The ranks that have made a call in which ranks differ. Whatever befalls them later may be its effect."""
        return {rank for difference in self.differences if difference.waited is None for rank in difference.calls}

    def follows_a_difference(self, calls: Mapping[int, Call]) -> bool:
        """Whether one of these calls, by rank, is one in which ranks differ, or comes after such a call."""
        differing = (call for difference in self.differences for call in difference.calls.values())
        return any(call.rank in calls and call.start <= calls[call.rank].start for call in differing)

    def edits(self, edit: Edit) -> list[Difference]:
        return [difference for difference in self.differences if difference.edit is edit]

    def in_host_code(self) -> list[tuple[list[int], Frame | None]]:
        """The ranks that are still in their code, and neither wait nor are waited for, with the line of each group."""
        lines = {}
        for rank, seen in self.cell.ranks.items():
            if not (seen.returned or seen.death or rank in self.graph.involved or meeting(seen)):
                lines[rank] = current_line(seen)
        return [(ranks, lines[ranks[0]]) for ranks in alike(lines)[:MOST_NOTES]]
