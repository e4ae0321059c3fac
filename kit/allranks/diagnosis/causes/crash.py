"""`crash`: a process died.

Deaths are ordered by the time since the cell began. All ranks begin together, so no two clocks need to agree.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator

from allranks.diagnosis.causes.shutdown import late_ranks, looks_stuck
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, OwnFailure, Side, first_frame, sides_of
from allranks.diagnosis.pairing.alignment import align
from allranks.diagnosis.state.activity import lost_its_peer
from allranks.diagnosis.state.lifecycle import TOGETHER_SECONDS, meeting, meetings
from allranks.diagnosis.state.pace import usual_wait
from allranks.diagnosis.waiting.waits import Waits
from allranks.english import label
from allranks.ranges import alike
from allranks.runtimes.messages import Role, classify
from allranks.trace.cell import Call, Cell, RankCell
from allranks.trace.entries import Death, Message, innermost_of_user
from allranks.trace.records import Kind

_HUNG_SECONDS = 5.0


def seconds_to_failure(seen: RankCell) -> float:
    return min(entry.time - seen.origin for entry in (seen.returned, seen.death) if entry) / 1e9


def without_deaths_from_outside(cell: Cell) -> Cell:
    """Where a job that had long hung was killed as a whole, the hang is the finding."""
    running = [seen for seen in cell.ranks.values() if not seen.ended or seen.is_in_last_barrier]
    ends = {seen.rank: end for seen in running if (end := seen.death or seen.exited) and not end.how}
    # Before they have joined, processes have no moment in common.
    times = [(end.time - cell.ranks[rank].origin) / 1e9 for rank, end in ends.items()]
    is_apart = bool(times) and max(times) - min(times) > TOGETHER_SECONDS and not meetings(cell, at_exit=False)
    is_lone = len(ends) < min(2, cell.size) and len(cell.ranks) == cell.size
    if is_apart or is_lone or len(ends) < len(running) or not _has_hung(cell):
        return cell
    ranks = {rank: dataclasses.replace(seen, death=None) for rank, seen in cell.ranks.items()}
    note = "All ranks then died together. The trace cannot tell what ended the job."
    return dataclasses.replace(cell, ranks=ranks, cut=cell.cut or "timeout", problems=(*cell.problems, note))


def _has_hung(cell: Cell) -> bool:
    if not any(seen.death for seen in cell.ranks.values()):
        return False
    seconds = [wait.seconds for wait in Waits(cell, align(cell)).all]
    seconds += [stay.seconds for stay in meetings(cell, at_exit=False).values()]
    if any(looks_stuck(cell.ranks[rank]) for rank in late_ranks(cell)):
        seconds += [stay.seconds for stay in meetings(cell, at_exit=True).values()]
    return max(seconds, default=0) >= min(max(_HUNG_SECONDS, usual_wait(cell)), cell.timeout or math.inf)


def vanished_ranks(evidence: Evidence) -> Iterator[Fault]:
    """Ranks whose trace breaks off, where all that failed later did so for the loss of a peer."""
    ranks = evidence.cell.ranks
    if silent := tuple(rank for rank, seen in ranks.items() if seen.seconds_behind):
        failed = [seen for seen in ranks.values() if seen.error or seen.death]
        if failed and all(lost_its_peer(seen) or _died_of_a_peer(seen) for seen in failed):
            yield Fault(culprits=silent, calls=held_up_by(evidence, silent), others=list(ranks))


def _died_of_a_peer(seen: RankCell) -> bool:
    words = [message for message in seen.messages if classify(message.text).is_fatal]
    return bool(seen.death and seen.death.how and words) and all(classify(message.text).is_echo for message in words)


def first_deaths(evidence: Evidence) -> Iterator[Fault]:
    """Of ranks that neither waited for a peer, nor had parted from one, nor say that they lost one."""
    explained = evidence.diverged | {wait.rank for wait in evidence.graph.all if wait.missing}
    ranks = evidence.cell.ranks
    explained |= {rank for rank, seen in ranks.items() if _died_of_a_peer(seen) or _was_waiting(seen)}
    return _fault(evidence, [rank for rank in ranks if rank not in explained], OwnFailure)


def _was_waiting(seen: RankCell) -> bool:
    """At start-up or exit, without a fatal error of its own."""
    return meeting(seen) is not None and not _own_words(seen)


def _own_words(seen: RankCell) -> list[Message]:
    return [message for message in seen.messages if classify(message.text).role is Role.LOSS]


def any_deaths(evidence: Evidence) -> Iterator[Fault]:
    return _fault(evidence, evidence.cell.ranks, Fault)


def _fault(evidence: Evidence, candidates: Collection[int], kind: type[Fault]) -> Iterator[Fault]:
    ranks = evidence.cell.ranks
    deaths = {r: death for r in candidates if (death := ranks[r].death) and (ranks[r].stopped or not ranks[r].error)}
    if not deaths:
        return
    # A launcher kills the rest when one rank dies, and JAX aborts them later: keep those that went first.
    times = {rank: (death.time - ranks[rank].origin) / 1e9 for rank, death in deaths.items()}
    limit = min(times.values()) + TOGETHER_SECONDS
    first = [rank for rank in deaths if times[rank] <= limit]
    first = [rank for rank in first if not _died_of_a_peer(ranks[rank])] or first
    culprits = [rank for rank in first if deaths[rank].how or deaths[rank].out_of_memory] or first
    waiters, dead = held_up_by(evidence, culprits), set(culprits)
    own_calls = (wait.call for wait in evidence.graph.all if wait.rank in dead)
    site = innermost_of_user(deaths[culprits[0]].frames) or first_frame(own_calls)
    yield kind(culprits=tuple(culprits), calls=waiters, others=culprits, site=site)


def held_up_by(evidence: Evidence, failed: Collection[int]) -> dict[int, Call]:
    """The calls of those that wait for the failed ranks, or are in a call that they entered together."""
    gone, graph = set(failed), evidence.graph
    entered = (wait.call for wait in reversed(graph.all) if not wait.missing and wait.rank not in gone)
    shared = {c.rank: c for c in entered if c.kind == Kind.UNTRACED or not gone.isdisjoint(c.group.members)}
    return shared | graph.waiting_for(failed)


_ECHOES = " Errors that the other ranks print after this only follow from it."
_MEMORY = "Give the job more memory, or put fewer ranks on a host."
_UNKNOWN = "The trace does not say what ended it. The launcher's output, sacct or dmesg may name a signal or a limit."


def explain(evidence: Evidence, fault: Fault) -> Explanation:
    cell = evidence.cell
    deaths = {rank: death for rank in fault.culprits if (death := cell.ranks[rank].death)}
    first = deaths[fault.culprits[0]]
    ways = {rank: (death.how or "died", "", innermost_of_user(death.frames)) for rank, death in deaths.items()}
    details = list(dict.fromkeys(line for rank in fault.culprits[:2] for line in _quotations(cell.ranks[rank])))
    if first.out_of_memory:
        details.append("Just then the kernel killed a process of its control group for lack of memory.")
    if len(deaths) > 1 and not first.how:
        details.append(f"{label(deaths).capitalize()} died together: any may have been first.")
    sides = [*(Side(tuple(ranks), *ways[ranks[0]]) for ranks in alike(ways)), *sides_of(fault.calls)]
    advice = _advice(cell, fault, first)
    return Explanation(f"{label(deaths)} died: {first.how}".removesuffix(": "), sides, details, advice)


def _quotations(seen: RankCell) -> Iterator[str]:
    for message in _own_words(seen)[:2] or seen.messages[-2:]:
        source = "In the job's error output" if message.shared else f"Rank {seen.rank} wrote"
        yield f"{source}: {message.text}"


def _advice(cell: Cell, fault: Fault, death: Death) -> str:
    seen = cell.ranks[fault.culprits[0]]
    if death.out_of_memory or any(classify(message.text).lacks_memory for message in seen.messages):
        return _MEMORY + _ECHOES
    if death.by_call:
        return "The program ended itself on this line." + _ECHOES
    if _died_of_a_peer(seen):
        return "It says that it lost a peer or the coordinator, and the trace does not show why. Look at the network."
    if death.frames:
        return "The fault is in native code below this line."
    if unseen := cell.untraced.difference(fault.culprits):
        return f"The trace of {label(unseen)} is missing or torn, so the evidence does not decide what failed first."
    return _UNKNOWN + _ECHOES


def explain_vanished(evidence: Evidence, fault: Fault) -> Explanation:
    hosts = sorted({evidence.cell.ranks[rank].host for rank in fault.culprits})
    return Explanation(
        f"{label(fault.culprits)} vanished, and the others then failed for the loss of a peer",
        [Side(fault.culprits, "trace breaks off"), *sides_of(fault.calls)],
        advice=f"Look at {', '.join(hosts[:4])} with sacct or dmesg, for a failure of the host or a kill." + _ECHOES,
    )
