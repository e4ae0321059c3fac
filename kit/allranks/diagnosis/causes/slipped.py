"""`absent`: a message that was left out once, or sent once too often, after which the others paired wrongly."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from allranks.diagnosis.causes.absent import unreceived_messages
from allranks.diagnosis.divergence.slips import MessageSlip, Slipped, slip_at_misfit, slip_before_surplus
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, sides_of
from allranks.diagnosis.forks import compare_stacks
from allranks.diagnosis.pairing.messages import route_of
from allranks.english import subject
from allranks.trace.cell import Call, Cell
from allranks.trace.entries.base import Frame, at_line
from allranks.trace.records import Kind
from allranks.trace.stacks import Frames

_MOST_ROUTES = 32
_ADVICE = (
    "Both ranks must send and receive the same messages, in one order. Look for a condition around that line which "
    "depends on the rank or on its own data, and let all ranks agree on it first. With a tag of its own for each kind "
    "of message, one cannot take the place of another."
)


def before_misfits(evidence: Evidence) -> Iterator[Slipped]:
    """A message that does not fit its receive, since it was meant for the next one."""
    messages = evidence.graph.messages
    slips = []
    for send, _ in itertools.islice(messages.misfits(), _MOST_ROUTES):
        for queue in messages.queues(route_of(send)):
            if slip := slip_at_misfit(evidence.cell, queue, send):
                slips.append(slip)
                break
    if slips:
        first = slips[0]
        calls = {first.extra.rank: first.extra, first.met.rank: first.met}
        yield from _fault(evidence.cell, Fault(calls=calls), None, slips)


def before_waits(evidence: Evidence) -> Iterator[Slipped]:
    """A wait that cannot end, since the message or the receive for it was used up earlier."""
    graph = evidence.graph
    waiting = [wait.call for wait in graph.live if wait.call.is_message]
    for stuck in [*graph.abandoned, *graph.deadlocks]:
        if any(graph.messages.probe_that_holds(wait.call) for wait in stuck.waits):  # nothing was used up
            continue
        if own := [wait.call for wait in stuck.waits if wait.call.is_message]:
            slips = _slips(evidence, [*own, *waiting, *graph.messages.unreceived], stuck.ranks)
            yield from _fault(evidence.cell, stuck, own[0], slips)
            return


def before_leftovers(evidence: Evidence) -> Iterator[Slipped]:
    """A message that nobody receives, since its receive took an earlier one."""
    for fault in unreceived_messages(evidence):
        (send,) = fault.calls.values()
        slips = _slips(evidence, [send, *evidence.graph.messages.unreceived], fault.ranks)
        yield from _fault(evidence.cell, fault, send, slips)
        return


def _slips(evidence: Evidence, unanswered: list[Call], ranks: set[int]) -> list[MessageSlip]:
    """What the routes of some unanswered calls show, as far as they begin or end at these ranks."""
    routes = []
    for route in dict.fromkeys(map(route_of, unanswered)):
        ends = {route.source, route.target}
        if ends & ranks and ends <= evidence.cell.ranks.keys():
            routes.append(route)
    # A rank that waits for a message itself only passes a hang on.
    routes.sort(key=lambda route: _waits_for_a_message(evidence, route.source))
    slips = []
    for route in routes[:_MOST_ROUTES]:
        for queue in evidence.graph.messages.queues(route):
            if slip := slip_before_surplus(evidence.cell, queue):
                slips.append(slip)
                break
    return slips


def _waits_for_a_message(evidence: Evidence, rank: int) -> bool:
    return any(wait.call.is_message for wait in evidence.graph.by_rank.get(rank, []))


def _fault(cell: Cell, shown: Fault, symptom: Call | None, found: Iterable[MessageSlip]) -> Iterator[Slipped]:
    """The fault behind one that has `shown`, if there are slips. The smaller side is blamed, or else the issuer."""
    slips = sorted(found, key=lambda slip: (slip.extra.rank, slip.extra.start))
    if not slips:
        return
    extra: dict[int, Call] = {}
    met: dict[int, Call] = {}
    for slip in slips:
        if slip.extra.rank not in met and slip.met.rank not in extra:
            extra.setdefault(slip.extra.rank, slip.extra)
            met.setdefault(slip.met.rank, slip.met)
    first = slips[0]
    call, after = first.turn
    culprits = met if len(met) < len(extra) else extra
    yield Slipped(
        slip=first,
        symptom=symptom,
        culprits=tuple(sorted(culprits)),
        calls=shown.calls,
        origin=extra | met,
        issuers=tuple(extra),
        others=sorted(shown.ranks | extra.keys() | met.keys()),
        site=_turning(cell, call.site.frames, after.site.frames) or call.frame,
        waited=shown.waited,
    )


def _turning(cell: Cell, ours: Frames, theirs: Frames) -> Frame | None:
    """The frame at which one stack leaves another. A wrapper's own line is the same for both."""
    ways = compare_stacks({0: ours, 1: theirs}, cell.tables.sources).ways
    if ways and ways[0].frames:
        return ways[0].frames[-1]
    return None


def explain(evidence: Evidence, fault: Slipped) -> Explanation:
    rest = fault.origin.keys() - set(fault.issuers)
    if fault.culprits == fault.issuers:
        summary = f"{subject(fault.issuers, 'makes', 'make')} a call that {subject(rest, 'lacks', 'lack')}"
    else:
        summary = f"{subject(rest, 'skips', 'skip')} a call that {subject(fault.issuers, 'makes', 'make')}"
    details = _beginning(evidence.cell, fault.slip)
    if symptom := fault.symptom:
        details.append(f"In the end, rank {symptom.rank}'s {symptom.describe()}{at_line(symptom.frame)} has no answer.")
    else:
        details.append("That message does not fit that receive.")
    if len(rest) == len(fault.issuers):
        details.append(TIE)
    sides = sorted(sides_of(fault.origin), key=lambda side: side.ranks)
    stacks = {rank: call.site.stack for rank, call in fault.origin.items()}
    callers = compare_stacks(stacks, evidence.cell.tables.sources)
    return Explanation(f"{summary}, so that messages pair wrongly", sides, details, _ADVICE, callers=callers)


def _beginning(cell: Cell, slip: MessageSlip) -> list[str]:
    extra, met, rightful, skipped = slip
    send = extra if extra.kind == Kind.SEND else met
    lines = [
        f"It seems to begin at message {send.seq:,} from rank {send.rank} to rank {send.peer}:",
        f"  rank {extra.rank} ran {_spell(cell, extra, rightful)}",
        f"  and it paired with rank {met.rank}'s {_spell(cell, met, skipped or extra)}",
    ]
    if skipped:
        lines.append(f"  since rank {met.rank} had passed over {_spell(cell, skipped, met)}")
    return lines


def _spell(cell: Cell, call: Call, other: Call) -> str:
    """The line that tells a call from another: the user's, or else a library's."""
    frame = _turning(cell, call.site.frames, other.site.frames)
    if frame is None:
        frame = _turning(cell, call.site.stack, other.site.stack) or call.frame
    if frame is None:
        return "an unknown line"
    if not frame.user:
        return f"{frame}  in {frame.function}"
    return frame.with_code()
