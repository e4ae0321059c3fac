"""The findings that stacks can support. Each also says what else would look the same.

Each fault involves all ranks, so the first rule that finds one decides.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, minority
from allranks.diagnosis.forks import place_of_frames
from allranks.diagnosis.pairing.alignment import locate
from allranks.diagnosis.sightings.standstill import Standstill, standstill_of
from allranks.diagnosis.sightings.wording import (
    RECORD,
    callers_seen,
    initialize_arguments,
    native_stacks,
    sides_seen,
    slow_or_stuck,
    with_peek_again,
)
from allranks.diagnosis.waiting.nccl import read_nccl
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.cell import Cell
from allranks.trace.sightings import DETECTING_THE_CLUSTER, Sightings, ThreadPlace, ThreadState
from allranks.trace.stacks import telling_frames

_DETECT_NOTHING = (
    "It has not tried to connect yet: JAX takes this machine for part of a cluster, and asks that for its peers. Pass "
    "coordinator_address, num_processes and process_id, with cluster_detection_method='deactivate'."
)


@dataclass(kw_only=True)
class SightedFault(Fault):
    job: Sightings
    waiting: Collection[int] = ()  # the ranks that stayed in one wait


def _fault(job: Sightings, culprits: Collection[int], waiting: Collection[int] = ()) -> SightedFault:
    """Make a fault whose site is the line of a culprit, or else of any rank."""
    fault = SightedFault(job=job, waiting=waiting, culprits=tuple(sorted(culprits)), others=range(job.size))
    for rank in (*culprits, *job.places):
        if rank in job.places and job.places[rank].line:
            fault.site = job.places[rank].line
            break
    return fault


def _standstill(evidence: Evidence) -> Standstill | None:
    assert evidence.cell.sightings
    found = standstill_of(evidence.cell.sightings)
    return found if isinstance(found, Standstill) else None


# A rank that does not wait


def stopped_ranks(evidence: Evidence) -> Iterator[SightedFault]:
    job = evidence.cell.sightings
    assert job
    if stopped := [rank for rank, seen in job.ranks.items() if seen.stopped]:
        yield _fault(job, stopped)


def explain_stopped(evidence: Evidence, fault: SightedFault) -> Explanation:
    process = fault.job.ranks[fault.culprits[0]].process
    summary = f"{subject(fault.culprits, 'is', 'are')} frozen: the process is stopped"
    advice = f"A signal or a debugger stopped it. SIGCONT lets it go on: `kill -CONT {process.pid}` on {process.host}."
    return Explanation(summary, sides_seen(fault.job), advice=advice)


def compiling_ranks(evidence: Evidence) -> Iterator[SightedFault]:
    """Find ranks that trace or compile without using the CPU, while others wait."""
    if still := _standstill(evidence):
        compiling = [rank for rank in still.others if still.job.places[rank].state is ThreadState.COMPILING]
        if compiling:
            yield _fault(still.job, compiling, still.waiting)


def explain_compiling(evidence: Evidence, fault: SightedFault) -> Explanation:
    job, waits = fault.job, subject(fault.waiting, "waits", "wait")
    summary = f"{subject(fault.culprits, 'is', 'are')} still tracing or compiling while {waits}"
    if any(job.places[rank].tracing for rank in fault.culprits):
        advice = "Its stack shows what holds it in the traced function."
    else:
        advice = (
            "On GPUs, ranks share the tuning of a program, and so wait for each other as they compile. "
            "To see whether they disagree, try a run with XLA_FLAGS=--xla_gpu_shard_autotuning=false."
        )
    if not job.dumps:
        advice = f"It uses no CPU. {advice}"
    return Explanation(summary, sides_seen(job), [slow_or_stuck(job)], with_peek_again(job, advice))


def blocked_ranks(evidence: Evidence) -> Iterator[SightedFault]:
    still = _standstill(evidence)
    if still and still.others:
        yield _fault(still.job, still.others, still.waiting)


def explain_blocked(evidence: Evidence, fault: SightedFault) -> Explanation:
    job, waits = fault.job, subject(fault.waiting, "waits", "wait")
    summary = f"{subject(fault.culprits, 'stays', 'stay')} in host code while {waits}"
    if all(job.ranks[rank].busy for rank in fault.culprits):
        advice = "It uses the CPU, but to poll or in another thread. Its stacks show what holds it."
    else:
        advice = "Its stack shows what holds it, such as an empty queue, a lock or a file."
    details = [slow_or_stuck(job)]
    looping = [rank for rank in fault.waiting if job.ranks[rank].may_loop]
    if len(looping) > 1:
        details.append(f"If {label(looping)} communicate only with each other, they may be going round their loop.")
    return Explanation(summary, sides_seen(job), details, with_peek_again(job, advice))


def gone_ranks(evidence: Evidence) -> Iterator[SightedFault]:
    """Find ranks that run on no host of the job, while all the others wait."""
    still = _standstill(evidence)
    if still is None or len(still.waiting) < len(still.job.ranks):
        return
    if still.job.covers_all_hosts and still.job.unseen:
        yield _fault(still.job, still.job.unseen, still.waiting)


def explain_gone(evidence: Evidence, fault: SightedFault) -> Explanation:
    waits = subject(fault.waiting, "waits", "wait")
    summary = f"{subject(fault.culprits, 'has', 'have')} ended or never started, while {waits}"
    advice = (
        "Check that as many tasks were started as the program expects. `allranks report` on the job's log may "
        "tell how one ended."
    )
    return Explanation(summary, sides_seen(fault.job), advice=advice)


# All ranks wait


def _by_statement(cell: Cell, job: Sightings) -> list[list[int]]:
    """Group the ranks by the statements that they are in, be those the user's or a framework's."""

    def statements(place: ThreadPlace) -> Hashable:
        if place.state in (ThreadState.STARTING, ThreadState.EXITING):
            return place.state
        return place_of_frames(telling_frames(place.frames), cell.tables.sources)

    return alike(job.places, statements)


def calls_while_tracing(evidence: Evidence) -> Iterator[SightedFault]:
    still = _standstill(evidence)
    if still is None or still.others:
        return
    tracing = [rank for rank in still.waiting if still.job.places[rank].tracing]
    is_some = 0 < len(tracing) < len(still.waiting)
    if is_some and len(_by_statement(evidence.cell, still.job)) > 1:
        yield _fault(still.job, tracing, still.waiting)


def explain_tracing(evidence: Evidence, fault: SightedFault) -> Explanation:
    who = subject(fault.culprits, "communicates", "communicate")
    others = subject(fault.job.ranks.keys() - set(fault.culprits), "does", "do")
    advice = (
        "Code in a jitted function runs on the host only while JAX traces it, and ranks trace at different times. "
        "Move the call out of the function. If it is mpi4jax's own, pass it a communicator that all ranks have made."
    )
    return Explanation(f"{who} while tracing a function, and {others} not", sides_seen(fault.job), advice=advice)


def different_lines(evidence: Evidence) -> Iterator[SightedFault]:
    still = _standstill(evidence)
    if still is None or still.others:
        return
    cell, job = evidence.cell, still.job
    groups = _by_statement(cell, job)
    if len(groups) == 1:
        return
    inside = _not_exiting(job, groups)
    culprits: Collection[int] = minority(groups)
    if not culprits and len(inside) == 1:
        culprits = inside[0]
    fault = _fault(job, culprits, still.waiting)
    # The call to look at is the one that some ranks may pass over: that behind the most conditions.
    suspect = max(inside, key=lambda ranks: (_conditions(cell, job.places[ranks[0]]), ranks[0] in culprits))
    if line := job.places[suspect[0]].line:
        fault.site = line
    yield fault


def _not_exiting(job: Sightings, groups: list[list[int]]) -> list[list[int]]:
    return [ranks for ranks in groups if job.places[ranks[0]].state is not ThreadState.EXITING]


def _conditions(cell: Cell, place: ThreadPlace) -> int:
    return sum(len(locate(cell, frame).around(ast.If)) for frame in place.frames if frame.user)


def explain_different(evidence: Evidence, fault: SightedFault) -> Explanation:
    job = fault.job
    inside = _not_exiting(job, _by_statement(evidence.cell, job))
    summary = "the ranks wait at different lines"
    if len(inside) == 1:
        ended = subject(job.places.keys() - set(inside[0]), "has", "have")
        summary = f"{subject(inside[0], 'waits', 'wait')} in a call, and {ended} ended without it"
    details = ["Stacks do not show the calls' arguments or order. The ranks may have diverged earlier than here."]
    if not fault.culprits:
        details.append("The stacks do not decide which side is wrong: either may need the change.")
    if any(place.state is ThreadState.DEVICE for place in job.places.values()):
        details.append("JAX runs ahead of its devices, so ranks at different lines may also wait for one long program.")
    if job.unseen:
        details.append(f"They may also all wait for {label(job.unseen)}.")
    advice = (
        "Every rank must make the same calls, as many times. Look for a branch, an early stop or a loop length that "
        f"depends on the rank or on its own data. {RECORD} names the first call that differs."
    )
    if job.dumps:
        details.append(slow_or_stuck(job))
    details += native_stacks(job)
    return Explanation(summary, sides_seen(job), details, advice, callers=callers_seen(evidence.cell, job))


def singled_out_by_nccl(evidence: Evidence) -> Iterator[SightedFault]:
    """Find ranks that wait for their GPUs, where NCCL's counts show that this is no long computation."""
    job = evidence.cell.sightings
    assert job
    if any(seen.moved or seen.ended for seen in job.ranks.values()):
        return
    if any(place.state in (ThreadState.HOST, ThreadState.COMPILING) for place in job.places.values()):
        return  # a rank that is still at work there is behind too
    reading = read_nccl(evidence.cell)
    if reading.finding:
        yield _fault(job, reading.culprits)


