"""`mismatch`: calls that stand for each other, but differ in an argument."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from allranks.diagnosis.causes.program import other_arguments, other_history
from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, sides_of
from allranks.diagnosis.pairing.messages import accepts, any_accepts
from allranks.diagnosis.waiting.graph import Deadlock, WaitGraph
from allranks.english import subject
from allranks.trace.cell import Call
from allranks.trace.records import ANY, Kind
from allranks.trace.tables import Collective, Operation


@dataclass(kw_only=True)
class WrongMessage(Fault):
    send: Call
    receive: Call


class _Field(NamedTuple):
    """What two calls disagree on."""

    name: str
    collective: int = 0  # within a program, the index of the collective that has it


def unequal_calls(evidence: Evidence) -> list[Difference]:
    """Calls at one position that differ in an argument, or in a way that the trace no longer shows."""
    replaced = [difference for difference in evidence.edits(Edit.REPLACE) if _differing_field(*difference.pair)]
    return [*replaced, *evidence.edits(Edit.UNKNOWN)]


def _differing_field(a: Call, b: Call) -> _Field | None:
    """The first field in which two calls differ. None where only their programs do."""
    labels = {a.site.label, b.site.label} - {""}
    if a.kind == b.kind == Kind.BARRIER or len(labels) == 2:
        return _Field("barrier name")
    if a.is_launch and b.is_launch and bool(a.site.label) == bool(b.site.label):
        return _field_of_programs(a.operation, b.operation)
    if a.is_launch or b.is_launch or a.operation.name != b.operation.name:
        return _Field("kind of collective")
    if a.group_id != b.group_id:
        return _Field("communicator")
    if a.element and b.element and a.operation.dtype != b.operation.dtype:
        return _Field("dtype")
    if a.operation.reduction != b.operation.reduction:
        return _Field("reduction")
    if a.peer != b.peer:
        return _Field("root")
    return _Field("shape")


def _field_of_programs(a: Operation, b: Operation) -> _Field | None:
    for index, (ours, theirs) in enumerate(zip(a.collectives, b.collectives)):
        if ours.kind != theirs.kind:
            return _Field("kind of collective", index)
        if _dtypes(ours) != _dtypes(theirs):
            return _Field("dtype", index)
        if ours.shape != theirs.shape:
            return _Field("shape", index)
        if ours.reduction != theirs.reduction:
            return _Field("reduction", index)
        if ours.groups != theirs.groups and a.devices == b.devices:
            return _Field("group", index)
    if len(a.collectives) != len(b.collectives):
        return _Field("number of collectives", min(len(a.collectives), len(b.collectives)))
    return None


def _dtypes(collective: Collective) -> set[str]:
    return set(re.findall(r"(\w+)\[", collective.shape))


def misfit_messages(evidence: Evidence) -> Iterator[WrongMessage]:
    """Messages that are too long for their receives, or of another type."""
    for send, receive in evidence.graph.messages.misfits():
        yield WrongMessage(send=send, receive=receive, calls={receive.rank: receive, send.rank: send})


def misaddressed_messages(evidence: Evidence) -> Iterator[WrongMessage]:
    """A receive that can never end, beside a message that was evidently meant for it."""
    graph = evidence.graph
    senders = {send.rank for send in graph.messages.unreceived}
    for stuck in [*graph.abandoned, *graph.deadlocks]:
        if fault := _first_misaddressed(graph, stuck, senders):
            yield fault


def _first_misaddressed(graph: WaitGraph, stuck: Deadlock, senders: set[int]) -> WrongMessage | None:
    for wait in stuck.waits:
        receive = wait.call
        if receive.kind != Kind.RECEIVE:
            continue
        for send in graph.messages.sent_to(receive.rank):
            if _was_meant_for(graph, send, receive, senders):
                return WrongMessage(
                    send=send,
                    receive=receive,
                    calls={send.rank: send, **stuck.calls},
                    others=stuck.others,
                    site=receive.frame,
                    waited=stuck.waited,
                )
    return None


def _was_meant_for(graph: WaitGraph, send: Call, receive: Call, senders: set[int]) -> bool:
    """Whether a message to the receiver's rank was meant for this receive. `senders` have messages under way."""
    now = graph.activities[receive.rank]
    if send.rank == receive.rank or any_accepts([*now.calls, *now.posted], send):
        return False
    if receive.peer in (ANY, send.rank):  # then either the tag or the communicator is wrong, but hardly both
        return send.group_id == receive.group_id or receive.tag in (ANY, send.tag)
    if send.group_id != receive.group_id or graph.has_completed_before(receive):
        return False
    # From another rank: the awaited one has then sent its own elsewhere, or the two are one exchange.
    are_one_exchange = send.frame is not None and send.frame == receive.frame
    return receive.peer in senders or are_one_exchange


