"""`absent`: a call that some ranks make and others never do."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from allranks.diagnosis.divergence.differences import Difference, Edit, unanswered
from allranks.diagnosis.divergence.insertions import Slip, earlier_slip
from allranks.diagnosis.divergence.lines import deciding_line
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Doing, Explanation, Fault, Side, sides_doing, sides_of
from allranks.diagnosis.forks import Callers
from allranks.diagnosis.grouping import all_of, differ, first_value
from allranks.diagnosis.pairing.alignment import locate, place_of
from allranks.diagnosis.pairing.callers import as_launched, callers_of
from allranks.diagnosis.pairing.messages import asked_for, envelopes_of
from allranks.diagnosis.waiting.graph import Deadlock, WaitGraph
from allranks.english import subject
from allranks.source.conditions import conditions
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries.base import Frame, innermost_of_user
from allranks.trace.records import Kind, State
from allranks.trace.stacks import are_on_one_line


def inserted_calls(evidence: Evidence) -> Iterator[Difference]:
    """One side makes a call that the other passes over on the way to a later one."""
    for difference in evidence.edits(Edit.INSERT):
        yield _from_its_start(evidence, difference)


def appended_calls(evidence: Evidence) -> Iterator[Difference]:
    """One side makes a call after the other has ended its cell."""
    for difference in evidence.edits(Edit.APPEND):
        yield _from_its_start(evidence, difference)
    for stuck in evidence.graph.abandoned:  # those that no alignment covers
        wait = stuck.waits[0]
        if wait.call.is_meeting:
            difference = unanswered(evidence.graph, stuck.calls, stuck.others)
            difference.waited = stuck.waited if wait.call.kind == Kind.BARRIER else wait.seconds
            yield difference


def _from_its_start(evidence: Evidence, difference: Difference) -> Difference:
    """The difference, with the line at which it began."""
    cell = evidence.cell
    if slip := _slip(evidence, difference):
        return replace(difference, site=deciding_line(cell, slip.extra, slip.met.rank, slip.met))
    issuers = difference.issuers or difference.culprits or difference.sides[0]
    return replace(difference, site=_line_of_lack(cell, difference.calls, issuers, difference.ranks))


def _line_of_lack(cell: Cell, calls: Mapping[int, Call], issuers: Sequence[int], ranks: set[int]) -> Frame | None:
    """The line of the call that the `issuers` make, and that the rest of the `ranks` lack."""
    calls = as_launched(cell, calls)
    call = next((calls[rank] for rank in issuers if calls[rank].frame), None)
    peers = ranks.difference(issuers)
    if call is None:
        return None
    if not peers:
        return call.frame
    return deciding_line(cell, call, min(peers), calls.get(min(peers)))


def _slip(evidence: Evidence, fault: Fault) -> Slip | None:
    alignment = evidence.alignments.get(fault.group)
    if alignment is None or not fault.position or not fault.culprits:
        return None
    culprit = fault.culprits[0]
    peers = alignment.tracks.keys() - set(fault.culprits)
    if culprit not in alignment.tracks or not peers:
        return None
    return earlier_slip(alignment, (culprit, min(peers)), fault.position)


def unanswered_messages(evidence: Evidence) -> Iterator[Fault]:
    """Ranks wait in an exchange that their peers have left, for the end of the cell or for a collective."""
    graph = evidence.graph
    for stuck in graph.abandoned:
        call = stuck.waits[0].call
        if call.is_meeting:
            continue
        staying = dict(stuck.calls)
        for rank, behind in graph.waiting_for(stuck.calls).items():
            if are_on_one_line(behind.site.stack, call.site.stack):
                staying[rank] = behind
        yield _left_behind(evidence.cell, stuck, staying, left=graph.finished_among(stuck.others, call))
    for stuck in graph.deadlocks:
        staying = _outside_meetings(stuck)
        if 0 < len(staying) < len(stuck.calls) and all(map(graph.has_completed_before, staying.values())):
            yield _left_behind(evidence.cell, stuck, staying, left=sorted(stuck.calls.keys() - staying.keys()))


def _outside_meetings(fault: Fault) -> dict[int, Call]:
    return {rank: call for rank, call in fault.calls.items() if not call.is_meeting}


def _left_behind(cell: Cell, stuck: Deadlock, staying: dict[int, Call], left: list[int]) -> Fault:
    """Blame the smaller side, and on a tie those that stay."""
    culprits = min(list(staying), left, key=len)
    calls = {**stuck.calls, **staying}
    next_to_them = sorted(staying, key=lambda rank: staying[rank].peer not in left)
    return Fault(
        culprits=tuple(sorted(culprits)),
        calls=calls,
        others=left,
        site=_line_of_lack(cell, calls, next_to_them, {*staying, *left}),
        waited=stuck.waited,
    )


def unreceived_messages(evidence: Evidence) -> Iterator[Fault]:
    """Messages that nobody has asked for when all ranks have ended their cell."""
    cell, graph = evidence.cell, evidence.graph
    if not all(seen.ended for seen in cell.ranks.values()):
        return
    still_asked_for = functools.cache(lambda rank: asked_for(_outliving_the_cell(graph, rank)))
    for send in graph.messages.unreceived:
        if send.peer not in cell.ranks or not graph.has_finished(send.peer, send):
            continue
        if still_asked_for(send.peer).isdisjoint(envelopes_of(send)):
            yield Fault(culprits=(send.rank,), calls={send.rank: send}, others=[send.peer])


def _outliving_the_cell(graph: WaitGraph, rank: int) -> list[Call]:
    """A rank's open requests and the calls of its other threads, which may still take a message."""
    now, earlier = graph.activities[rank], graph.cell.ranks[rank].earlier
    posted_earlier = graph.cell.calls(rank, earlier[earlier["state"] == State.PENDING])
    return [*now.posted, *now.background, *posted_earlier]


