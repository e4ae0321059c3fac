"""`order`: the same collectives in another order. Where their sizes are equal, nothing fails and the sums mix."""

from __future__ import annotations

from dataclasses import replace

from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.divergence.swaps import planned
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, sides_of
from allranks.english import subject
from allranks.trace.cell import Call
from allranks.trace.tables import Collective

_SHOWN = 8
_ADVICE = (
    "Collectives pair up by order alone, not by name, so all ranks must make these calls in one order. Do not let "
    "a branch choose it, and take keys in one sorted order, not in that of a set or of a dict that each rank fills."
)


def moved_calls(evidence: Evidence) -> list[Difference]:
    return evidence.edits(Edit.MOVE)


def explain(evidence: Evidence, difference: Difference) -> Explanation:
    calls, details = difference.calls, []
    if difference.culprits:
        summary = f"{subject(difference.culprits, 'issues', 'issue')} the same collectives in another order"
    else:
        summary = "the ranks issue the same collectives in different orders"
    if len({call.signature for call in calls.values()}) == 1:
        details.append("The sizes are equal, so nothing failed: each result mixes one array with another.")
    if difference.tie:
        details.append(TIE)
    sides = [replace(side, sequence=_from_here(evidence, calls[side.ranks[0]])) for side in sides_of(calls)]
    return Explanation(summary, sides, details, _ADVICE)


def _from_here(evidence: Evidence, call: Call) -> tuple[str, ...]:
    """What the rank did from this call on or, where it was stopped, what its program would have done."""
    alignment = evidence.alignments.get(call.group_id)
    made = alignment.calls_from(call.rank, call.seq, _SHOWN) if alignment and call.rank in alignment.tracks else []
    if len(made) > 1:
        rows = [[each.describe(), each.name, each.frame] for each in made]
    else:
        steps = planned(evidence.cell, call)[:_SHOWN]
        rows = [
            [s.kind, s.shape, s.frame] if isinstance(s, Collective) else [s.call, s.shape, *s.operands] for s in steps
        ]
    return tuple(" ".join(str(word) for word in row if word) for row in rows) if len(rows) > 1 else ()
