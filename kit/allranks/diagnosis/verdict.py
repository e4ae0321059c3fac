"""Try the rules in order of precedence, and list the root cause before whatever is independent of it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from allranks.diagnosis.causes import (
    absent,
    blocked,
    compile,
    counts,
    crash,
    cycle,
    error,
    inputs,
    logged,
    mismatch,
    misuse,
    nan,
    order,
    program,
    requests,
    runtime,
    shutdown,
    startup,
    values,
)
from allranks.diagnosis.divergence import why
from allranks.diagnosis.doubts import about_pace, doubt_about, is_early
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES, Cause, Explanation, Fault, first_frame
from allranks.diagnosis.findings import Finding, Verdict, Waiting
from allranks.diagnosis.notes.rules import notes
from allranks.diagnosis.pitfalls import well_known_reason
from allranks.diagnosis.state.lifecycle import without_failures_at_limit
from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.state.stacks import merge_stacks
from allranks.diagnosis.traffic.tally import tally
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.english import label
from allranks.trace.cell import Cell
from allranks.trace.records import Flag, State

INTERRUPT_PATIENCE = 1.0  # shorter waits are the ordinary pace of a healthy job

F = TypeVar("F", bound=Fault)


@dataclasses.dataclass
class Rule(Generic[F]):
    """One way in which a cause shows. Each rule has a type of fault of its own, hence the `Any` below."""

    cause: Cause
    find: Callable[[Evidence], Iterable[F]]
    explain: Callable[[Evidence, F], Explanation]


class Match(NamedTuple):
    rule: Rule[Any]
    fault: Fault


# Of two faults that share a rank, the earlier one here is the cause. Any that rests on waiting yields to all others.
PRECEDENCE: list[Rule[Any]] = [
    # What a log says in words
    *(Rule(cause, functools.partial(logged.failures, cause), logged.explain) for cause in Cause),
    # A job that cannot form
    Rule(Cause.MISMATCH, startup.foreign_launchers, startup.explain_launcher),
    Rule(Cause.MISMATCH, startup.unequal_arguments, startup.explain_arguments),
    # Errors that lead to calls which differ
    Rule(Cause.ERROR, error.nan_replays, error.explain_replay),
    Rule(Cause.ERROR, error.before_cleanup, error.explain),
    # Values that differ, after which ranks may go different ways
    Rule(Cause.VALUES, inputs.in_step, inputs.explain),
    Rule(Cause.NAN, nan.first_nans, nan.explain),
    Rule(Cause.MISMATCH, counts.unequal_counts, counts.explain),
    # Calls that differ, which often kill an innocent rank
    Rule(Cause.COMPILE, compile.calls_while_tracing, compile.explain_call),
    Rule(Cause.ORDER, order.moved_calls, order.explain),
    Rule(Cause.ABSENT, absent.inserted_calls, absent.explain_call),
    Rule(Cause.MISMATCH, mismatch.unequal_calls, mismatch.explain_call),
    Rule(Cause.PROGRAM, program.replaced_calls, program.explain),
    Rule(Cause.MISMATCH, misuse.wrong_types, misuse.explain_types),
    Rule(Cause.MISMATCH, mismatch.misfit_messages, mismatch.explain_message),
    Rule(Cause.VALUES, misuse.shared_buffers, misuse.explain_shared),
    Rule(Cause.VALUES, requests.changed_buffers, requests.explain_buffer),
    Rule(Cause.VALUES, values.failed_assertions, values.explain_assertion),
    # Failures that nothing led to
    Rule(Cause.ERROR, error.first_errors, error.explain),
    Rule(Cause.CRASH, crash.vanished_ranks, crash.explain_vanished),
    Rule(Cause.CRASH, crash.first_deaths, crash.explain),
    # Waits that cannot end
    Rule(Cause.RUNTIME, runtime.frozen_ranks, runtime.explain_frozen),
    Rule(Cause.COMPILE, compile.lone_compilations, compile.explain_lone),
    Rule(Cause.ABSENT, absent.appended_calls, absent.explain_call),
    Rule(Cause.MISMATCH, mismatch.misaddressed_messages, mismatch.explain_message),
    Rule(Cause.ABSENT, absent.unanswered_messages, absent.explain_message),
    Rule(Cause.CYCLE, cycle.circles, cycle.explain),
    Rule(Cause.ABSENT, startup.absent_processes, startup.explain_absent),
    # Failures that count only if nothing above explains them
    Rule(Cause.CRASH, crash.any_deaths, crash.explain),
    Rule(Cause.ERROR, error.any_errors, error.explain),
    # What a cell leaves behind
    Rule(Cause.ABSENT, absent.unreceived_messages, absent.explain_message),
    Rule(Cause.ABSENT, requests.forgotten_requests, requests.explain_forgotten),
    Rule(Cause.VALUES, inputs.out_of_step, inputs.explain),
    Rule(Cause.VALUES, values.unequal_copies, values.explain),
    # Stalls
    Rule(Cause.MISMATCH, startup.other_coordinators, startup.explain_arguments),
    Rule(Cause.BLOCKED, startup.late_processes, startup.explain_late),
    Rule(Cause.RUNTIME, startup.unconnected_processes, startup.explain_unconnected),
    Rule(Cause.RUNTIME, runtime.untraced_calls, runtime.explain_untraced),
    Rule(Cause.RUNTIME, runtime.entered_calls, runtime.explain_entered),
    Rule(Cause.COMPILE, compile.long_compilations, compile.explain_stall),
    Rule(Cause.BLOCKED, blocked.late_ranks, blocked.explain),
    Rule(Cause.BLOCKED, shutdown.held_up_exits, shutdown.explain),
    Rule(Cause.BLOCKED, shutdown.endless_exits, shutdown.explain),
    Rule(Cause.BLOCKED, shutdown.endless_teardowns, shutdown.explain),
]


def diagnose(cell: Cell, patience: float | None = None) -> Verdict:
    """A stall that lasts `patience` seconds is a finding. By default that is the cell's own timeout."""
    evidence = Evidence(crash.without_deaths_from_outside(without_failures_at_limit(_up_to_refusals(cell))))
    cell = evidence.cell
    due, suspect = _choose(evidence, patience)
    due, doubts = _without_doubts(evidence, due)
    findings = [_finding(evidence, *match) for match in due]
    remarks = [*doubts, *notes(evidence, findings[0].cause if findings else Cause.NONE)]
    if findings and cell.aftermath:
        findings[0] = dataclasses.replace(findings[0], advice=f"{findings[0].advice}\n{cell.aftermath}".strip())
    elif cell.aftermath:
        remarks.append(cell.aftermath)
    questions = [question for rule, fault in due for question in why.questions(cell, rule.cause, fault)]
    return Verdict(
        evidence=evidence,
        findings=tuple(findings),
        notes=tuple(remarks),
        suspicion=_finding(evidence, *suspect) if suspect else None,
        doubts=tuple(doubts),
        waiting=tuple(_waiting(evidence.graph)),
        questions=tuple(dict.fromkeys(questions)),
        **vars(tally(evidence)),
    )