def explain_nccl(evidence: Evidence, fault: SightedFault) -> Explanation:
    reading = read_nccl(evidence.cell)
    return Explanation(reading.finding, sides_seen(fault.job), [slow_or_stuck(fault.job)], reading.advice)


def same_line(evidence: Evidence) -> Iterator[SightedFault]:
    """Find ranks that all wait at one line. If they wait for accelerators, those may be at work."""
    still = _standstill(evidence)
    if still is None or still.others:
        return
    if all(still.job.ranks[rank].awaits_accelerator for rank in still.waiting):
        return
    if len(_by_statement(evidence.cell, still.job)) == 1:
        yield _fault(still.job, (), still.waiting)


def explain_same(evidence: Evidence, fault: SightedFault) -> Explanation:
    job, ranks = fault.job, fault.waiting
    place = job.places[min(ranks)]
    who = subject(ranks, "waits", "wait")
    if len(ranks) == job.size > 1:
        who = "all ranks wait"
    if place.state is ThreadState.EXITING:
        summary = f"{who} to exit"
    elif place.state is ThreadState.STARTING or len(ranks) == 1:
        summary = f"{who} {place.what}"
    else:
        summary = f"{who} at the same line"
    details = [*initialize_arguments(job), slow_or_stuck(job), *native_stacks(job)]
    return Explanation(summary, sides_seen(job), details, _advice_for_same(fault, place))


def _advice_for_same(fault: SightedFault, place: ThreadPlace) -> str:
    job, state = fault.job, place.state
    if place.what == DETECTING_THE_CLUSTER:
        return _DETECT_NOTHING
    if state is ThreadState.STARTING:
        advice = (
            "It returns when all processes have joined. Check that as many were started as were declared, each with "
            "its own id, and that all can reach the same coordinator."
        )
        if job.unseen and not job.dumps:
            return f"The job declares {job.size} processes, and peek saw {len(job.ranks)}. {advice}"
        return advice
    if state is ThreadState.EXITING:
        return "Look for a rank that has not ended, or for a message or request that was never completed."
    if len(fault.waiting) < job.size:
        return "The cause may be on a rank that was not seen, so look at those first."
    if state is ThreadState.MESSAGE:
        return "If all receive before they send, or all send first, use sendrecv. Otherwise compare peers and tags."
    return (
        "The calls may differ in shape, root or program, or be in different passes of a loop: "
        f"{RECORD} tells. If they agree, look below, at the network or the driver, with `allranks doctor`."
    )
