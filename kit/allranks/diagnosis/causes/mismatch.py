"""`mismatch`: calls that stand for each other, but differ in an argument."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from allranks.diagnosis.causes.program import other_arguments, other_history
from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, sides_of
from allranks.diagnosis.pairing.messages import accepts
from allranks.diagnosis.waiting.graph import WaitGraph
from allranks.english import subject
from allranks.trace.cell import Call
from allranks.trace.records import ANY, Flag, Kind


@dataclass(kw_only=True)
class WrongMessage(Fault):
    send: Call
    receive: Call


def unequal_calls(evidence: Evidence) -> list[Difference]:
    replaced = [difference for difference in evidence.edits(Edit.REPLACE) if _differing_field(*difference.pair)[0]]
    return [*replaced, *evidence.edits(Edit.UNKNOWN)]


def _differing_field(a: Call, b: Call) -> tuple[str, int]:
    """The field's name and, within a program, the index of the collective. No name where only the programs differ."""
    if a.kind == b.kind == Kind.BARRIER or (a.site.label and b.site.label and a.site.label != b.site.label):
        return "barrier name", 0
    if a.flags & b.flags & Flag.LAUNCH and bool(a.site.label) == bool(b.site.label):
        ours, theirs = a.operation.collectives, b.operation.collectives
        for index, (x, y) in enumerate(zip(ours, theirs)):
            differs = {
                "kind of collective": x.kind != y.kind,
                "dtype": set(re.findall(r"(\w+)\[", x.shape)) != set(re.findall(r"(\w+)\[", y.shape)),
                "shape": x.shape != y.shape,
                "reduction": x.reduction != y.reduction,
                "group": x.groups != y.groups and a.operation.devices == b.operation.devices,
            }
            if any(differs.values()):
                return next(name for name in differs if differs[name]), index
        return ("number of collectives", min(len(ours), len(theirs))) if len(ours) != len(theirs) else ("", 0)
    differs = {
        "kind of collective": a.operation.name != b.operation.name or bool((a.flags | b.flags) & Flag.LAUNCH),
        "communicator": a.group_id != b.group_id,
        "dtype": a.operation.dtype != b.operation.dtype and bool(a.element and b.element),
        "reduction": a.operation.reduction != b.operation.reduction,
        "root": a.peer != b.peer,
    }
    return next((name for name in differs if differs[name]), "shape"), 0


def misfit_messages(evidence: Evidence) -> Iterator[WrongMessage]:
    for send, receive in evidence.graph.messages.misfits():
        yield WrongMessage(send=send, receive=receive, calls={receive.rank: receive, send.rank: send})


def misaddressed_messages(evidence: Evidence) -> Iterator[WrongMessage]:
    """A receive that can never end, beside a message that was evidently meant for it."""
    graph = evidence.graph
    senders = {send.rank for send in graph.messages.unreceived}
    for stuck in [*graph.abandoned, *graph.deadlocks]:
        receives = (wait.call for wait in stuck.waits if wait.call.kind == Kind.RECEIVE)
        pairs = ((receive, send) for receive in receives for send in _meant_for(graph, receive, senders))
        for receive, send in islice(pairs, 1):
            calls = {send.rank: send, **stuck.calls}
            yield WrongMessage(
                send=send, receive=receive, calls=calls, others=stuck.others, site=receive.frame, waited=stuck.waited
            )


def _meant_for(graph: WaitGraph, receive: Call, senders: set[int]) -> Iterator[Call]:
    now = graph.activities[receive.rank]
    for send in graph.messages.sent_to(receive.rank):
        if send.rank == receive.rank or any(accepts(other, send) for other in [*now.calls, *now.posted]):
            continue
        if receive.peer in (ANY, send.rank):
            if send.group_id == receive.group_id or receive.tag in (ANY, send.tag):
                yield send
        # From another rank: the awaited one has then sent its own elsewhere, or the two are one exchange.
        elif send.group_id == receive.group_id and not graph.has_completed_before(receive):
            one_exchange = send.frame and send.frame == receive.frame
            if receive.peer in senders or one_exchange:
                yield send


_ADVICE = {
    "shape": "Shapes must be equal on all ranks. Pad to a length that all agree on, or drop a ragged last batch.",
    "dtype": "Cast to the same type on all ranks, and check that jax_enable_x64 is the same everywhere.",
    "barrier name": "Build the name only from values that are equal on all ranks, not from a local clock or disk.",
}


def explain_call(evidence: Evidence, difference: Difference) -> Explanation:
    if difference.edit is Edit.UNKNOWN:
        unread = any(evidence.cell.ranks[call.rank].unread for call in difference.pair)
        where = "were not read" if unread else "are overwritten"
        return Explanation(
            f"the ranks disagreed before collective {difference.pair[0].seq}, in records that {where}",
            details=["Their running checksums differ. The trace no longer says where, or in what."],
            advice="Run it again in a notebook or with `allranks run`: the guard stops at the first disagreement.",
        )
    field, collective = _differing_field(*difference.pair)
    details = [*other_arguments(difference), *other_history(evidence.cell, difference)]
    if difference.culprits:
        summary = f"{subject(difference.culprits, 'departs', 'depart')} from the others in the {field}"
    else:
        summary, details = f"the ranks disagree on the {field}", [TIE, *details]
    general = f"All ranks must pass the same {field} here. Look for a value that depends on the rank or on local data."
    return Explanation(summary, sides_of(difference.calls, collective), details, _ADVICE.get(field, general))


def explain_message(evidence: Evidence, fault: WrongMessage) -> Explanation:
    receive, send = fault.receive, fault.send
    waits, sent = f"rank {receive.rank} waits for", f"rank {send.rank} sent"
    if accepts(receive, send):
        misfit = "is of another type" if send.element != receive.element else "is too long"
        summary = f"the message from rank {send.rank} {misfit} for the receive of rank {receive.rank}"
        advice = "A receive must have the message's type, and room for all of it."
    elif receive.peer not in (ANY, send.rank):
        summary = (
            f"{waits} a message from rank {receive.peer}, but it is rank {send.rank} that sends to rank {receive.rank}"
        )
        advice = (
            "Each rank must receive from the rank that sends to it: in a shift, the source and the destination lie "
            "on opposite sides. Check how both are computed."
        )
    elif receive.group_id != send.group_id:
        summary = f"{waits} a message on {receive.group.name}, but {sent} it on {send.group.name}"
        advice = "A receive takes only messages of its own communicator. Use the same one on both sides."
    else:
        summary = f"{waits} tag {receive.tag}, but {sent} tag {send.tag}"
        advice = "A receive takes only messages with its own tag. Compute the tag in the same way on both sides."
    strays = [each for each in evidence.graph.messages.unreceived if each.rank == receive.peer != send.rank]
    details = [f"Rank {each.rank} sends its message to rank {each.peer} instead." for each in strays[:1]]
    return Explanation(summary, [*sides_of({send.rank: send}), *sides_of({receive.rank: receive})], details, advice)
