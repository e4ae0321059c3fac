"""Say what it means that no launch differs: how far the runs agree, and what was not compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from allranks.diagnosis.faults import MOST_NOTES
from allranks.diagnosis.numbers import coverage, wording
from allranks.diagnosis.numbers.drift import GapAt
from allranks.diagnosis.numbers.launches import Excess, OddInput, Survey
from allranks.diagnosis.numbers.outcome import Ruling, percent
from allranks.diagnosis.numbers.pairs import CallPair, Pairing
from allranks.diagnosis.numbers.runs import Key, Run
from allranks.english import counted, listed
from allranks.trace.entries.base import at_line

_LARGE_DRIFT = 0.1

_CREEP = (
    "No launch makes a jump. The program may amplify rounding, or have a fault that is small in each launch. "
    "`allranks diff SCRIPT` tells them apart, by a run that only rounds otherwise."
)
_SAME_SHAPE = (
    "To compare it, give it one shape in both runs: keep the global sizes fixed, and combine the devices' parts in a "
    "jitted function, not on the host."
)
_NANS = "If they are NaNs, `allranks run --nans` finds the first."


def summary(survey: Survey, names: wording.Names) -> str:
    """What follows "the runs agree: "."""
    drift, words = survey.drift, _launches(len(survey.pairing.pairs))
    if names != wording.PLAIN_NAMES:
        words += f" on {names[0]} and {names[1]}"
    if drift.largest is None and drift.tipped_at is None:
        return f"{words}, without any drift"
    if drift.largest:
        words += f"; rounding explains their drift of up to {percent(drift.largest.share)} ({drift.largest.pair.title})"
        if drift.hiding and drift.largest.share > _LARGE_DRIFT:
            words += f", which would hide a fault in {_launches(len(drift.hiding))}, from {drift.hiding[0].title}"
    if drift.tipped_at:
        words += f"; whole numbers differ, first in {drift.tipped_at.title}, no more than rounding may make them"
    return words


def _launches(count: int) -> str:
    return "1 launch" if count == 1 else f"{count:,} launches"


# Loose ends


def left_open(survey: Survey, first: Run, second: Run, *, is_of_script: bool) -> Ruling:
    """The weightiest reason not to say that the runs agree. The ruling is empty if there is none."""
    pairing, drift = survey.pairing, survey.drift
    if drift.creep and drift.largest:
        return _creeping(drift.creep, drift.largest)
    if survey.stopped_at:
        return Ruling(loose_end=f"the runs leave a loop at different passes, before {survey.stopped_at.title}")
    if is_of_script and (shortfall := coverage.shortfall(first, second, pairing)):
        return shortfall
    if not pairing.pairs:
        return Ruling(loose_end="the runs have no launch in common, so nothing was compared")
    if first.damaged or second.damaged or _incomplete(pairing):
        return Ruling(loose_end="the traces lack a part of the numbers")
    if pairing.left_out and all(pair.second.function.is_of_jax for pair in pairing.pairs):
        return Ruling(loose_end="only JAX's own functions could be compared")
    if survey.unsettled:
        return _of_other_shape(next(iter(survey.unsettled.values())))
    return _without_numbers(pairing.pairs)


def _creeping(creep: GapAt, largest: GapAt) -> Ruling:
    loose_end = (
        f"the runs drift apart by up to {percent(max(largest.share, creep.share))}, which from {creep.pair.title} on "
        "is more than the rounding of the launches adds up to"
    )
    return Ruling(loose_end=loose_end, notes=[_CREEP], needs_nudged_run=True)


def _of_other_shape(excess: Excess) -> Ruling:
    matching, position = excess.pair.results.matching, excess.beyond[0]
    first, second = matching.first[position], matching.second[position]
    shapes = f"{first.shape} in the first run and {second.shape} in the second"
    loose_end = f"{second.name or 'the result'} of {excess.pair.title} is {shapes}, and could not be compared"
    return Ruling(loose_end=loose_end, notes=[_SAME_SHAPE])


def _without_numbers(pairs: Sequence[CallPair]) -> Ruling:
    """Arrays of NaNs have equal sketches. One that gets numbers later was only a start, as -inf is for a maximum."""
    since: dict[tuple[Key, str], CallPair] = {}  # by function and result
    for pair in pairs:
        if pair.second.function.is_of_jax or not pair.inputs.matching.is_float.any():
            continue
        if since or pair.results.are_all_marked.any():
            for array, is_all_marked in zip(pair.results.matching.second, pair.results.are_all_marked):
                if is_all_marked:
                    since.setdefault((pair.second.key, array.name), pair)
                else:
                    since.pop((pair.second.key, array.name), None)
    if not since:
        return Ruling()
    (_, name), pair = next(iter(since.items()))
    what = f"{name or 'the result'} has only NaNs, infinities or huge numbers in both runs"
    return Ruling(loose_end=f"from {pair.title} on, {what}, and could not be compared", notes=[_NANS])


# Notes


def notes(survey: Survey) -> Iterator[str]:
    pairing = survey.pairing
    for odd in list(survey.harmless.values())[:MOST_NOTES]:
        yield _on_harmless_input(odd)
    for uneven in pairing.uneven[:MOST_NOTES]:
        yield f"{uneven}. The further launches were not compared."
    if pairing.left_out:
        functions = listed(list(dict.fromkeys(call.name for call in pairing.left_out)))
        yield f"Not compared, since the first run has no like, or each rank works on its own data: {functions}."
    yield from _on_unmeasured(survey)
    if incomplete := _incomplete(pairing):
        yield f"Of {counted(len(incomplete), 'call')}, first {incomplete[0].title}, the traces lack some shards."


def _incomplete(pairing: Pairing) -> list[CallPair]:
    return [pair for pair in pairing.pairs if not pair.results.are_known.all()]


def _on_harmless_input(odd: OddInput) -> str:
    how = "differs"
    if odd.is_reordered:
        how = "has the same rows in another order"
    elif odd.is_unlike:
        how = f"is {odd.second.shape} in place of {odd.first.shape}"
    place = at_line(wording.place_of_input(odd))
    return f"In {odd.pair.title}, its input {odd.second.name}{place} {how}. The results agree there all the same."


def _on_unmeasured(survey: Survey) -> Iterator[str]:
    obstacles = {}
    for pair in survey.pairing.pairs:
        for call in (pair.first, pair.second):
            if call.rounding and call.rounding.obstacle and not survey.allowances.is_measured(pair):
                obstacles[call.name] = call.rounding.obstacle
    for name, obstacle in list(obstacles.items())[:MOST_NOTES]:
        yield f"The allowance for {name} comes from its types. Its rounding was not measured, since {obstacle}."
