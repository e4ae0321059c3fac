"""The two structures that every cause, the supervisor and the views read."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping

from allranks.diagnosis.delays.judgement import delays_of
from allranks.diagnosis.delays.table import Delays
from allranks.diagnosis.divergence.differences import Difference, Edit, find_differences
from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.grouping import Variant, variants
from allranks.diagnosis.logs.first_cause import WeighedFailures, weigh_failures
from allranks.diagnosis.memory.leaks import Leak, find_leaks
from allranks.diagnosis.numbers.outcome import RunComparison
from allranks.diagnosis.pairing.alignment import align
from allranks.diagnosis.pairing.deserialised import with_copies_paired
from allranks.diagnosis.pairing.digests import Comparison, unequal_digests
from allranks.diagnosis.pairing.threads import with_threads_paired
from allranks.diagnosis.state.lifecycle import meeting
from allranks.diagnosis.state.stacks import current_line
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.masks import first_of_each, has_flag


class Evidence:
    """A cell, with the alignment of each group and the wait-for graph of all ranks."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell = with_threads_paired(with_copies_paired(cell))
        self.alignments = align(cell)
        self.graph = WaitGraph(cell, self.alignments)
        self._flagged: dict[int, list[list[Call]]] = {}

    @functools.cached_property
    def differences(self) -> list[Difference]:
        """The calls at which the ranks diverge: at most one for each group."""
        return find_differences(self.graph)

    @functools.cached_property
    def logged_failures(self) -> WeighedFailures:
        return weigh_failures(self.cell)

    @functools.cached_property
    def unequal_digests(self) -> list[Comparison]:
        """The inputs and results of launches that differ between ranks."""
        return list(unequal_digests(self.cell))

    @functools.cached_property
    def leaks(self) -> list[Leak]:
        """The ranks whose memory grows steadily, the fastest first."""
        return find_leaks(self.cell)

    @functools.cached_property
    def delays(self) -> Delays:
        """Who held the job up."""
        return delays_of(self.cell)

    @functools.cached_property
    def comparison(self) -> RunComparison:
        """Of a cell that has a `pair`."""
        from allranks.diagnosis.numbers.comparison import compare  # few verdicts need it

        assert self.cell.pair
        return compare(self.cell, self.cell.pair)

    @functools.cached_property
    def diverged(self) -> set[int]:
        """The ranks that have made a call in which ranks differ. Whatever befalls them later may be its effect."""
        ranks: set[int] = set()
        for difference in self.differences:
            if difference.waited is None:
                ranks.update(difference.calls)
        return ranks

    def follows_a_difference(self, calls: Mapping[int, Call]) -> bool:
        """Whether one of these calls, by rank, is one in which ranks differ, or comes after such a call."""
        for difference in self.differences:
            for call in difference.calls.values():
                if call.rank in calls and call.start <= calls[call.rank].start:
                    return True
        return False

    def edits(self, edit: Edit) -> list[Difference]:
        """The `differences` of one kind."""
        return [difference for difference in self.differences if difference.edit is edit]

    def flagged(self, flag: int) -> list[list[Call]]:
        """For each of the first few lines that made a call with this `Flag`, the first such call of each rank."""
        if flag not in self._flagged:
            by_line: dict[Frame | None, dict[int, Call]] = defaultdict(dict)
            for rank, seen in self.cell.ranks.items():
                events = seen.events[has_flag(seen.events, flag)]
                if len(events):
                    for call in self.cell.calls(rank, first_of_each(events, "site")):
                        by_line[call.frame].setdefault(rank, call)
            self._flagged[flag] = [list(calls.values()) for calls in by_line.values()][:MOST_NOTES]
        return self._flagged[flag]

    def in_host_code(self) -> list[Variant[Frame | None]]:
        """The ranks that are still in their code, and neither wait nor are waited for, by the line where they stand."""
        lines = {}
        for rank, seen in self.cell.ranks.items():
            if not (seen.returned or seen.death or rank in self.graph.involved or meeting(seen)):
                lines[rank] = current_line(seen)
        return variants(lines)[:MOST_NOTES]
