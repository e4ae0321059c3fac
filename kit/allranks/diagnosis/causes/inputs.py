"""`values` at a launch: an input or a result that the program takes for the same on all ranks, though it differs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from allranks.diagnosis.divergence import insertions
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, Side, minority, sentence
from allranks.diagnosis.pairing.digests import Comparison, typical_difference
from allranks.english import listed
from allranks.trace.entries import Digest, Found, Role

_MOST_SIDES = 8
_FOR_INPUTS = (
    "JAX takes a Python number, a NumPy array or a replicated array for the same on all ranks, and never checks it. "
    "Compute it from the same seed and host values on all, or send rank 0's with multihost_utils.broadcast_one_to_all. "
    "If it is meant to differ, as a batch is, make it a sharded array with jax.make_array_from_process_local_data."
)
_FOR_KEYS = (
    "Each rank computes its own copy of a replicated result. Give all ranks the same key. Random arrays that are "
    "sharded still differ from shard to shard."
)
_FOR_RESULTS = (
    "Each rank computes its own copy of a replicated result. Look for a shard_map whose out_specs leave out an axis "
    "over which nothing was reduced, or for a callback that returns local data."
)


@dataclass(kw_only=True)
class UnequalValue(Fault):
    comparison: Comparison
    is_in_step: bool  # the ranks came to the launch through the same calls


def in_step(evidence: Evidence) -> Iterator[UnequalValue]:
    return (fault for fault in _faults(evidence) if fault.is_in_step)


def out_of_step(evidence: Evidence) -> Iterator[UnequalValue]:
    """A call that only some ranks make explains more than the values that it shifts. It shows when the cell ends."""
    ranks = evidence.cell.ranks
    return (f for f in _faults(evidence) if not f.is_in_step and all(ranks[rank].returned for rank in f.others))


def _faults(evidence: Evidence) -> Iterator[UnequalValue]:
    groups = set()
    for comparison in _differing(evidence):
        group, position = comparison.launch.group, comparison.launch.position
        if group in groups:
            continue
        groups.add(group)
        calls = evidence.alignments[group].calls_at(position) if group in evidence.alignments else {}
        if not evidence.follows_a_difference(calls):
            yield UnequalValue(
                comparison=comparison,
                is_in_step=not _has_extra_call(evidence, comparison),
                culprits=minority(comparison.sides),
                calls=calls,
                others=[rank for side in comparison.sides for rank in side],
                site=None if calls else comparison.frame,
                group=group,
                position=position,
            )


def _differing(evidence: Evidence) -> list[Comparison]:
    return [each for each in evidence.unequal_digests if not each.is_rounded and each.launch.role != Role.KEY]


def _has_extra_call(evidence: Evidence, comparison: Comparison) -> bool:
    alignment, position = evidence.alignments.get(comparison.launch.group), comparison.launch.position
    ranks = [side[0] for side in comparison.sides[:2]]
    if alignment is None or any(rank not in alignment.tracks for rank in ranks):
        return False
    start = max(alignment.tracks[rank].first for rank in ranks)
    places = [alignment.places(rank, start, position + 1) for rank in ranks]
    for at, (ours, theirs) in enumerate(zip(*places), start):
        if ours and theirs and ours != theirs:
            a, b = (alignment.call(rank, at) for rank in ranks)
            return insertions.extra_calls(evidence.cell, alignment, a, b) != []
    return False


def explain(evidence: Evidence, fault: UnequalValue) -> Explanation:
    comparison = fault.comparison
    launch, name, function = comparison.launch, comparison.name, comparison.operation.name
    fetched = next((each for each in evidence.cell.values_found(Found.AT_LAUNCH) if each.path == name), None)
    samples = fetched.samples if fetched else [_spell(digest) for digest in comparison.versions]
    frames = {rank: call.frame for rank, call in fault.calls.items()}
    sides = [
        Side(tuple(ranks), f"{name} = {sample}", function, frames.get(ranks[0], comparison.frame))
        for ranks, sample in zip(comparison.sides[:_MOST_SIDES], samples)
    ]
    details = [sentence(fetched.difference) if fetched else _estimate(comparison), _since(evidence, comparison)]
    if len(comparison.sides) > len(sides):
        details.append(f"There are {len(comparison.sides):,} versions in all.")
    if comparison.first.shard:
        details.append(f"These ranks all hold its shard {comparison.first.shard}.")
    if not fault.culprits:
        details.append(TIE)
    here = [c for c in _differing(evidence) if (c.launch.group, c.launch.position) == (launch.group, launch.position)]
    if others := {each.name: None for each in here if each.launch.role == launch.role and each.name != name}:
        details.append(f"These differ too: {listed(list(others))}.")
    advice = _FOR_INPUTS
    if launch.role == Role.RESULT:
        keys = {each.name: None for each in _keys(evidence) if each.launch.position == launch.position}
        if keys:
            details.append(f"The random key {listed(list(keys))} differs too, and is the likely reason.")
        advice = _FOR_KEYS if keys else _FOR_RESULTS
    what = name if launch.role == Role.RESULT else f"the argument {name}"
    summary = f"{what} of {function} must be the same on all ranks, but differs"
    return Explanation(summary, sides, list(filter(None, details)), advice)


def _spell(digest: Digest) -> str:
    return digest.value if digest.is_shown else f"{digest.shape} with hash {digest.value[:6]}"


def _estimate(comparison: Comparison) -> str:
    first, *others = comparison.versions
    size = max(typical_difference(first, other) for other in others[:_MOST_SIDES])
    if not size:
        return ""
    return f"Going by their checksums, the elements differ by roughly {size:.1g} (root mean square)."


def _since(evidence: Evidence, comparison: Comparison) -> str:
    """Not every launch is checked."""
    launch, rank = comparison.launch, comparison.sides[0][0]
    same = (e for e in evidence.cell.ranks[rank].digests if (e.signature, e.role) == (launch.signature, launch.role))
    checked = [e.number for e in same if any(digest.index == comparison.first.index for digest in e.digests)]
    previous = max((number for number in checked if number < launch.number), default=0)
    this = f"This is launch {launch.number:,} of {comparison.operation.name}"
    # The guard compares small inputs at every launch, and they are written down only when it finds them unequal.
    is_guarded = evidence.cell.guard and comparison.first.is_shown and launch.role == Role.INPUT
    if is_guarded or previous == launch.number - 1:
        return f"{this}, and the first at which it differs." if launch.number > 1 else ""
    return f"{this}. It was last compared at launch {previous:,}." if previous else f"{this}, where it was first read."


def _keys(evidence: Evidence) -> list[Comparison]:
    return [each for each in evidence.unequal_digests if each.launch.role == Role.KEY]
