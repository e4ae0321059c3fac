"""`order`: the same collectives in another order. Where their sizes are equal, nothing fails and the sums mix."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.divergence.swaps import planned
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, sides_of
from allranks.diagnosis.grouping import differ
from allranks.english import subject
from allranks.trace.cell import Call
from allranks.trace.tables import Collective, Site

_SHOWN = 8
_ADVICE = (
    "Collectives pair up by order alone, not by name, so all ranks must make these calls in one order. Do not let "
    "a branch choose it, and take keys in one sorted order, not in that of a set or of a dict that each rank fills."
)


def moved_calls(evidence: Evidence) -> list[Difference]:
    """Differences in which the sides make the same calls in different orders."""
    return evidence.edits(Edit.MOVE)


def explain(evidence: Evidence, difference: Difference) -> Explanation:
    calls = difference.calls
    if difference.culprits:
        summary = f"{subject(difference.culprits, 'issues', 'issue')} the same collectives in another order"
    else:
        summary = "the ranks issue the same collectives in different orders"
    details = []
    if not differ(call.signature for call in calls.values()):
        details.append("The sizes are equal, so nothing failed: each result mixes one array with another.")
    if difference.tie:
        details.append(TIE)
    sides = [replace(side, sequence=_from_here(evidence, calls[side.ranks[0]])) for side in sides_of(calls)]
    return Explanation(summary, sides, details, _ADVICE)


def _from_here(evidence: Evidence, call: Call) -> tuple[str, ...]:
    """What the rank did from this call on or, where it was stopped, what its program would have done."""
    alignment = evidence.alignments.get(call.group_id)
    if alignment and call.rank in alignment.tracks:
        made = alignment.calls_from(call.rank, call.seq, _SHOWN)
        if len(made) > 1:
            return tuple(_words([each.describe(), each.name, each.frame]) for each in made)
    steps = planned(evidence.cell, call)[:_SHOWN]
    if len(steps) > 1:
        return tuple(map(_describe_step, steps))
    return ()


def _describe_step(step: Collective | Site) -> str:
    if isinstance(step, Collective):
        return _words([step.kind, step.shape, step.frame])
    return _words([step.call, step.shape, *step.operands])


def _words(words: Iterable[object]) -> str:
    return " ".join(str(word) for word in words if word)
