"""`nan` under MPI. Each rank tells of its first call with a NaN, and the roots are those that sent theirs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, sentence, sides_doing
from allranks.diagnosis.grouping import first_value, without
from allranks.english import label, subject
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame, at_line
from allranks.trace.entries.nans import NanMessage

_MOST_SIDES = 8
_SENT = (
    "No other rank had sent it a NaN, so look at what it computed or loaded since its last call. With "
    'np.seterr(invalid="raise"), NumPy raises at the operation that makes one. If the NaN is meant, as a mark for '
    "missing data, run without --nans."
)
_RECEIVED = (
    "A reduction makes a NaN from infinities, as in inf - inf or 0 * inf. Look for an overflow or a division by zero "
    'before it: with np.seterr(over="raise", divide="raise"), NumPy raises at that operation.'
)


@dataclass(kw_only=True)
class MessageFault(Fault):
    messages: dict[int, NanMessage]  # by rank: those of the roots or, if no rank sent a NaN, of the receivers
    echoes: list[int]  # the ranks that received the NaN of a root


def first(cell: Cell) -> MessageFault | None:
    """The fault of the ranks that sent a NaN or, if none did, of those that received one."""
    messages = {rank: seen.nan_message for rank, seen in cell.ranks.items() if seen.nan_message}
    if not messages:
        return None
    roots = {rank: message for rank, message in messages.items() if not message.is_received}
    shown = dict(sorted((roots or messages).items(), key=lambda item: item[1].number))
    fault = MessageFault(
        messages=shown, echoes=list(without(messages, shown)), others=list(cell.ranks), site=_line(first_value(shown))
    )
    is_everywhere = len(roots) == len(cell.ranks) > 1
    if not is_everywhere:
        fault.culprits = tuple(sorted(roots))
    return fault


def explain(evidence: Evidence, fault: MessageFault) -> Explanation:
    doings = {rank: Doing(f"{own.call} of {own.data}", frame=_line(own)) for rank, own in fault.messages.items()}
    sides = sides_doing(doings)[:_MOST_SIDES]
    rank, message = next(iter(fault.messages.items()))
    details = [_how_many(rank, message)]
    if message.is_received:
        if sources := [each for each, own in fault.messages.items() if own.sent_infinity]:
            details.append(f"An infinity went in from {label(sorted(sources))}.")
        summary = f"a NaN comes out of {message.call}, though no rank was seen to send one"
        return Explanation(summary, sides, details, _RECEIVED)
    if message.number:
        details.append(f"That is its sending call number {message.number:,}. It was stopped before the NaN left.")
    launch = evidence.cell.ranks[rank].nan
    if launch and launch.argument:
        details.append(f"It came into {launch.function} with {launch.argument}.")
    if fault.echoes:
        details.append(sentence(f"{subject(fault.echoes, 'has', 'have')} only received it"))
    if len(fault.messages) > 1:
        details.append("Each of these ranks has a NaN of its own.")
    who = "all ranks send"
    if fault.culprits:
        who = subject(fault.culprits, "sends", "send")
    return Explanation(f"{who} a NaN, in {message.call}", sides, details, _SENT)


def sent_on(cell: Cell, ranks: Sequence[int]) -> list[str]:
    """A sentence on the call that took the NaN from the ranks on which it arose, if one did."""
    for rank in ranks:
        message = cell.ranks[rank].nan_message
        if message and not message.is_received:
            return [f"Rank {rank} sent it to others in {message.call}{at_line(_line(message))}."]
    return []


def _how_many(rank: int, message: NanMessage) -> str:
    verb = "gets" if message.is_received else "sends"
    if message.size == 1:
        return f"It is the only float that rank {rank} {verb} there."
    floats = f"Of the {message.size:,} floats that rank {rank} {verb} there"
    if message.nans == 1:
        return f"{floats}, 1 is NaN, at position {message.first:,}."
    return f"{floats}, {message.nans:,} are NaN, the first at position {message.first:,}."


def _line(message: NanMessage) -> Frame | None:
    return next(iter(message.frames), None)
