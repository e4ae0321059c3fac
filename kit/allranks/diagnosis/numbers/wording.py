"""Put a difference in the inputs or results of a launch into words. `inner_wording` does so for an operation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from allranks.diagnosis.faults import Explanation
from allranks.diagnosis.numbers import patterns
from allranks.diagnosis.numbers.launches import Excess, OddInput
from allranks.diagnosis.numbers.outcome import percent
from allranks.diagnosis.numbers.pairs import CallPair
from allranks.diagnosis.numbers.runs import Result, SketchedCall
from allranks.english import listed
from allranks.trace.entries.base import Frame

Names = tuple[str, str]  # of the two runs
PLAIN_NAMES = "the first run", "the second"  # of two on equally many devices

_NEXT_LAUNCHES = 20  # among which a result's name is looked for

_SAME_DATA = (
    "Build the same global array on any number of devices: give each process its own slice of the same data, and take "
    "neither a seed nor a rate from the process's index or from the number of devices."
)
_SAME_SHAPE = (
    "The script itself makes the runs unlike. Keep the global size fixed, as that of the batch, and divide it among "
    "the devices. Then compare again."
)
_SAME_ORDER = (
    "The order of rows matters here, as it does for dropout, or if arrays that belong together are ordered "
    "differently. Give each process one contiguous slice of the rows."
)
_SAME_LOOP = "Look at what ends that loop, such as a number of steps that depends on the devices or on the batch."
SEED = (
    "The script itself makes the runs unlike. Seed every generator, as in np.random.default_rng(0), and take no number "
    "from the clock or from a file that a run changes. Then compare again."
)
_GRADUAL = (
    "No single launch makes a jump, so the error is small at first, as when a wave only slowly reaches a wrong halo. "
    "Start from random data and compare again: then the operation can be named."
)
_LOOK_INSIDE = (
    "`allranks diff SCRIPT` looks inside the launch, if one machine can run the script on one device and on many."
)
_OTHER_INPUT = "Compare how the two runs compute this input: their settings, their seeds, and the files that they read."
_OTHER_PROGRAM = "Compare the function's code in the two runs, what it closes over, and their versions of JAX."


def quoted(frame: Frame | None) -> list[str]:
    """A line of the user's code, as a line of a verdict."""
    if frame is None:
        return []
    return [f"  {frame}  {frame.code.strip()}"]


def how_far(first: np.ndarray, second: np.ndarray, size: float, allowance: float, names: Names) -> str:
    """Words on the gap between two sketches. Its size and allowance are norms."""
    gap = patterns.relative_gap(first, second, size)
    explained = gap * allowance / size if size else 0
    return f"differs by {percent(gap)} between {names[0]} and {names[1]}; rounding explains {percent(explained)}."


def indented(sentences: Iterable[str]) -> list[str]:
    return [f"  {sentence}" for sentence in sentences]


# An input


def place_of_input(odd: OddInput) -> Frame | None:
    """Where it was built. A helper that is called from several lines builds anything, so then take its caller."""
    call = odd.pair.second
    built = call.built_at(odd.pair.inputs.matching.in_second[odd.position])
    if built is None or not built.frames:
        return call.frame
    stacks = {site.frames for site in call.run.building_sites}
    for depth, frame in enumerate(built.frames):
        callers = {stack[depth + 1 : depth + 2] for stack in stacks if stack[: depth + 1] == built.frames[: depth + 1]}
        if len(callers) <= 1:
            return frame
    return built.frames[-1]