def _choose(evidence: Evidence, patience: float | None) -> tuple[list[Match], Match | None]:
    """The faults that are findings now or, without any, the stall that has lasted longest."""
    cell = evidence.cell
    matches = [Match(rule, fault) for rule in PRECEDENCE for fault in rule.find(evidence)]
    matches = list(_independent(sorted(matches, key=lambda match: match.fault.waited is not None)))
    limit = min(patience or math.inf, cell.timeout or math.inf)
    if cell.cut == "interrupt":
        limit = INTERRUPT_PATIENCE
        if cell.recorded:  # a scheduler ends a job at any moment, also in the middle of a slow step
            limit = max(limit, usual_wait(cell))
    due = [match for match in matches if match.fault.waited is None or match.fault.waited >= limit]
    if due or not matches:
        return due, None
    longest = max(matches, key=lambda match: match.fault.waited or 0)
    if cell.cut == "timeout" or not cell.source.shows_times:  # something did not end, however short its wait looks
        return [longest], None
    return [], longest


def _without_doubts(evidence: Evidence, matches: list[Match]) -> tuple[list[Match], list[str]]:
    """The matches that the evidence decides, and a note on each of the others."""
    decided: list[Match] = []
    doubts: list[str] = []
    for match in matches:
        doubt = doubt_about(evidence.cell, match.rule.cause, match.fault)
        if not doubt:
            decided.append(match)
        elif len(doubts) < MOST_NOTES:
            held = _finding(evidence, *match)
            place = f" ({held.site})" if held.site else ""
            lasted = "" if held.waited is None else f", for {held.waited:.0f} s"
            doubts.append(f"The evidence does not decide: {held.summary}{lasted}{place}. {doubt}")
    return decided, doubts


