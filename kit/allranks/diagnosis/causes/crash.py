"""`crash`: a process died.

Deaths are ordered by the time since the cell began. All ranks begin together, so no two clocks need to agree.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator

from allranks.diagnosis.causes.shutdown import late_ranks, looks_stuck
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import (
    Doing,
    Explanation,
    Fault,
    OwnFailure,
    Side,
    first_frame,
    sentence,
    sides_doing,
    sides_of,
)
from allranks.diagnosis.memory.figures import LastFigures, last_figures
from allranks.diagnosis.memory.leaks import Leak
from allranks.diagnosis.pairing.alignment import align
from allranks.diagnosis.state.activity import lost_its_peer
from allranks.diagnosis.state.echoes import may_be_echo
from allranks.diagnosis.state.lifecycle import (
    TOGETHER_SECONDS,
    Meeting,
    as_timed_out,
    meeting,
    meetings,
    seconds_into_cell,
)
from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.waiting.waits import Wait, Waits
from allranks.english import label, subject
from allranks.runtimes.launchers import RAY_WORKER
from allranks.runtimes.messages import Role, classify
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.process import Death, Message
from allranks.trace.records import Kind, State

_HUNG_SECONDS = 5.0


def seconds_to_failure(seen: RankCell) -> float:
    """When a rank raised or died, counted from the start of the cell."""
    times = [entry.time for entry in (seen.returned, seen.death) if entry]
    return seconds_into_cell(seen, min(times))


def without_deaths_from_outside(cell: Cell) -> Cell:
    """The cell without its deaths, if a job that had long hung was killed as a whole. Then the hang is the finding.

    Nor is it a death that Ray ends its actors.
    """
    if _was_ended_for_a_frozen_rank(cell):
        note = "The runtime then took the frozen rank for lost, and ended the job."
    elif _was_killed_as_a_whole(cell) and _has_hung(cell):
        note = "All ranks then died together. The trace cannot tell what ended the job."
    elif _was_dismissed_by_ray(cell):
        return _as_dismissed(cell)
    else:
        return cell
    ranks = {rank: dataclasses.replace(seen, death=None) for rank, seen in cell.ranks.items()}
    return as_timed_out(cell, ranks, note)


def _was_dismissed_by_ray(cell: Cell) -> bool:
    """Whether workers of Ray have died, and no call has suffered. Ray kills its actors once their work is done."""
    dead = [seen for seen in cell.ranks.values() if seen.death]
    if cell.name != RAY_WORKER or not dead:
        return False
    if not all(_died_silently(seen) or _died_of_a_peer(seen) for seen in dead):
        return False
    if any((seen.events["state"] == State.FAILED).any() for seen in cell.ranks.values()):
        return False
    if meetings(cell, at_exit=False):
        return False
    return not any(wait.missing for wait in Waits(cell, align(cell)).all)


def _died_silently(seen: RankCell) -> bool:
    assert seen.death
    return not (seen.death.how or seen.death.out_of_memory or _own_words(seen))


def _as_dismissed(cell: Cell) -> Cell:
    """The cell as if the ranks that died had ended their work."""
    ranks = dict(cell.ranks)
    dead = _deaths(cell, ranks)
    for rank in dead:
        ranks[rank] = dataclasses.replace(ranks[rank], death=None, ended=True)
    note = (
        f"{subject(dead, 'was', 'were')} killed while no rank waited, which is how Ray ends an actor. "
        "If that came too early, Ray's own output has the reason"
    )
    return dataclasses.replace(cell, ranks=ranks, problems=(*cell.problems, sentence(note)))


def _was_ended_for_a_frozen_rank(cell: Cell) -> bool:
    """Whether a recorded rank is stopped, and all others that died did so for the loss of a peer."""
    if not cell.recorded or not any(seen.condition for seen in cell.ranks.values()):
        return False
    dead = [seen for seen in cell.ranks.values() if seen.death and not seen.condition]
    return bool(dead) and all(map(_died_of_a_peer, dead))


def _was_killed_as_a_whole(cell: Cell) -> bool:
    """Whether all ranks that still ran ended together, and none in a known way."""
    times = []
    for seen in cell.ranks.values():
        if seen.ended and not seen.is_in_last_barrier:
            continue
        end = seen.death or seen.exited
        if end is None or end.how:
            return False
        times.append(seconds_into_cell(seen, end.time))
    all_are_traced = len(cell.ranks) == cell.size
    if all_are_traced and len(times) < min(2, cell.size):  # one alone may have died of anything
        return False
    if max(times, default=0) - min(times, default=0) <= TOGETHER_SECONDS:
        return True
    # Before they have joined, processes have no moment in common.
    return bool(meetings(cell, at_exit=False))


def _has_hung(cell: Cell) -> bool:
    """Whether some rank has died, and some wait had lasted unusually long by then."""
    if not any(seen.death for seen in cell.ranks.values()):
        return False
    stays: list[Wait | Meeting] = [*Waits(cell, align(cell)).all, *meetings(cell, at_exit=False).values()]
    if any(looks_stuck(cell.ranks[rank]) for rank in late_ranks(cell)):
        stays += meetings(cell, at_exit=True).values()
    limit = max(_HUNG_SECONDS, usual_wait(cell))
    if cell.timeout:
        limit = min(limit, cell.timeout)
    return any(stay.seconds >= limit for stay in stays)


def vanished_ranks(evidence: Evidence) -> Iterator[Fault]:
    """Ranks whose trace breaks off, where all that failed later did so for the loss of a peer."""
    ranks = evidence.cell.ranks
    silent = tuple(rank for rank, seen in ranks.items() if seen.seconds_behind)
    if not silent:
        return
    failed = [seen for seen in ranks.values() if seen.error or seen.death]
    if failed and all(map(_failed_for_a_peer, failed)):
        yield Fault(culprits=silent, calls=held_up_by(evidence, silent), others=list(ranks))


def _failed_for_a_peer(seen: RankCell) -> bool:
    return lost_its_peer(seen) or _died_of_a_peer(seen)


def _died_of_a_peer(seen: RankCell) -> bool:
    """Whether a rank died with no other fatal words than that it had lost a peer."""
    if seen.death is None or not seen.death.how:
        return False
    fatal = [message for message in seen.messages if classify(message.text).is_fatal]
    return bool(fatal) and all(classify(message.text).is_echo for message in fatal)


def first_deaths(evidence: Evidence) -> Iterator[Fault]:
    """Deaths of ranks that neither waited for a peer, nor had diverged from one, nor say that they lost one."""
    explained = evidence.diverged | {wait.rank for wait in evidence.graph.all if wait.missing}
    unexplained = []
    for rank, seen in evidence.cell.ranks.items():
        if not (rank in explained or _died_of_a_peer(seen) or _was_waiting(seen)):
            unexplained.append(rank)
    return _fault(evidence, unexplained, OwnFailure)


def _was_waiting(seen: RankCell) -> bool:
    """Whether a rank waited at start-up or exit, without a fatal error of its own."""
    return meeting(seen) is not None and not _own_words(seen)


def _own_words(seen: RankCell) -> list[Message]:
    return [message for message in seen.messages if classify(message.text).role is Role.LOSS]


def any_deaths(evidence: Evidence) -> Iterator[Fault]:
    """The earliest deaths, whatever may have led to them."""
    return _fault(evidence, evidence.cell.ranks, Fault)


def _fault(evidence: Evidence, candidates: Collection[int], kind: type[Fault]) -> Iterator[Fault]:
    cell = evidence.cell
    deaths = {}
    for rank, death in _deaths(cell, candidates).items():
        seen = cell.ranks[rank]
        if seen.stopped or not seen.error:  # else its exception came first
            deaths[rank] = death
    if not deaths:
        return
    culprits = _first_to_die(cell, deaths)
    site = innermost_of_user(deaths[culprits[0]].frames)
    if site is None:
        dead = set(culprits)
        site = first_frame(wait.call for wait in evidence.graph.all if wait.rank in dead)
    yield kind(culprits=tuple(culprits), calls=held_up_by(evidence, culprits), others=culprits, site=site)


def _deaths(cell: Cell, ranks: Collection[int]) -> dict[int, Death]:
    return {rank: death for rank in ranks if (death := cell.ranks[rank].death)}


def _first_to_die(cell: Cell, deaths: dict[int, Death]) -> list[int]:
    """The ranks that went first. A launcher kills the rest when one rank dies, and JAX aborts them later."""
    times = {rank: seconds_into_cell(cell.ranks[rank], death.time) for rank, death in deaths.items()}
    limit = min(times.values()) + TOGETHER_SECONDS
    first = [rank for rank in deaths if times[rank] <= limit]
    first = _preferably(first, lambda rank: not _died_of_a_peer(cell.ranks[rank]))
    return _preferably(first, lambda rank: bool(deaths[rank].how) or deaths[rank].out_of_memory)


def _preferably(ranks: list[int], test: Callable[[int], bool]) -> list[int]:
    """The ranks that pass a test, or all if none does."""
    return [rank for rank in ranks if test(rank)] or ranks


def held_up_by(evidence: Evidence, failed: Collection[int]) -> dict[int, Call]:
    """The calls of those that wait for the failed ranks, or are in a call that they entered together."""
    gone = set(failed)
    entered = {}
    for wait in reversed(evidence.graph.all):
        if wait.missing or wait.rank in gone:
            continue
        if wait.call.kind == Kind.UNTRACED or not gone.isdisjoint(wait.call.group.members):
            entered[wait.rank] = wait.call
    return entered | evidence.graph.waiting_for(failed)


_ECHOES = " Errors that the other ranks print after this only follow from it."
_MEMORY = "Give the job more memory, or put fewer ranks on a host."
_LEAK = "The memory of rank {rank} grew steadily, as a note says. If that is a leak, a higher limit only puts this off."
_AT_LIMIT = "So it was probably killed for lack of memory."
_NEAR_LIMIT = "Lack of memory may be the cause."
_FAR_BELOW = "That is far below the limit."
_UNKNOWN = "The trace does not say what ended it. The launcher's output, sacct or dmesg may name a signal or a limit."


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    deaths = _deaths(cell, fault.culprits)
    first = deaths[fault.culprits[0]]
    summary = f"{label(deaths)} died"
    if first.how:
        summary += f": {first.how}"

    doings = {rank: Doing(death.how or "died", frame=innermost_of_user(death.frames)) for rank, death in deaths.items()}
    quotations: list[str] = []
    for rank in fault.culprits[:2]:
        quotations += _quotations(cell.ranks[rank])
    details = list(dict.fromkeys(quotations))
    if first.out_of_memory:
        details.append("Just then the kernel killed a process of its control group for lack of memory.")
    if len(deaths) > 1 and not first.how:
        details.append(sentence(f"{label(deaths)} died together: any may have been first"))

    seen, figures = cell.ranks[fault.culprits[0]], LastFigures()
    is_stated = first.out_of_memory or any(classify(message.text).lacks_memory for message in seen.messages)
    if is_stated:
        figures = last_figures(cell, deaths)
        details.append(figures.text)
    elif _may_be_killed(seen):
        figures = _figures_at_kill(evidence, fault)
        details.append(_with_meaning(figures))
    advice = _advice(cell, fault, first)
    if is_stated or figures.is_at_limit:
        advice = _advice_on_memory(evidence, fault)
    return Explanation(summary, [*sides_doing(doings), *sides_of(fault.calls)], list(filter(None, details)), advice)


def _may_be_killed(seen: RankCell) -> bool:
    """Whether a rank died by SIGKILL, or without any sign of why. Only a keeper learns the signal."""
    assert seen.death
    if seen.death.how:
        return seen.death.how == "killed by SIGKILL"
    return not _own_words(seen)


def _figures_at_kill(evidence: Evidence, fault: Fault) -> LastFigures:
    """Memory that was rising near a limit has probably reached it. A job may also stay just below it for days."""
    figures = last_figures(evidence.cell, fault.culprits)
    if figures.is_near_limit and _leaks_that_filled(evidence, fault):
        return figures._replace(is_at_limit=True)
    return figures


def _leaks_that_filled(evidence: Evidence, fault: Fault) -> list[Leak]:
    """The kernel kills the largest process under a limit, and that need not be the one that grows."""
    found = []
    for leak in evidence.leaks:
        shares_limit = leak.limit and not set(leak.limit.ranks).isdisjoint(fault.culprits)
        if shares_limit and not leak.on_device and leak.growth.has_taken_room:
            found.append(leak)
    return found


def _with_meaning(figures: LastFigures) -> str:
    if figures.is_at_limit:
        return f"{figures.text} {_AT_LIMIT}"
    if figures.is_near_limit:
        return f"{figures.text} {_NEAR_LIMIT}"
    if figures.is_far_below:
        return f"{figures.text} {_FAR_BELOW}"
    return figures.text


def _advice_on_memory(evidence: Evidence, fault: Fault) -> str:
    for leak in _leaks_that_filled(evidence, fault):
        if not leak.growth.may_be_loading:
            return _LEAK.format(rank=leak.rank) + _ECHOES
    return _MEMORY + _ECHOES


def _quotations(seen: RankCell) -> Iterator[str]:
    """A rank's first fatal words, or else its last words."""
    for message in _own_words(seen)[:2] or seen.messages[-2:]:
        if message.shared:
            yield f"In the job's error output: {message.text}"
        else:
            yield f"Rank {seen.rank} wrote: {message.text}"


