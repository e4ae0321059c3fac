"""`crash`: a process died.

Deaths are ordered by the time since the cell began. All ranks begin together, so no two clocks need to agree.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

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
from allranks.diagnosis.state.activity import lost_its_peer
from allranks.diagnosis.state.echoes import died_of_a_peer, may_be_echo, own_last_words
from allranks.diagnosis.state.lifecycle import (
    TOGETHER_SECONDS,
    meeting,
    seconds_into_cell,
)
from allranks.english import label
from allranks.runtimes.messages import classify
from allranks.trace.cell import Cell, RankCell
from allranks.trace.entries.base import innermost_of_user
from allranks.trace.entries.process import Death


def seconds_to_failure(seen: RankCell) -> float:
    """When a rank raised or died, counted from the start of the cell."""
    times = [entry.time for entry in (seen.returned, seen.death) if entry]
    return seconds_into_cell(seen, min(times))


def vanished_ranks(evidence: Evidence) -> Iterator[Fault]:
    """Ranks whose trace breaks off, where all that failed later did so for the loss of a peer."""
    ranks = evidence.cell.ranks
    silent = tuple(rank for rank, seen in ranks.items() if seen.seconds_behind)
    if not silent:
        return
    failed = [seen for seen in ranks.values() if seen.error or seen.death]
    if failed and all(map(_failed_for_a_peer, failed)):
        yield Fault(culprits=silent, calls=evidence.graph.held_up_by(silent), others=list(ranks))


def _failed_for_a_peer(seen: RankCell) -> bool:
    return lost_its_peer(seen) or died_of_a_peer(seen)


def first_deaths(evidence: Evidence) -> Iterator[Fault]:
    """Deaths of ranks that neither waited for a peer, nor had diverged from one, nor say that they lost one."""
    explained = evidence.diverged | {wait.rank for wait in evidence.graph.all if wait.missing}
    unexplained = []
    for rank, seen in evidence.cell.ranks.items():
        if not (rank in explained or died_of_a_peer(seen) or _was_waiting(seen)):
            unexplained.append(rank)
    return _fault(evidence, unexplained, OwnFailure)


def _was_waiting(seen: RankCell) -> bool:
    """Whether a rank waited at start-up or exit, without a fatal error of its own."""
    return meeting(seen) is not None and not own_last_words(seen)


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
    yield kind(culprits=tuple(culprits), calls=evidence.graph.held_up_by(culprits), others=culprits, site=site)


def _deaths(cell: Cell, ranks: Collection[int]) -> dict[int, Death]:
    return {rank: death for rank in ranks if (death := cell.ranks[rank].death)}


def _first_to_die(cell: Cell, deaths: dict[int, Death]) -> list[int]:
    """The ranks that went first. A launcher kills the rest when one rank dies, and JAX aborts them later."""
    times = {rank: seconds_into_cell(cell.ranks[rank], death.time) for rank, death in deaths.items()}
    limit = min(times.values()) + TOGETHER_SECONDS
    first = [rank for rank in deaths if times[rank] <= limit]
    first = _preferably(first, lambda rank: not died_of_a_peer(cell.ranks[rank]))
    return _preferably(first, lambda rank: bool(deaths[rank].how) or deaths[rank].out_of_memory)


def _preferably(ranks: list[int], test: Callable[[int], bool]) -> list[int]:
    """The ranks that pass a test, or all if none does."""
    return [rank for rank in ranks if test(rank)] or ranks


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
    return not own_last_words(seen)


def _figures_at_kill(evidence: Evidence, fault: Fault) -> LastFigures:
    """The culprits' last use of memory. Near a limit it counts as at that limit only if it was still rising."""
    figures = last_figures(evidence.cell, fault.culprits)
    if figures.is_near_limit and _leaks_that_filled(evidence, fault):
        return figures._replace(is_at_limit=True)
    return figures


def _leaks_that_filled(evidence: Evidence, fault: Fault) -> list[Leak]:
    """The leaks under the culprits' limits. The kernel kills the largest process, which need not be one that grows."""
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
    for message in own_last_words(seen)[:2] or seen.messages[-2:]:
        if message.shared:
            yield f"In the job's error output: {message.text}"
        else:
            yield f"Rank {seen.rank} wrote: {message.text}"


def _advice(cell: Cell, fault: Fault, death: Death) -> str:
    seen = cell.ranks[fault.culprits[0]]
    if death.by_call:
        return "The program ended itself on this line." + _ECHOES
    if died_of_a_peer(seen):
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
