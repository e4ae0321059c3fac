"""Try the rules in order of precedence, and list the root cause before whatever is independent of it."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from allranks.diagnosis.causes import lone_processes
from allranks.diagnosis.causes.inputs import UnequalValue
from allranks.diagnosis.causes.outside_deaths import without_deaths_from_outside
from allranks.diagnosis.divergence import why
from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.divergence.slips import Slipped
from allranks.diagnosis.doubts import about_pace, doubt_about, is_early, rests_on_unpaired_calls
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import MOST_NOTES, Explanation, Fault, first_frame
from allranks.diagnosis.findings import Finding, Verdict, Waiting
from allranks.diagnosis.forks import Callers
from allranks.diagnosis.grouping import all_of, only
from allranks.diagnosis.hosts import hosts_of, hosts_sentence, spans_hosts
from allranks.diagnosis.logs.dumps import with_dumps
from allranks.diagnosis.logs.hangs import are_waits_undecided
from allranks.diagnosis.logs.notes import remarks_on_log
from allranks.diagnosis.notes.rules import notes
from allranks.diagnosis.pairing.callers import callers_of
from allranks.diagnosis.pitfalls import well_known_reason
from allranks.diagnosis.precedence import PRECEDENCE
from allranks.diagnosis.rule import Needs, Remarks, Rule, StatedFault
from allranks.diagnosis.sightings.notes import remarks_on_sightings
from allranks.diagnosis.state.lifecycle import without_failures_at_limit
from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.state.stacks import MergedStack, merge_stacks
from allranks.diagnosis.steps import step_reached
from allranks.diagnosis.traffic.tally import tally
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.english import label
from allranks.trace.cause import FAILURES, STALLS, Cause
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame
from allranks.trace.entries.variables import Question
from allranks.trace.masks import has_flag
from allranks.trace.records import Flag, State

INTERRUPT_PATIENCE = 1.0  # shorter waits are the ordinary pace of a healthy job


class _Match(NamedTuple):
    """A fault, and the rule that found it."""

    rule: Rule[Any]
    fault: Fault

    @property
    def cause(self) -> str:
        if isinstance(self.fault, StatedFault):
            return self.fault.cause
        return self.rule.cause

    @property
    def stands_among_waits(self) -> bool:
        return self.fault.waited is not None or self.rule.after_waits

    def is_due(self, longest_allowed_wait: float) -> bool:
        if self.fault.waited is None:
            return True
        return self.fault.waited >= longest_allowed_wait


class _Choice(NamedTuple):
    due: list[_Match]  # the faults that are findings now
    suspect: _Match | None = None  # without any, the stall that has lasted longest


def diagnose(cell: Cell, patience: float | None = None) -> Verdict:
    """Return the verdict on a cell, whether it comes from a trace, a log or stacks.

    A stall that lasts `patience` seconds is a finding. By default that is the cell's own timeout.
    """
    cell = _up_to_refusals(cell)
    cell = without_failures_at_limit(cell)
    evidence = Evidence(without_deaths_from_outside(cell))
    cell = evidence.cell

    matches, if_hung = _matches(evidence), None
    if are_waits_undecided(evidence):
        on_calls = [match for match in matches if match.rule.needs is Needs.CALLS]
        matches = [match for match in matches if match.rule.needs is not Needs.CALLS]
        if undecided := _choose(cell, on_calls, patience).due:
            if_hung = _finding(evidence, undecided[0])
    due, suspect = _choose(cell, matches, patience)
    due, doubts = _without_doubts(evidence, due)
    findings = [_finding(evidence, match) for match in due]

    remarks = _remarks(evidence, due, findings, if_hung)
    if cell.dumped:
        findings, remarks = with_dumps(evidence, diagnose(cell.dumped), findings, remarks)
    cause = findings[0].cause if findings else Cause.NONE
    all_notes = list(doubts)
    if cell.pair is None:  # each run of a pair has had its own
        all_notes += notes(evidence, cause)
    all_notes += remarks.notes
    if findings and cell.aftermath:
        findings[0] = dataclasses.replace(findings[0], advice=f"{findings[0].advice}\n{cell.aftermath}".strip())
    elif cell.aftermath:
        all_notes.append(cell.aftermath)
    return Verdict(
        evidence=evidence,
        findings=tuple(findings),
        notes=tuple(all_notes),
        loose_end=remarks.loose_end,
        suspicion=_finding(evidence, suspect) if suspect else None,
        doubts=tuple(doubts),
        waiting=tuple(_waiting(evidence.graph)),
        questions=_questions(cell, due),
        **vars(tally(evidence)),
    )


def _up_to_refusals(cell: Cell) -> Cell:
    """Drop what each rank did after the guard refused its call, as in a `finally`. That is our doing."""
    ranks = dict(cell.ranks)
    for rank, seen in cell.ranks.items():
        events = seen.events
        refusals = events["end"][events["state"] == State.REFUSED]
        if len(refusals):
            kept = (events["start"] <= refusals.min()) | has_flag(events, Flag.BACKGROUND)
            ranks[rank] = dataclasses.replace(seen, events=events[kept])
    return dataclasses.replace(cell, ranks=ranks)


def _matches(evidence: Evidence) -> list[_Match]:
    """Return the faults of all rules that this evidence allows, in the order of precedence."""
    matches = []
    for rule in PRECEDENCE:
        if rule.needs.are_met_by(evidence.cell):
            for fault in rule.find(evidence):
                matches.append(_Match(rule, fault))
    matches.sort(key=lambda match: match.stands_among_waits)
    # A fault that may be none must not pass for the cause of an error.
    return sorted(matches, key=lambda match: rests_on_unpaired_calls(evidence.cell, match.cause))


def _choose(cell: Cell, matches: list[_Match], patience: float | None) -> _Choice:
    matches = list(_independent(matches))
    limit = _longest_allowed_wait(cell, patience)
    due = [match for match in matches if match.is_due(limit)]
    if due or not matches:
        return _Choice(due)
    longest = max(matches, key=lambda match: match.fault.waited or 0)
    if cell.cut == "timeout" or not cell.source.shows_times:  # something did not end, however short its wait looks
        return _Choice([longest])
    return _Choice([], suspect=longest)


def _independent(matches: list[_Match]) -> Iterator[_Match]:
    """Leave out the faults that share a rank with an earlier one."""
    explained: set[int] = set()
    for match in matches:
        if explained.isdisjoint(match.fault.own_ranks):
            yield match
        explained |= match.fault.ranks


def _longest_allowed_wait(cell: Cell, patience: float | None) -> float:
    if cell.cut != "interrupt":
        limits = [seconds for seconds in (patience, cell.timeout) if seconds]
        return min(limits, default=math.inf)
    if cell.recorded:  # a scheduler ends a job at any moment, also in the middle of a slow step
        return max(INTERRUPT_PATIENCE, usual_wait(cell))
    return INTERRUPT_PATIENCE


def _without_doubts(evidence: Evidence, matches: list[_Match]) -> tuple[list[_Match], list[str]]:
    """Return the matches that the evidence decides, and a note on each of the others."""
    decided: list[_Match] = []
    doubts: list[str] = []
    for match in matches:
        doubt = doubt_about(evidence.cell, match.cause, match.fault)
        if not doubt:
            decided.append(match)
        elif len(doubts) < MOST_NOTES:
            held = _finding(evidence, match)
            what = held.summary
            if held.waited is not None:
                what += f", for {held.waited:.0f} s"
            if held.site:
                what += f" ({held.site})"
            doubts.append(f"The evidence does not decide: {what}. {doubt}")
    return decided, doubts


def _finding(evidence: Evidence, match: _Match) -> Finding:
    cell, fault, cause = evidence.cell, match.fault, match.cause
    words = match.rule.explain(evidence, fault)
    hosts = hosts_of(cell, [*fault.ranks, *all_of(side.ranks for side in words.sides)])
    details = [*words.details, *_caveats(cell, match), *_whereabouts(cell, match, hosts)]
    words = dataclasses.replace(words, details=details)
    reason = None
    if cell.source.shows_calls:
        reason = why.reason(cell, cause, fault)
        if advice := well_known_reason(cell, cause, fault):
            words = dataclasses.replace(words, advice=advice)
    stacks: tuple[MergedStack, ...] = ()
    if fault.waited is not None or match.rule.needs is Needs.SIGHTINGS:
        stacks = merge_stacks(cell, fault.ranks)
    words = dataclasses.replace(words, callers=_telling_callers(cell, fault, words, stacks))
    if cell.sightings and words.callers:  # they show what the main threads share only once
        stacks = tuple(stack for stack in stacks if stack.thread)
    return Finding(
        **vars(words),
        cause=cause,
        culprits=_blamed(cell, match),
        site=_site(fault),
        group=fault.group,
        position=fault.position,
        waited=fault.waited,
        marks={rank: call.start for rank, call in fault.calls.items()},
        stacks=stacks,
        reason=reason,
        hosts=hosts,
    )


def _telling_callers(cell: Cell, fault: Fault, words: Explanation, stacks: Sequence[MergedStack]) -> Callers | None:
    """Return the callers of a finding, unless its rows or its stacks show as much."""
    callers = words.callers
    if callers is None and fault.calls:
        callers = callers_of(cell, fault.calls)
    if callers is None:
        return None
    shown = [side.frame for side in words.sides if side.frame]
    if not callers.ways:
        shown += all_of(stack.frames for stack in stacks)
    return callers if callers.add_to(shown) else None


def _caveats(cell: Cell, match: _Match) -> Iterator[str]:
    fault = match.fault
    rests_on_open_calls = bool(fault.calls) and fault.waited is not None
    if rests_on_open_calls and match.cause not in STALLS:
        yield "Something unseen, such as a thread or a time limit, could still end this wait."
    if is_early(cell, fault):
        yield f"This has lasted {fault.waited:.0f} s. {about_pace(cell)}"
    if cell.damaged and fault.culprits:
        yield f"Of {label(cell.damaged)} the trace is damaged or lost, so another side may be at fault."


def _whereabouts(cell: Cell, match: _Match, hosts: dict[int, str]) -> Iterator[str]:
    """Say at which step of the program a fault lies, and on which hosts."""
    if step := step_reached(cell, _moments(cell, match)):
        yield step
    if hosts and spans_hosts(cell):
        yield hosts_sentence(hosts, first=match.fault.culprits)


def _moments(cell: Cell, match: _Match) -> dict[int, Call | None]:
    """The call at which each rank met a fault, the culprits first. None for a failure, which ends a rank's records."""
    fault = match.fault
    if isinstance(fault, UnequalValue):  # its explanation names the launch
        return {}
    if isinstance(fault, Slipped):
        return dict(only(fault.origin, [*fault.issuers, *fault.origin]))
    if isinstance(fault, Difference):
        if fault.edit is Edit.UNKNOWN:  # it lies before its calls
            return {}
    elif match.cause in FAILURES:
        return dict.fromkeys(only(cell.ranks, fault.culprits or fault.others))
    return dict(only(fault.calls, [*fault.culprits, *fault.calls]))


