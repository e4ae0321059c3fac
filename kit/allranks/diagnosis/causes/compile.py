"""`compile`: ranks that communicate while JAX traces a function, compile without their peers, or take long over it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from allranks.diagnosis.causes.blocked import holding_up, sides_of_stall
from allranks.diagnosis.causes.program import recompiled_before
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side, minority, sides_of
from allranks.english import label, subject
from allranks.ranges import alike
from allranks.trace.cell import Call
from allranks.trace.records import Flag, Kind


def calls_while_tracing(evidence: Evidence) -> Iterator[Fault]:
    for each in evidence.differences:
        tracing = tuple(rank for rank, call in sorted(each.calls.items()) if call.flags & Flag.TRACING)
        if tracing and (len(tracing) < len(each.calls) or tracing == each.culprits == each.issuers):
            yield replace(each, culprits=tracing, site=None)


def lone_compilations(evidence: Evidence) -> Iterator[Fault]:
    """Under the guard such a rank goes on alone, and its launch gets the verdict. Elsewhere it hangs here."""
    graph = evidence.graph
    if waits := graph.lone_compilations:
        compiling = {wait.rank: wait.call for wait in waits}
        awaited = set().union(*(wait.missing for wait in waits)) - compiling.keys()
        elsewhere = {rank: graph.by_rank[rank][0].call for rank in awaited if rank in graph.by_rank}
        culprits = tuple(sorted(compiling)) if awaited else minority(alike(compiling, lambda call: call.signature))
        waited = max(map(graph.stalled, waits))
        yield Fault(culprits=culprits, calls=compiling | elsewhere, others=sorted(awaited), waited=waited)


def long_compilations(evidence: Evidence) -> Iterator[Fault]:
    activities = evidence.graph.activities
    for stall in evidence.graph.stalls:
        traced = (rank for rank in stall.culprits if rank in activities and rank not in evidence.cell.untraced)
        if compiling := {rank: call for rank in traced if (call := activities[rank].compiling)}:
            yield holding_up(evidence, stall, compiling.keys(), compiling)


CACHE_ADVICE = (
    "Give all ranks one jax_compilation_cache_dir on a shared file system, or none. Only rank 0 writes to it, so a "
    "folder on each host's own disk serves only the ranks of one host."
)
_IN_TRACE = (
    "Code in a jitted function runs on the host only while JAX traces it, and ranks trace at different times. "
    "Move the call out of the function, or make it part of the program with mpi4jax."
)
_SLOW = "Compiling may just be slow. To avoid it, keep shapes, dtypes and static arguments fixed from step to step."
_SHARED_TUNING = "On GPUs each rank tunes a share of a program's kernels, and then waits for the others' shares."
_COMPILE_TOGETHER = (
    "All ranks of a program must compile it: look for a branch on the rank, or for shapes that differ. To see how the "
    "ranks differ, run under the guard, or with XLA_FLAGS=--xla_gpu_autotune_level=0, which skips the tuning."
)
_UNSEEN_TUNING = (
    " On GPUs it may also wait for ranks that compile something else, which is not seen for a program with custom "
    "partitioning. To rule that out, try a run with XLA_FLAGS=--xla_gpu_autotune_level=0."
)


def explain_call(evidence: Evidence, fault: Fault) -> Explanation:
    who, others = subject(fault.culprits, "communicates", "communicate"), fault.ranks.difference(fault.culprits)
    summary = f"{who} while tracing a function, and {subject(others, 'does', 'do')} not"
    reason = recompiled_before(evidence.cell, fault.calls[fault.culprits[0]])
    return Explanation(
        summary, sides_of(fault.calls), [f"Rank {fault.culprits[0]} {reason}."] if reason else [], _IN_TRACE
    )


def explain_lone(evidence: Evidence, fault: Fault) -> Explanation:
    compiling = {rank: call for rank, call in fault.calls.items() if call.kind == Kind.COMPILE}
    call = compiling[fault.culprits[0] if fault.culprits else min(compiling)]
    compilations, name = evidence.graph.compilations, call.operation.name
    who = subject(compilations.compiled(call), "compiles", "compile")
    if cached := compilations.cached(call):
        summary, advice = f"{who} {name}, which {label(cached)} took from the persistent cache", CACHE_ADVICE
    elif fault.others:
        summary, advice = f"{who} {name}, and {subject(fault.others, 'does', 'do')} not", _COMPILE_TOGETHER
    else:
        summary, advice = "the ranks compile different programs", _COMPILE_TOGETHER
    ended = tuple(rank for rank in fault.others if rank not in fault.calls)
    sides = [*sides_of(fault.calls), *([Side(ended, "not in any call")] if ended else [])]
    return Explanation(summary, sides, [_SHARED_TUNING, *_reasons(compiling)], advice)


def _reasons(compiling: Mapping[int, Call]) -> Iterator[str]:
    for ranks in alike(compiling, lambda call: call.operation.reason)[:4]:
        operation = compiling[ranks[0]].operation
        if operation.reason:
            yield f"{label(ranks).capitalize()} started on {operation.name} again: {operation.reason}."


def explain_stall(evidence: Evidence, fault: Fault) -> Explanation:
    compiling = {rank: fault.calls[rank] for rank in fault.culprits}
    unseen = (rank for rank, call in compiling.items() if call.kind == Kind.COMPILE and not call.flags & Flag.SHARED)
    backends = {evidence.cell.ranks[rank].settings.get("backend") for rank in unseen}
    waiting = subject(fault.calls.keys() - compiling.keys(), "waits", "wait")
    summary = f"{subject(compiling, 'is', 'are')} still tracing or compiling while {waiting}"
    advice = _SLOW + _UNSEEN_TUNING if "gpu" in backends else _SLOW
    return Explanation(summary, sides_of_stall(evidence, fault), list(_reasons(compiling)), advice)
