"""The list of notes. A new note is a function from the evidence to its sentences, and a line in `NOTES`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.notes import (
    blind_spots,
    buffering,
    compiling,
    endings,
    memory,
    nans,
    order,
    recompiles,
    results,
    startup,
    values,
    waits,
)
from allranks.trace.cause import FAILURES, Cause


class NoteRule(NamedTuple):
    write: Callable[[Evidence], Iterable[str]]
    applies: Callable[[str], bool]  # to a verdict with this cause


def _always(cause: str) -> bool:
    return True


def _without_finding(cause: str) -> bool:
    return cause == Cause.NONE


def _with_finding(cause: str) -> bool:
    return cause != Cause.NONE


def _after_failure(cause: str) -> bool:
    return cause in FAILURES


def _at_most_values(cause: str) -> bool:
    return cause in (Cause.NONE, Cause.VALUES)


def _unless_compile(cause: str) -> bool:
    return cause != Cause.COMPILE


def _unless_mismatch(cause: str) -> bool:
    return cause != Cause.MISMATCH


# In the order in which a verdict shows them.
NOTES = [
    # How the job started
    NoteRule(startup.cpus_for_accelerators, _always),
    NoteRule(startup.processes_that_never_joined, _unless_mismatch),
    NoteRule(startup.jobs_of_one, _always),
    NoteRule(startup.children_that_initialize, _unless_mismatch),
    # What was not seen or not checked
    NoteRule(blind_spots.gaps, _always),
    NoteRule(blind_spots.problems, _always),
    NoteRule(blind_spots.custom_calls, _always),
    NoteRule(blind_spots.skipped_values, _always),
    NoteRule(waits.let_through_for_a_peer, _always),
    NoteRule(waits.let_through_on_suspicion, _with_finding),
    NoteRule(compiling.calls_while_tracing, _unless_compile),
    # What went wrong on all ranks alike
    NoteRule(nans.nan_results, _always),
    NoteRule(results.discarded_results, _at_most_values),
    # Where the ranks were at the end
    NoteRule(endings.stopped_by_timeout, _after_failure),
    NoteRule(endings.stopped_by_interrupt, _without_finding),
    NoteRule(endings.unfinished_trace, _without_finding),
    NoteRule(memory.cut_off_at_limit, _without_finding),
    NoteRule(endings.still_starting, _without_finding),
    NoteRule(endings.waiting_at_exit, _without_finding),
    NoteRule(endings.lone_worlds, _without_finding),
    NoteRule(endings.deaths_after_exit, _without_finding),
    # What ran here, but is slow, or may hang or be wrong elsewhere
    NoteRule(memory.leaks, _always),
    NoteRule(recompiles.recompiles, _without_finding),
    NoteRule(compiling.other_programs, _at_most_values),
    NoteRule(compiling.lone_compilations, _without_finding),
    NoteRule(compiling.deserialised_programs, _without_finding),
    NoteRule(compiling.other_tunings, _without_finding),
    NoteRule(compiling.other_locations, _without_finding),
    NoteRule(order.other_orders, _without_finding),
    NoteRule(order.racing_threads, _without_finding),
    NoteRule(order.unchecked_threads, _without_finding),
    NoteRule(waits.holdups, _without_finding),
    NoteRule(values.unequal_keys, _without_finding),
    NoteRule(values.rounded_copies, _without_finding),
    NoteRule(values.own_copies, _without_finding),
    NoteRule(values.same_data_everywhere, _without_finding),
    NoteRule(endings.open_requests, _without_finding),
    NoteRule(buffering.buffered_sends, _without_finding),
    NoteRule(values.excused_copies, _without_finding),
    NoteRule(values.unfetched_copies, _without_finding),
]


def notes(evidence: Evidence, cause: str) -> Iterator[str]:
    """The notes of a verdict with this cause."""
    for rule in NOTES:
        if rule.applies(cause):
            yield from rule.write(evidence)