_ADVICE = {
    "shape": "Shapes must be equal on all ranks. Pad to a length that all agree on, or drop a ragged last batch.",
    "dtype": "Cast to the same type on all ranks, and check that jax_enable_x64 is the same everywhere.",
    "barrier name": "Build the name only from values that are equal on all ranks, not from a local clock or disk.",
}


def explain_call(evidence: Evidence, difference: Difference) -> Explanation:
    if difference.edit is Edit.UNKNOWN:
        return _explain_unknown(evidence, difference)
    field = _differing_field(*difference.pair)
    assert field
    details = [*other_arguments(difference), *other_history(evidence.cell, difference)]
    if difference.culprits:
        summary = f"{subject(difference.culprits, 'departs', 'depart')} from the others in the {field.name}"
    else:
        summary = f"the ranks disagree on the {field.name}"
        details.insert(0, TIE)
    advice = _ADVICE.get(
        field.name,
        f"All ranks must pass the same {field.name} here. Look for a value that depends on the rank or on local data.",
    )
    return Explanation(summary, sides_of(difference.calls, field.collective), details, advice)


def _explain_unknown(evidence: Evidence, difference: Difference) -> Explanation:
    fate = "are overwritten"
    if any(evidence.cell.ranks[call.rank].unread for call in difference.pair):
        fate = "were not read"
    return Explanation(
        f"the ranks disagreed before collective {difference.pair[0].seq}, in records that {fate}",
        details=["Their running checksums differ. The trace no longer says where, or in what."],
        advice="Run it again in a notebook or with `allranks run`: the guard stops at the first disagreement.",
    )


def explain_message(evidence: Evidence, fault: WrongMessage) -> Explanation:
    receive, send = fault.receive, fault.send
    receiver, sender = f"rank {receive.rank}", f"rank {send.rank}"
    if accepts(receive, send):
        misfit = "is of another type" if send.element != receive.element else "is too long"
        summary = f"the message from {sender} {misfit} for the receive of {receiver}"
        advice = "A receive must have the message's type, and room for all of it."
    elif receive.peer not in (ANY, send.rank):
        awaited = f"rank {receive.peer}"
        summary = f"{receiver} waits for a message from {awaited}, but it is {sender} that sends to {receiver}"
        advice = (
            "Each rank must receive from the rank that sends to it: in a shift, the source and the destination lie "
            "on opposite sides. Check how both are computed."
        )
    elif receive.group_id != send.group_id:
        summary = f"{receiver} waits for a message on {receive.group.name}, but {sender} sent it on {send.group.name}"
        advice = "A receive takes only messages of its own communicator. Use the same one on both sides."
    else:
        summary = f"{receiver} waits for tag {receive.tag}, but {sender} sent tag {send.tag}"
        advice = "A receive takes only messages with its own tag. Compute the tag in the same way on both sides."
    details = []
    for stray in evidence.graph.messages.unreceived:
        if stray.rank == receive.peer != send.rank:
            details.append(f"Rank {stray.rank} sends its message to rank {stray.peer} instead.")
            break
    return Explanation(summary, [*sides_of({send.rank: send}), *sides_of({receive.rank: receive})], details, advice)
