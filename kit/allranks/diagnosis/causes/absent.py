"""`absent`: a call that some ranks make and others never do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from allranks.diagnosis.divergence.differences import Difference, Edit, unanswered
from allranks.diagnosis.divergence.insertions import earlier_slip
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side, first_frame, sides_of
from allranks.diagnosis.pairing.messages import accepts
from allranks.english import subject
from allranks.ranges import alike
from allranks.trace.cell import Call, RankCell
from allranks.trace.entries import Frame
from allranks.trace.records import Flag, Kind, State

_MEETINGS = (Kind.COLLECTIVE, Kind.BARRIER)


def inserted_calls(evidence: Evidence) -> Iterator[Difference]:
    return (_from_its_start(evidence, difference) for difference in evidence.edits(Edit.INSERT))


def appended_calls(evidence: Evidence) -> Iterator[Difference]:
    yield from (_from_its_start(evidence, difference) for difference in evidence.edits(Edit.APPEND))
    for stuck in evidence.graph.abandoned:
        call = stuck.waits[0].call
        if call.kind in _MEETINGS:  # those that no alignment covers
            waited = stuck.waited if call.kind == Kind.BARRIER else stuck.waits[0].seconds
            yield replace(unanswered(evidence.graph, stuck.calls, stuck.others), waited=waited)


def _from_its_start(evidence: Evidence, difference: Difference) -> Difference:
    slip = _slip(evidence, difference)
    return replace(difference, site=slip[0].frame) if slip else difference


def _slip(evidence: Evidence, fault: Fault) -> tuple[Call, Call] | None:
    alignment = evidence.alignments.get(fault.group)
    if not (alignment and fault.position and fault.culprits and fault.culprits[0] in alignment.tracks):
        return None
    peers = alignment.tracks.keys() - set(fault.culprits)
    return earlier_slip(alignment, (fault.culprits[0], min(peers)), fault.position) if peers else None


def unanswered_messages(evidence: Evidence) -> Iterator[Fault]:
    """Ranks wait in an exchange that their peers have left, for the end of the cell or for a collective."""
    graph = evidence.graph
    for stuck in graph.abandoned:
        call = stuck.waits[0].call
        if call.kind not in _MEETINGS:
            behind = {r: c for r, c in graph.waiting_for(stuck.calls).items() if c.frame and c.frame == call.frame}
            ended = [rank for rank in stuck.others if graph.has_finished(rank, call)]
            yield _left_behind(stuck, {**stuck.calls, **behind}, ended)
    for stuck in graph.deadlocks:
        staying = {rank: call for rank, call in stuck.calls.items() if call.kind not in _MEETINGS}
        if 0 < len(staying) < len(stuck.calls) and all(map(graph.has_completed_before, staying.values())):
            yield _left_behind(stuck, staying, sorted(stuck.calls.keys() - staying.keys()))


def _left_behind(stuck: Fault, staying: dict[int, Call], left: list[int]) -> Fault:
    culprits = tuple(sorted(left if len(left) < len(staying) else staying))
    site, calls = first_frame(staying.values()), {**stuck.calls, **staying}
    return Fault(culprits=culprits, calls=calls, others=left, site=site, waited=stuck.waited)


def unreceived_messages(evidence: Evidence) -> Iterator[Fault]:
    """Messages that nobody has asked for when all ranks have ended their cell."""
    cell, graph = evidence.cell, evidence.graph
    if not all(seen.ended for seen in cell.ranks.values()):
        return
    for send in graph.messages.unreceived:
        if send.peer in cell.ranks and graph.has_finished(send.peer, send):
            now, earlier = graph.activities[send.peer], cell.ranks[send.peer].earlier
            posted = [cell.call(send.peer, event) for event in earlier[earlier["state"] == State.PENDING]]
            if not any(accepts(receive, send) for receive in [*now.posted, *now.background, *posted]):
                yield Fault(culprits=(send.rank,), calls={send.rank: send}, others=[send.peer])


_EXTRA = (
    "Every rank must take part in a collective, and reducing or gathering a sharded array is one. "
    "Look for a condition that differs between ranks: compute on all, then print or save on one. "
    "If it reads a clock or local data, let the ranks agree on the condition first."
)
_SKIPPED = (
    "Every rank must make the same calls, as many times. Look for a branch, an early stop or a loop length "
    "that depends on the rank or on its own data, and let all ranks agree on it first."
)
_EVEN = "Either side may need the change."
_REPEATED = (
    "This line ran before. If an earlier pass was the one left out, the passes since have mixed different steps."
)


def explain_call(evidence: Evidence, difference: Difference) -> Explanation:
    culprits = difference.culprits
    sides = sorted([*sides_of(difference.calls), *_sides_without(evidence, difference)], key=lambda side: side.ranks)
    if not culprits:
        return Explanation("the ranks issue different collectives, from different lines", sides, advice=_SKIPPED)
    rest = {rank for side in difference.sides for rank in side}.difference(culprits)
    is_extra = not difference.issuers or difference.issuers[0] in culprits
    call = difference.calls[culprits[0] if is_extra else difference.issuers[0]]
    noun = "a barrier" if call.kind == Kind.BARRIER or call.site.label else "a collective"
    if is_extra:
        summary = f"{subject(culprits, 'issues', 'issue')} {noun} that {subject(rest, 'does', 'do')} not"
    else:
        summary = f"{subject(culprits, 'never issues', 'never issue')} {noun} that {subject(rest, 'waits', 'wait')} in"
    details = list(_history(evidence, difference, call))
    if difference.tie:
        details.append(_EVEN)
    if evidence.cell.idle.intersection(difference.others):
        advice = "This call needs ranks that --ranks left out. Run it on all."
    elif (
        is_extra
        and call.flags & Flag.LAUNCH
        and noun == "a collective"
        and not _ran_just_before(evidence, difference, call)
    ):
        advice = _EXTRA
    else:
        advice = _SKIPPED
    return Explanation(summary, sides, details, advice)


def _history(evidence: Evidence, difference: Difference, call: Call) -> Iterator[str]:
    if slip := _slip(evidence, difference):
        extra, met = slip
        yield (
            f"It seems to begin at collective {extra.seq}. There rank {extra.rank} ran {extra.frame}, which "
            f"rank {met.rank} never runs, and it paired with {met.frame or 'another call'}."
        )
    if difference.edit is Edit.INSERT:  # where both are in one helper, its callers are what differs
        pair = difference.pair
        callers = next((both for both in zip(*(each.site.frames for each in pair)) if both[0] != both[1]), ())
        for each, frame in zip(pair, callers):
            if frame != each.frame:
                yield f"Rank {each.rank} came here from {frame}  {frame.code.strip()}"
    elif _ran_just_before(evidence, difference, call):
        yield _REPEATED


def _ran_just_before(evidence: Evidence, difference: Difference, call: Call) -> bool:
    if difference.edit is Edit.INSERT or not (difference.position and call.site_id):
        return False
    track = evidence.alignments[difference.group].tracks[call.rank]
    return call.site_id in track.column("site", call.seq - 1, call.seq)


def explain_message(evidence: Evidence, fault: Fault) -> Explanation:
    waiters = [rank for rank, call in fault.calls.items() if call.kind not in _MEETINGS]
    verb, noun, answer = {
        Kind.SEND: ("send", "a message", "receive"),
        Kind.RECEIVE: ("wait", "for a message", "send"),
        Kind.KEY: ("wait", "for a key", "set"),
    }[fault.calls[waiters[0]].kind]
    peers = subject(fault.others, f"never {answer}s", f"never {answer}")
    when = ", in the same cell" if evidence.cell.in_notebook else ""
    return Explanation(
        summary=f"{subject(waiters, f'{verb}s', verb)} {noun} that {peers}",
        sides=[*sides_of(fault.calls), *_sides_without(evidence, fault)],
        details=["The trace does not decide whether this call is one too many, or its answer is missing."],
        advice=f"Each call needs its answer on the other rank{when}. Compare the loops on both sides: they "
        "must end in the same pass, so decide when to stop on a value that all ranks share.",
    )


def _sides_without(evidence: Evidence, fault: Fault) -> list[Side]:
    cell, graph = evidence.cell, evidence.graph
    states: dict[int, tuple[str, Frame | None]] = {}
    elsewhere = {}
    for rank in set(fault.others) - fault.calls.keys():
        if rank in cell.idle:
            states[rank] = "not in --ranks", None
        elif graph.has_finished(rank, next(iter(fault.calls.values()))):
            states[rank] = _ending(cell.ranks[rank])
        elif rank in graph.by_rank:
            elsewhere[rank] = graph.by_rank[rank][0].call
        else:
            states[rank] = "no trace" if rank in cell.untraced else "had not got here", None
    sides = []
    for ranks in alike(states):
        what, frame = states[ranks[0]]
        sides.append(Side(tuple(ranks), what, frame=frame))
    return sides + sides_of(elsewhere)


def _ending(seen: RankCell) -> tuple[str, Frame | None]:
    if seen.returned and seen.returned.exit_at:
        return "ended without it, by an exit", seen.returned.exit_at
    return "ended without it", None
