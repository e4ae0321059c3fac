"""`mismatch`: calls that stand for each other, but differ in an argument."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from allranks.diagnosis.causes import counts
from allranks.diagnosis.causes.circumstances import other_history
from allranks.diagnosis.causes.parts import sides_with_parts, with_parts
from allranks.diagnosis.causes.program import other_arguments
from allranks.diagnosis.divergence.differences import Difference, Edit
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, Side, sides_of
from allranks.diagnosis.pairing.messages import accepts
from allranks.diagnosis.waiting.graph import Deadlock, WaitGraph
from allranks.english import subject
from allranks.runtimes.calls import Purpose, has_purpose, is_form_of
from allranks.trace.cell import Call, Cell
from allranks.trace.records import ANY, Flag, Kind
from allranks.trace.stacks import are_on_one_line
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
    if send.rank == receive.rank or graph.is_expected(send):
        return False
    if receive.peer in (ANY, send.rank):  # then either the tag or the communicator is wrong, but hardly both
        return send.group_id == receive.group_id or receive.tag in (ANY, send.tag)
    if send.group_id != receive.group_id or graph.has_completed_before(receive):
        return False
    # From another rank: the awaited one has then sent its own elsewhere, or the two are one exchange.
    are_one_exchange = are_on_one_line(send.site.stack, receive.site.stack)
    return receive.peer in senders or are_one_exchange


_ADVICE = {
    "shape": "Shapes must be equal on all ranks. Pad to a length that all agree on, or drop a ragged last batch.",
    "dtype": "Cast to the same type on all ranks, and check that jax_enable_x64 is the same everywhere.",
    "barrier name": "Build the name only from values that are equal on all ranks, not from a local clock or disk.",
}
_SAME_BUFFER_TYPES = "MPI converts nothing. Give the buffers the same dtype on all ranks, also those that receive."
_EQUAL_PARTS = (
    "In {name} all parts have one size, which mpi4py finds by dividing the buffer for all parts by the number of "
    "ranks. Make that buffer exactly as large as the parts together. If the parts are meant to differ, use {name}v "
    "and give it their counts."
)
_ROOM = "A receive must have room for the whole message. Give it a larger buffer, or send only what it is meant to get."
_ROOTS_SIZE = (
    "Every rank's buffer must have the size of the root's. Send the shape first with comm.bcast, then allocate."
)


def explain_call(evidence: Evidence, difference: Difference) -> Explanation:
    if difference.edit is Edit.UNKNOWN:
        return _explain_unknown(evidence, difference)
    odd, usual = difference.pair
    field = _differing_field(odd, usual)
    assert field
    if field.name == "shape" and odd.flags & Flag.UNEVEN:
        return counts.explain_totals(evidence, difference)
    what = field.name
    if field.name == "shape" and with_parts(odd):
        what = "size of the parts"
    details = [*other_arguments(difference), *other_history(evidence.cell, difference)]
    if difference.culprits:
        summary = f"{subject(difference.culprits, 'departs', 'depart')} from the others in the {what}"
    else:
        summary = f"the ranks disagree on the {what}"
        details.insert(0, TIE)
    return Explanation(summary, _sides(evidence.cell, difference, field), details, _advice(odd, field))


def _sides(cell: Cell, difference: Difference, field: _Field) -> list[Side]:
    """Rows in which the field shows."""
    odd, usual = difference.pair
    if not odd.is_launch and field.name in ("shape", "dtype") and cell.source.shows_types:
        return sides_with_parts(cell, difference.calls)
    sides = sides_of(difference.calls, field.collective)
    if not odd.is_launch or odd.describe(field.collective) != usual.describe(field.collective):
        return sides
    longer = []
    for side in sides:
        call = difference.calls[side.ranks[0]]
        other = usual if call.signature == odd.signature else odd
        longer.append(replace(side, what=f"{side.what}, {_hidden_difference(call, other, field)}"))
    return longer


def _hidden_difference(call: Call, other: Call, field: _Field) -> str:
    """What a program's row leaves out: the ranks that meet, or an array far down in a combined collective."""
    if field.collective >= min(len(call.operation.collectives), len(other.operation.collectives)):
        return "in another program"
    ours = call.operation.collectives[field.collective]
    theirs = other.operation.collectives[field.collective]
    arrays = zip(ours.shape.strip("()").split(", "), theirs.shape.strip("()").split(", "))
    for number, (our_array, their_array) in enumerate(arrays, 1):
        if our_array != their_array:
            return f"array {number} is {our_array}"
    return f"among ranks {ours.groups}"


def _advice(call: Call, field: _Field) -> str:
    is_from_mpi4py = not call.is_launch and not call.flags & Flag.IN_PROGRAM
    if is_from_mpi4py and field.name == "dtype":
        return _SAME_BUFFER_TYPES
    if is_from_mpi4py and field.name == "shape":
        if function := with_parts(call):
            return _EQUAL_PARTS.format(name=function.base)
        if is_form_of(call.operation.name, "Bcast"):
            return _ROOTS_SIZE
    return _ADVICE.get(
        field.name,
        f"All ranks must pass the same {field.name} here. Look for a value that depends on the rank or on local data.",
    )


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
        misfit, advice = "is too long", _ROOM
        if send.element != receive.element:
            misfit, advice = "is of another type", _SAME_BUFFER_TYPES
        summary = f"the message from {sender} {misfit} for the receive of {receiver}"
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
    return Explanation(summary, [_side_of_message(send), _side_of_message(receive)], details, advice)


def _side_of_message(call: Call) -> Side:
    (side,) = sides_of({call.rank: call})
    if call.kind == Kind.RECEIVE and has_purpose(call.operation.name, Purpose.EXCHANGE):
        return replace(side, name="")  # it is that of the array which was sent
    return side