_EXTRA = (
    "Every rank must take part in a collective, and reducing or gathering a sharded array is one. "
    "Look for a condition that differs between ranks: compute on all, then print or save on one. "
    "If it reads a clock or local data, let the ranks agree on the condition first."
)
_SKIPPED = (
    "Every rank must make the same calls, as many times. Look for a branch, an early stop or a loop length "
    "that depends on the rank or on its own data, and let all ranks agree on it first."
)
_IN_LIBRARY = (
    "They diverge inside {function}, so the ranks have given that library different things to do. Give it the same "
    "options, callbacks and hooks on every rank, also those that only save or log, and as many batches or steps."
)
_IN_CALLBACK = (
    "They diverge inside {function}, which calls your code. Look there for a condition that differs between ranks, and "
    "let all ranks agree on it first. If there is none, give the library the same callbacks and hooks on every rank."
)
_EVEN = "Either side may need the change."
_REPEATED = (
    "This line ran before. If an earlier pass was the one left out, the passes since have mixed different steps."
)


def explain_call(evidence: Evidence, difference: Difference) -> Explanation:
    culprits = difference.culprits
    sides = sorted([*sides_of(difference.calls), *_sides_without(evidence, difference)], key=lambda side: side.ranks)
    callers = _callers(evidence, difference)
    if not culprits:
        summary = "the ranks issue different collectives, from different lines"
        return Explanation(summary, sides, advice=_library_advice(evidence.cell, callers) or _SKIPPED, callers=callers)

    rest = set(all_of(difference.sides)).difference(culprits)
    is_extra = not difference.issuers or difference.issuers[0] in culprits
    if is_extra:
        call = difference.calls[culprits[0]]
        summary = f"{subject(culprits, 'issues', 'issue')} {_noun(call)} that {subject(rest, 'does', 'do')} not"
    else:
        call = difference.calls[difference.issuers[0]]
        who = subject(culprits, "never issues", "never issue")
        summary = f"{who} {_noun(call)} that {subject(rest, 'waits', 'wait')} in"

    details = list(_history(evidence, difference, call))
    if difference.tie:
        details.append(_EVEN)

    if evidence.cell.idle.intersection(difference.others):
        advice = "This call needs ranks that --ranks left out. Run it on all."
    elif in_library := _library_advice(evidence.cell, callers):
        advice = in_library
    elif is_extra and _may_be_unwitting(evidence, difference, call):
        advice = _EXTRA
    else:
        advice = _SKIPPED
    return Explanation(summary, sides, details, advice, callers=callers)


def _callers(evidence: Evidence, difference: Difference) -> Callers:
    """Those of the calls that differ. A call that is merely left over says less than the one that was too many."""
    slip = _slip(evidence, difference)
    if slip is None or difference.edit is Edit.INSERT:
        return callers_of(evidence.cell, difference.calls)
    return replace(callers_of(evidence.cell, {call.rank: call for call in slip}), position=slip.extra.seq)


