"""The two structures that every cause, the supervisor and the views read."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from allranks.diagnosis.alignment import align
from allranks.diagnosis.deserialised import with_copies_paired
from allranks.diagnosis.differences import Difference, Edit, find_differences
from allranks.diagnosis.digests import Comparison, unequal_digests
from allranks.diagnosis.graph import WaitGraph
from allranks.diagnosis.threads import with_threads_paired
from allranks.trace.cell import Call, Cell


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