def _blamed(cell: Cell, match: _Match) -> tuple[int, ...]:
    """Return the culprits. That others wait for a rank whose trace is lost does not show that it is at fault."""
    if match.cause == Cause.BLOCKED and cell.source.shows_ends:
        return tuple(rank for rank in match.fault.culprits if rank not in cell.untraced)
    return match.fault.culprits


def _site(fault: Fault) -> Frame | None:
    if fault.site:
        return fault.site
    return first_frame(fault.calls[rank] for rank in (*fault.culprits, *fault.calls) if rank in fault.calls)


def _remarks(evidence: Evidence, due: list[_Match], findings: list[Finding], if_hung: Finding | None) -> Remarks:
    cell = evidence.cell
    if cell.pair:
        return Remarks(evidence.comparison.notes, evidence.comparison.loose_end)
    if cell.sightings:
        return remarks_on_sightings(cell, has_finding=bool(findings))
    if cell.log is None:
        return Remarks(loose_end=lone_processes.loose_end(cell))
    if not findings:
        return remarks_on_log(evidence, root=None, finding=None, if_hung=if_hung)
    return remarks_on_log(evidence, root=due[0].fault, finding=findings[0], if_hung=if_hung)


def _questions(cell: Cell, due: list[_Match]) -> tuple[Question, ...]:
    """Return what to read on live ranks, to say why they diverged."""
    if not cell.source.shows_calls:
        return ()
    questions = []
    for match in due:
        questions += why.questions(cell, match.cause, match.fault)
    return tuple(dict.fromkeys(questions))


def _waiting(graph: WaitGraph) -> Iterator[Waiting]:
    """Group the ranks that wait in the same call for the same peers."""
    shared = defaultdict(list)
    for wait in graph.live:
        call = wait.call
        shared[wait.missing, call.operation_id, call.site_id, call.group_id, call.peer, call.tag].append(wait)
    for waits in shared.values():
        first, ranks = waits[0], tuple(sorted({wait.rank for wait in waits}))
        awaited = tuple(sorted(first.missing.difference(ranks) or first.missing))
        yield Waiting(ranks, awaited, first.call.describe(), first.call.frame, first.seconds, graph.stalled(first))