def _up_to_refusals(cell: Cell) -> Cell:
    """What a rank does after a refusal, as in a `finally`, is our doing and no evidence."""
    ranks = dict(cell.ranks)
    for rank, seen in cell.ranks.items():
        events = seen.events
        if len(refusals := events["end"][events["state"] == State.REFUSED]):
            kept = (events["start"] <= refusals.min()) | (events["flags"] & Flag.BACKGROUND > 0)
            ranks[rank] = dataclasses.replace(seen, events=events[kept])
    return dataclasses.replace(cell, ranks=ranks)


def _independent(matches: list[Match]) -> Iterator[Match]:
    explained: set[int] = set()
    for match in matches:
        if explained.isdisjoint(match.fault.own_ranks):
            yield match
        explained |= match.fault.ranks


def _finding(evidence: Evidence, rule: Rule[F], fault: F) -> Finding:
    cell, calls, words = evidence.cell, fault.calls, rule.explain(evidence, fault)
    details = list(words.details)
    if calls and fault.waited is not None and rule.cause not in (Cause.BLOCKED, Cause.COMPILE, Cause.RUNTIME):
        details.append("Something unseen, such as a thread or a time limit, could still end this wait.")
    if is_early(cell, fault):
        details.append(f"This has lasted {fault.waited:.0f} s. {about_pace(cell)}")
    if cell.damaged and fault.culprits:
        details.append(f"Of {label(cell.damaged)} the trace is damaged or lost, so another side may be at fault.")
    advice = well_known_reason(cell, rule.cause, fault) or words.advice
    return Finding(
        **vars(dataclasses.replace(words, details=details, advice=advice)),
        cause=rule.cause,
        culprits=_blamed(cell, rule.cause, fault),
        site=fault.site or first_frame(calls[rank] for rank in (*fault.culprits, *calls) if rank in calls),
        group=fault.group,
        position=fault.position,
        waited=fault.waited,
        marks={rank: call.start for rank, call in calls.items()},
        stacks=() if fault.waited is None else merge_stacks(cell, fault.ranks),
        reason=why.reason(cell, rule.cause, fault),
    )


def _blamed(cell: Cell, cause: Cause, fault: Fault) -> tuple[int, ...]:
    """That others wait for a rank whose trace is lost does not show that it is at fault."""
    if cause is Cause.BLOCKED and cell.source.shows_ends:
        return tuple(rank for rank in fault.culprits if rank not in cell.untraced)
    return fault.culprits


def _waiting(graph: WaitGraph) -> Iterator[Waiting]:
    shared = defaultdict(list)
    for wait in graph.live:
        call = wait.call
        shared[wait.missing, call.operation_id, call.site_id, call.group_id, call.peer, call.tag].append(wait)
    for waits in shared.values():
        first, ranks = waits[0], tuple(sorted({wait.rank for wait in waits}))
        awaited = tuple(sorted(first.missing.difference(ranks) or first.missing))
        yield Waiting(ranks, awaited, first.call.describe(), first.call.frame, first.seconds, graph.stalled(first))