def explain_input(odd: OddInput, others: Sequence[OddInput], names: Names, *, is_random: bool) -> Explanation:
    """`is_random` says that it also differs between two runs on one device."""
    pair, position = odd.pair, odd.position
    inputs, place = pair.inputs, place_of_input(odd)
    first, second = odd.first, odd.second
    advice = _OTHER_INPUT if names == PLAIN_NAMES else _SAME_DATA
    if odd.is_unlike:
        sentences = [f"{second.name} is {first.shape} in the first run, and {second.shape} in the second."]
        advice = _SAME_SHAPE
    elif second.is_key:
        sentences = [f"The random key {second.name} differs between {names[0]} and {names[1]}."]
    else:
        amount = how_far(inputs.first[position], inputs.second[position], inputs.sizes[position], odd.allowance, names)
        sentences = [f"{second.name} {second.shape} {amount}"]
        sentences += patterns.of_array(inputs.first[position], inputs.second[position], odd.allowance, second.shape)
        sentences += patterns.of_place(pair, position, is_input=True)
    if odd.is_reordered:
        sentences.append("It has the same rows in another order, but the results differ by more than their order.")
        advice = _SAME_ORDER
    elif not odd.is_unlike and (passes := _on_other_passes(odd)):
        sentences.append(passes)
        advice = _SAME_LOOP
    if is_random:
        sentences.append(f"It also differs between two runs on {names[0]}, so it is unseeded or changes with time.")
        advice = SEED
    if others:
        also = [each.second.name for each in others]
        sentences.append(f"These inputs differ too: {listed(list(dict.fromkeys(also)))}.")
    details = [*quoted(place), *indented(sentences)]
    if place != pair.second.frame:
        details += ["", "It goes into the launch at", *quoted(pair.second.frame)]
    return Explanation(f"the runs first differ in {pair.title}, in its input {second.name}", (), details, advice)


def _on_other_passes(odd: OddInput) -> str:
    """Of an input that one function has made in both runs, but not at the same launch."""
    first, second = odd.pair.sources_of(odd.position)
    if not first or not second or first.call.key != second.call.key or first.call.number == second.call.number:
        return ""
    origin = f"launch {first.call.number:,} of {first.call.name}"
    return f"It comes from {origin} in the first run, and from launch {second.call.number:,} in the second."


# A result


def name_of_result(call: SketchedCall, position: int) -> str:
    """The name by which a later launch takes it, since JAX's own only counts through a tuple."""
    name = call.function.results[position].name or "result"
    following = call.run.calls[call.run.calls.index(call) + 1 :]
    for later in following[:_NEXT_LAUNCHES]:
        if Result(call, position) in later.sources and not later.function.is_of_jax:
            return f"{name} (the next {later.function.inputs[later.sources.index(Result(call, position))].name})"
    return name


def result_sentences(excess: Excess, names: Names, *, with_patterns: bool = True) -> Iterator[str]:
    pair, position = excess.pair, int(excess.beyond[0])
    results, allowance = pair.results, float(excess.allowances[position])
    name = name_of_result(pair.second, int(results.matching.in_second[position]))
    shape = results.matching.second[position].shape
    amount = how_far(results.first[position], results.second[position], results.sizes[position], allowance, names)
    yield f"Its {name} {shape} {amount}"
    if with_patterns and not results.matching.are_unlike[position]:
        yield from patterns.of_array(results.first[position], results.second[position], allowance, shape)
        yield from patterns.of_order(results, position, allowance)
    if with_patterns:
        yield from patterns.of_step(pair, position, allowance)
    yield from patterns.of_place(excess.again or pair, position, is_input=False)
    if len(excess.beyond) > 1:
        yield f"Of its {len(results.sizes):,} results, {len(excess.beyond):,} differ."


def explain_result(excess: Excess, names: Names, *, why_not_inside: str, is_random: bool) -> Explanation:
    """For a launch whose operations were not compared."""
    first, *sentences = result_sentences(excess, names)
    opening = _on_inputs(excess.pair)
    advice = _OTHER_PROGRAM if names == PLAIN_NAMES else _LOOK_INSIDE
    if excess.is_gradual:
        opening = "The gap has grown over many launches, far more than in a run that only rounds otherwise."
        advice = _GRADUAL
    elif why_not_inside:
        sentences.append(f"Its operations could not be compared, since {why_not_inside}.")
        advice = "Split the function into several jitted ones, and compare again."
    if is_random:
        reason = "it closes over something unseeded, or is not deterministic"
        sentences.append(f"It also differs between two runs on {names[0]}, so {reason}.")
        advice = SEED
    details = [*quoted(excess.pair.second.frame), *indented([f"{opening} {first}", *sentences])]
    return Explanation(f"the runs first differ in {excess.pair.title}", (), details, advice)


def _on_inputs(pair: CallPair) -> str:
    """Of a launch in whose inputs no difference was found."""
    matching = pair.inputs.matching
    if not pair.inputs.are_known.all():
        return "Its inputs agree, as far as the traces have them."
    for which, call, shared in (("second", pair.second, matching.second), ("first", pair.first, matching.first)):
        if own := sorted(array.name for array in set(call.function.inputs) - set(shared)):
            return f"Only the {which} run uses {listed(own, 3)}; the other inputs agree."
    return "Its inputs agree."