def _library_advice(cell: Cell, callers: Callers) -> str:
    """The advice for ranks that diverge in a library's code. Otherwise none."""
    forks = [way.frames[-1] for way in callers.ways if way.frames]
    if not forks or any(frame.user for frame in forks):
        return ""
    if differ(frame.function for frame in forks):  # one statement has called a different function on each side
        forks = list(callers.shared.frames)
    if not forks or forks[0].user:
        return ""
    function = forks[0].function.replace("<locals>.", "")
    for frame in all_of(way.frames for way in callers.ways):
        if frame.user and any(conditions(locate(cell, frame))):
            return _IN_CALLBACK.format(function=function)
    return _IN_LIBRARY.format(function=function)


def _is_barrier(call: Call) -> bool:
    return call.kind == Kind.BARRIER or bool(call.site.label)


def _noun(call: Call) -> str:
    return "a barrier" if _is_barrier(call) else "a collective"


def _may_be_unwitting(evidence: Evidence, difference: Difference, call: Call) -> bool:
    """Whether the user may not know that the line communicates. That is so for a launch, unless a loop repeats it."""
    if not call.is_launch or _is_barrier(call):
        return False
    return not _ran_just_before(evidence, difference, call)


def _history(evidence: Evidence, difference: Difference, call: Call) -> Iterator[str]:
    """Sentences on how the ranks came to the call."""
    if slip := _slip(evidence, difference):
        extra, met = slip
        ours, theirs = _own_line(evidence.cell, extra, met), _own_line(evidence.cell, met, extra)
        yield (
            f"It seems to begin at collective {extra.seq}. There rank {extra.rank} ran {ours}, which "
            f"rank {met.rank} never runs, and it paired with {theirs or 'another call'}."
        )
    elif _ran_just_before(evidence, difference, call):
        yield _REPEATED


def _own_line(cell: Cell, call: Call, other: Call) -> Frame | None:
    """A line on a call's stack that the other's lacks: the user's innermost, or else the first in a library."""
    theirs = set(place_of(cell, other.site))
    own = tuple(frame for frame, step in zip(call.site.stack, place_of(cell, call.site)) if step not in theirs)
    if not own:
        return call.frame
    return innermost_of_user(own) or own[-1]


def _ran_just_before(evidence: Evidence, difference: Difference, call: Call) -> bool:
    if difference.edit is Edit.INSERT or not difference.position or not call.site_id:
        return False
    track = evidence.alignments[difference.group].tracks[call.rank]
    return call.site_id in track.column("site", call.seq - 1, call.seq)


class _Exchange(NamedTuple):
    """The words for one end of an exchange."""

    verb: str
    what: str
    answer: str  # the verb for the other end


_EXCHANGES = {
    Kind.SEND: _Exchange("send", "a message", "receive"),
    Kind.RECEIVE: _Exchange("wait", "for a message", "send"),
    Kind.KEY: _Exchange("wait", "for a key", "set"),
}


def explain_message(evidence: Evidence, fault: Fault) -> Explanation:
    waiters = _outside_meetings(fault)
    verb, what, answer = _EXCHANGES[first_value(waiters).kind]
    who = subject(waiters, f"{verb}s", verb)
    peers = subject(fault.others, f"never {answer}s", f"never {answer}")
    where = "on the other rank"
    if evidence.cell.in_notebook:
        where += ", in the same cell"
    return Explanation(
        summary=f"{who} {what} that {peers}",
        sides=[*sides_of(fault.calls), *_sides_without(evidence, fault)],
        details=["The trace does not decide whether this call is one too many, or its answer is missing."],
        advice=f"Each call needs its answer {where}. No branch may take one side past the exchange, and the loops must "
        "end in the same pass. So choose branches and decide when to stop on a value that all ranks share.",
    )


def _sides_without(evidence: Evidence, fault: Fault) -> list[Side]:
    """What the ranks do that lack the call."""
    cell, graph = evidence.cell, evidence.graph
    doings = {}
    elsewhere = {}
    for rank in set(fault.others) - fault.calls.keys():
        if rank in cell.idle:
            doings[rank] = Doing("not in --ranks")
        elif graph.has_finished(rank, first_value(fault.calls)):
            doings[rank] = _ending(cell.ranks[rank])
        elif rank in graph.by_rank:
            elsewhere[rank] = graph.by_rank[rank][0].call
        elif rank in cell.untraced:
            doings[rank] = Doing("no trace")
        else:
            doings[rank] = Doing("had not got here")
    return sides_doing(doings) + sides_of(elsewhere)


def _ending(seen: RankCell) -> Doing:
    if seen.returned and seen.returned.exit_at:
        return Doing("ended without it, by an exit", frame=seen.returned.exit_at)
    return Doing("ended without it")
