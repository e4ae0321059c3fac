"""`compile`: ranks that communicate while JAX traces a function, or stay in a compilation while their peers wait."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from allranks.diagnosis.causes.blocked import holding_up, sides_of_stall
from allranks.diagnosis.causes.program import recompiled_before
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import Explanation, Fault, sides_of
from allranks.trace.ranges import alike, label, subject
from allranks.trace.records import Flag, Kind


def calls_while_tracing(evidence: Evidence) -> Iterator[Fault]:
    for each in evidence.differences:
        tracing = tuple(rank for rank, call in sorted(each.calls.items()) if call.flags & Flag.TRACING)
        if tracing and (len(tracing) < len(each.calls) or tracing == each.culprits == each.issuers):
            yield replace(each, culprits=tracing, site=None)


def long_compilations(evidence: Evidence) -> Iterator[Fault]:
    activities = evidence.graph.activities
    for stall in evidence.graph.stalls:
        traced = (rank for rank in stall.culprits if rank in activities and rank not in evidence.cell.untraced)
        if compiling := {rank: call for rank in traced if (call := activities[rank].compiling)}:
            yield holding_up(evidence, stall, compiling.keys(), compiling)


_IN_TRACE = (
    "Code in a jitted function runs on the host only while JAX traces it, and ranks trace at different times. "
    "Move the call out of the function, or make it part of the program with mpi4jax."
)
_SLOW = "Compiling may just be slow. To avoid it, keep shapes, dtypes and static arguments fixed from step to step."
_SHARED_AUTOTUNING = (
    " On GPUs it may also never end, most likely because ranks share the tuning of a program. To see whether the "
    "ranks disagree, try a run with XLA_FLAGS=--xla_gpu_shard_autotuning=false."
)


def explain_call(evidence: Evidence, fault: Fault) -> Explanation:
    who, others = subject(fault.culprits, "communicates", "communicate"), fault.ranks.difference(fault.culprits)
    summary = f"{who} while tracing a function, and {subject(others, 'does', 'do')} not"
    reason = recompiled_before(evidence.cell, fault.calls[fault.culprits[0]])
    return Explanation(
        summary, sides_of(fault.calls), [f"Rank {fault.culprits[0]} {reason}."] if reason else [], _IN_TRACE
    )


def explain_stall(evidence: Evidence, fault: Fault) -> Explanation:
    compiling = {rank: fault.calls[rank] for rank in fault.culprits}
    details = []
    for ranks in alike(compiling, lambda call: call.operation.reason)[:4]:
        operation = compiling[ranks[0]].operation
        if operation.reason:
            details.append(f"{label(ranks).capitalize()} started on {operation.name} again: {operation.reason}.")
    backends = {evidence.cell.ranks[r].settings.get("backend") for r, c in compiling.items() if c.kind == Kind.COMPILE}
    waiting = subject(fault.calls.keys() - compiling.keys(), "waits", "wait")
    summary = f"{subject(compiling, 'is', 'are')} still tracing or compiling while {waiting}"
    advice = _SLOW + _SHARED_AUTOTUNING if "gpu" in backends else _SLOW
    return Explanation(summary, sides_of_stall(evidence, fault), details, advice)