def _advice(cell: Cell, fault: Fault, death: Death) -> str:
    seen = cell.ranks[fault.culprits[0]]
    if death.by_call:
        return "The program ended itself on this line." + _ECHOES
    if _died_of_a_peer(seen):
        return "It says that it lost a peer or the coordinator, and the trace does not show why. Look at the network."
    if death.frames:
        return "The fault is in native code below this line."
    is_known_to_be_first = seen.has_joined and not may_be_echo(cell, seen)
    unseen = cell.untraced.difference(fault.culprits)
    if unseen and not is_known_to_be_first:
        who = label(unseen)
        return f"The trace of {who} is missing or damaged, so the evidence does not decide what failed first."
    return _UNKNOWN + _ECHOES


def explain_vanished(evidence: Evidence, fault: Fault) -> Explanation:
    hosts = sorted({evidence.cell.ranks[rank].host for rank in fault.culprits})
    advice = f"Look at {', '.join(hosts[:4])} with sacct or dmesg, for a failure of the host or a kill." + _ECHOES
    figures = _figures_at_kill(evidence, fault)._replace(is_far_below=False)  # they may be a minute old
    details = []
    if figures.text:
        details.append(_with_meaning(figures))
    if figures.is_at_limit:
        advice = _advice_on_memory(evidence, fault)
    return Explanation(
        f"{label(fault.culprits)} vanished, and the others then failed for the loss of a peer",
        [Side(fault.culprits, "trace breaks off"), *sides_of(fault.calls)],
        details,
        advice,
    )
