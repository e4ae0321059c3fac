"""`compile`: ranks that communicate while JAX traces a function, compile without their peers, or take long over it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from allranks.diagnosis.causes.blocked import fault_of_stall, sides_of_stall
from allranks.diagnosis.causes.circumstances import recompiled_before
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, Side, minority, sides_of
from allranks.diagnosis.grouping import only, variants
from allranks.diagnosis.pairing.compilations import differing_constants
from allranks.diagnosis.waiting.waits import calls_of
from allranks.english import label, listed, subject
from allranks.ranges import alike
from allranks.trace.cell import Call
from allranks.trace.records import Flag, Kind


def calls_while_tracing(evidence: Evidence) -> Iterator[Fault]:
    """Differences in which one side makes its call while JAX traces a function."""
    for difference in evidence.differences:
        tracing = tuple(sorted(rank for rank, call in difference.calls.items() if call.flags & Flag.TRACING))
        if not tracing:
            continue
        others_make_no_call = tracing == difference.culprits == difference.issuers
        if len(tracing) < len(difference.calls) or others_make_no_call:
            yield replace(difference, culprits=tracing, site=None)


def lone_compilations(evidence: Evidence) -> Iterator[Fault]:
    """Ranks that wait in a compilation for peers that do not come to it.

    Under the guard such a rank goes on alone, and its launch gets the verdict. Elsewhere it hangs here.
    """
    graph = evidence.graph
    waits = graph.lone_compilations
    if not waits:
        return
    compiling = calls_of(waits)
    awaited = set().union(*(wait.missing for wait in waits)) - compiling.keys()
    elsewhere = {rank: graph.by_rank[rank][0].call for rank in awaited if rank in graph.by_rank}
    culprits = tuple(sorted(compiling))
    if not awaited:  # all compile, but different programs
        culprits = minority(alike(compiling, lambda call: call.signature))
    yield Fault(
        culprits=culprits, calls=compiling | elsewhere, others=sorted(awaited), waited=graph.longest_stall(waits)
    )


def long_compilations(evidence: Evidence) -> Iterator[Fault]:
    """Ranks at the end of a chain of waits that are tracing or compiling."""
    for stall in evidence.graph.stalls:
        compiling = {}
        for rank, now in only(evidence.graph.activities, stall.culprits).items():
            if now.compiling and rank not in evidence.cell.untraced:
                compiling[rank] = now.compiling
        if compiling:
            yield fault_of_stall(evidence, stall, compiling.keys(), compiling)


CACHE_ADVICE = (
    "Turn the persistent cache off on all ranks: JAX_ENABLE_COMPILATION_CACHE=false. Only rank 0 writes to it, so it "
    "can serve all ranks only from one folder on a file system that they share."
)
CONSTANT_ADVICE = (
    "A Python value or NumPy array that a function reads is baked into its program, so make it equal on all ranks. One "
    "seed still gives each shard its own random numbers. What is meant to differ must come in as a sharded argument."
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
    who = subject(fault.culprits, "communicates", "communicate")
    others = subject(fault.ranks.difference(fault.culprits), "does", "do")
    details = []
    if reason := recompiled_before(evidence.cell, fault.calls[fault.culprits[0]]):
        details.append(f"Rank {fault.culprits[0]} {reason}.")
    return Explanation(f"{who} while tracing a function, and {others} not", sides_of(fault.calls), details, _IN_TRACE)


def explain_lone(evidence: Evidence, fault: Fault) -> Explanation:
    compilations = evidence.graph.compilations
    compiling = {rank: call for rank, call in fault.calls.items() if call.kind == Kind.COMPILE}
    call = compiling[min(fault.culprits or compiling)]
    who_and_what = f"{subject(compilations.compiled(call), 'compiles', 'compile')} {call.operation.name}"
    advice = _COMPILE_TOGETHER
    if cached := compilations.cached(call):
        summary = f"{who_and_what}, which {label(cached)} took from the persistent cache"
        advice = CACHE_ADVICE
    elif fault.others:
        summary = f"{who_and_what}, and {subject(fault.others, 'does', 'do')} not"
    else:
        summary = "the ranks compile different programs"
        if constants := differing_constants(evidence.cell, compiling):
            summary += f": a constant is {spell_constants(constants)}"
            advice = CONSTANT_ADVICE
    sides = sides_of(fault.calls)
    if outside := tuple(rank for rank in fault.others if rank not in fault.calls):
        sides.append(Side(outside, "not in any call"))
    return Explanation(summary, sides, [_SHARED_TUNING, *_reasons(compiling)], advice)


def spell_constants(constants: Mapping[int, str]) -> str:
    """Such as `i32[] 0 on rank 0, i32[] 1 on rank 1`."""
    return listed([f"{value} on {label(ranks)}" for ranks, value in variants(constants)], 4)


def _reasons(compiling: Mapping[int, Call]) -> Iterator[str]:
    for ranks, call in variants(compiling, lambda call: call.operation.reason)[:4]:
        if call.operation.reason:
            yield f"{label(ranks).capitalize()} started on {call.operation.name} again: {call.operation.reason}."


def explain_stall(evidence: Evidence, fault: Fault) -> Explanation:
    compiling = only(fault.calls, fault.culprits)
    waiting = subject(fault.calls.keys() - compiling.keys(), "waits", "wait")
    summary = f"{subject(compiling, 'is', 'are')} still tracing or compiling while {waiting}"
    advice = _SLOW
    if any(_may_wait_unseen(evidence, call) for call in compiling.values()):
        advice += _UNSEEN_TUNING
    return Explanation(summary, sides_of_stall(evidence, fault), list(_reasons(compiling)), advice)


def _may_wait_unseen(evidence: Evidence, call: Call) -> bool:
    """Whether XLA may be waiting for peers in a compilation, though the record does not say so."""
    if call.kind != Kind.COMPILE or call.flags & Flag.SHARED:
        return False
    return evidence.cell.ranks[call.rank].settings.get("backend") == "gpu"
