"""`values` at a launch: an input or a result that must be the same on all ranks, but differs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from allranks.diagnosis.divergence import insertions
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.faults import TIE, Explanation, Fault, Side, minority, sentence
from allranks.diagnosis.grouping import all_of, group_by
from allranks.diagnosis.pairing.digests import Comparison, typical_difference
from allranks.english import listed
from allranks.trace.entries.values import Digest, DigestRole, Digests, Found, Values

_MOST_SIDES = 8
_FOR_INPUTS = (
    "JAX assumes that a Python number, a NumPy array or a replicated array is the same on all ranks, and never "
    "checks it. Compute it from the same seed and host values on all, or send rank 0's with "
    "multihost_utils.broadcast_one_to_all. If it is meant to differ, as a batch is, make it a sharded array with "
    "jax.make_array_from_process_local_data."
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
    """Values that differ at a launch which the ranks came to through the same calls."""
    for fault in _faults(evidence):
        if fault.is_in_step:
            yield fault


def out_of_step(evidence: Evidence) -> Iterator[UnequalValue]:
    """Values that differ after a call that only some ranks make, once the cell has ended.

    That call explains more than the values that it shifts, but it shows only then.
    """
    ranks = evidence.cell.ranks
    for fault in _faults(evidence):
        if not fault.is_in_step and all(ranks[rank].returned for rank in fault.others):
            yield fault


def _faults(evidence: Evidence) -> Iterator[UnequalValue]:
    """The first value that differs in each group."""
    for group, (comparison, *_) in group_by(_differing(evidence), lambda each: each.launch.group).items():
        position = comparison.launch.position
        calls = {}
        if group in evidence.alignments:
            calls = evidence.alignments[group].calls_at(position)
        if evidence.follows_a_difference(calls):
            continue
        yield UnequalValue(
            comparison=comparison,
            is_in_step=not _has_extra_call(evidence, comparison),
            culprits=minority(comparison.sides),
            calls=calls,
            others=all_of(comparison.sides),
            site=None if calls else comparison.frame,
            group=group,
            position=position,
        )


def _differing(evidence: Evidence) -> list[Comparison]:
    return [each for each in evidence.unequal_digests if not each.is_rounded and each.launch.role != DigestRole.KEY]


def _has_extra_call(evidence: Evidence, comparison: Comparison) -> bool:
    """Whether one of the two largest sides may have made a call before the launch that the other passed over."""
    alignment = evidence.alignments.get(comparison.launch.group)
    a, b = comparison.sides[0][0], comparison.sides[1][0]
    if alignment is None or not alignment.tracks.keys() >= {a, b}:
        return False
    start = max(alignment.tracks[a].first, alignment.tracks[b].first)
    stop = comparison.launch.position + 1
    places = zip(alignment.places(a, start, stop), alignment.places(b, start, stop))
    for position, (ours, theirs) in enumerate(places, start):
        if ours and theirs and ours != theirs:
            calls = alignment.call(a, position), alignment.call(b, position)
            return insertions.extra_calls(evidence.cell, alignment, *calls) != []
    return False


def explain(evidence: Evidence, fault: UnequalValue) -> Explanation:
    comparison = fault.comparison
    fetched = _fetched(evidence, comparison)
    sides = _sides(fault, fetched)

    details = []
    if fetched:
        details.append(sentence(fetched.difference))
    else:
        details += _estimate(comparison)
    details += _since(evidence, comparison)
    if len(comparison.sides) > len(sides):
        details.append(f"There are {len(comparison.sides):,} versions in all.")
    if comparison.first.shard:
        details.append(f"These ranks all hold its shard {comparison.first.shard}.")
    if not fault.culprits:
        details.append(TIE)
    if others := _differing_too(evidence, comparison):
        details.append(f"These differ too: {listed(others)}.")

    what = comparison.name
    if comparison.launch.role != DigestRole.RESULT:
        what = f"the argument {what}"
        advice = _FOR_INPUTS
    elif keys := _differing_keys(evidence, comparison.launch.position):
        details.append(f"The random key {listed(keys)} differs too, and is the likely reason.")
        advice = _FOR_KEYS
    else:
        advice = _FOR_RESULTS
    summary = f"{what} of {comparison.function} must be the same on all ranks, but differs"
    return Explanation(summary, sides, details, advice)


def _fetched(evidence: Evidence, comparison: Comparison) -> Values | None:
    """What the copies themselves showed, if they were fetched after the guard had stopped the launch."""
    for values in evidence.cell.values_found(Found.AT_LAUNCH):
        if values.path == comparison.name:
            return values
    return None


def _sides(fault: UnequalValue, fetched: Values | None) -> list[Side]:
    comparison = fault.comparison
    samples = fetched.samples if fetched else map(_spell, comparison.versions)
    sides = []
    for ranks, sample in zip(comparison.sides[:_MOST_SIDES], samples):
        frame = comparison.frame
        if call := fault.calls.get(ranks[0]):
            frame = call.frame
        sides.append(Side(tuple(ranks), f"{comparison.name} = {sample}", comparison.function, frame))
    return sides


def _spell(digest: Digest) -> str:
    if digest.is_shown:
        return digest.value
    return f"{digest.shape} with hash {digest.value[:6]}"


def _estimate(comparison: Comparison) -> Iterator[str]:
    """A sentence on the size of the difference, if the digests tell it."""
    first, *others = comparison.versions
    if size := max(typical_difference(first, other) for other in others[:_MOST_SIDES]):
        yield f"Going by their checksums, the elements differ by roughly {size:.1g} (root mean square)."


def _since(evidence: Evidence, comparison: Comparison) -> Iterator[str]:
    """A sentence on when the value was last seen to agree. Not every launch is checked."""
    launch = comparison.launch
    previous = _last_compared(evidence, comparison)
    this = f"This is launch {_number(launch):,} of {comparison.function}"
    # The guard compares small inputs at every launch, and they are written down only when it finds them unequal.
    is_guarded = evidence.cell.guard and comparison.first.is_shown and launch.role == DigestRole.INPUT
    if is_guarded or previous == _number(launch) - 1:
        if _number(launch) > 1:
            yield f"{this}, and the first at which it differs."
    elif previous:
        yield f"{this}. It was last compared at launch {previous:,}."
    else:
        yield f"{this}, where it was first read."


def _number(launch: Digests) -> int:
    """Which launch of its function it is. Earlier releases counted those of each program apart."""
    return launch.function_number or launch.number


def _last_compared(evidence: Evidence, comparison: Comparison) -> int:
    """The number of the latest earlier launch that has a digest of this value; 0 if none has."""
    launch = comparison.launch
    latest = 0
    for entry in evidence.cell.ranks[comparison.sides[0][0]].digests:
        if (entry.signature, entry.role) != (launch.signature, launch.role) or entry.number >= launch.number:
            continue
        if any(digest.index == comparison.first.index for digest in entry.digests):
            latest = max(latest, _number(entry))
    return latest


def _differing_too(evidence: Evidence, comparison: Comparison) -> list[str]:
    """The names of the launch's other inputs that differ, or of its other results."""
    by_launch = group_by(_differing(evidence), _launch_and_role)
    names = dict.fromkeys(other.name for other in by_launch[_launch_and_role(comparison)])
    del names[comparison.name]
    return list(names)


def _launch_and_role(comparison: Comparison) -> Hashable:
    return comparison.launch.group, comparison.launch.position, comparison.launch.role


def _differing_keys(evidence: Evidence, position: int) -> list[str]:
    names = []
    for comparison in evidence.unequal_digests:
        if comparison.launch.role == DigestRole.KEY and comparison.launch.position == position:
            names.append(comparison.name)
    return list(dict.fromkeys(names))
