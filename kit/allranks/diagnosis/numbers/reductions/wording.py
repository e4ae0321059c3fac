"""Put the first difference between two runs' reductions into words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from allranks.diagnosis.faults import Explanation
from allranks.diagnosis.numbers import patterns
from allranks.diagnosis.numbers.gaps import kind_of
from allranks.diagnosis.numbers.reductions.calls import Reduction
from allranks.diagnosis.numbers.reductions.series import Series
from allranks.diagnosis.numbers.wording import SEED, Names, how_far, indented, quoted
from allranks.english import listed
from allranks.trace import sketches
from allranks.trace.entries.base import Frame

_MOST_CALLERS = 3
_BETWEEN = (
    "Look at what the ranks do between those two calls: whether each halo is exchanged before it is used, whether each "
    "element is counted exactly once, and whether a local size, index or sum stands in for the global one."
)
_FROM_THE_START = (
    "Look at what the ranks do up to that call. They must build the same global data in any number: take no seed from "
    "the rank, give each element to exactly one rank, and exchange each halo before it is used."
)
_FACTOR = (
    "A factor that follows the number of ranks comes from a sum where a mean was meant or the reverse, or from a sum "
    "of what all ranks hold already."
)
_OF_ROOT = "Look for what the root computes from its own share alone, or from the number of ranks."
_CHANGED = "Look for what has changed in the code or the data that lead up to that call."


@dataclass
class Departure:
    """The first result that differs, and what else is known about it."""

    entry: int
    allowance: float
    last_agreed: Reduction | None
    is_gradual: bool = False
    is_divided: bool = False  # by the number of ranks, as the program does
    is_unrepeated: bool = False
    generator: Frame | None = None  # one without a seed


def explain(series: Series, departure: Departure, names: Names, factor: float) -> Explanation:
    """`factor` is the ratio of the runs' numbers of ranks."""
    call = series.pairs[departure.entry].second
    sentences = list(_sentences(series, departure, names))
    details = [*_stack(call), *indented(sentences)]
    if departure.generator:
        details += ["", "This generator has no fixed seed:", *quoted(departure.generator)]
    if agreed := departure.last_agreed:
        details += ["", f"The last that agreed is call {agreed.number:,} of {agreed.function.name} at", *_stack(agreed)]
    else:
        details += ["", "No earlier reduction or broadcast was compared."]

    if departure.is_unrepeated or departure.generator:
        advice = SEED
    elif factor == 1:
        advice = _CHANGED
    elif any("exactly" in sentence for sentence in sentences):
        advice = _FACTOR
    elif not call.function.reduction:
        advice = _OF_ROOT
    else:
        advice = _BETWEEN if departure.last_agreed else _FROM_THE_START
    return Explanation(f"the runs first differ in {call.title}", (), details, advice)


def _stack(call: Reduction) -> list[str]:
    callers = [f"    from {frame.with_code()}" for frame in call.site.frames[1 : 1 + _MOST_CALLERS]]
    return [*quoted(call.site.frame), *callers]


def _sentences(series: Series, departure: Departure, names: Names) -> Iterator[str]:
    entry, array = departure.entry, series.array(departure.entry)
    first, second = series.first[entry], series.second[entry]
    subject = f"Its {array.name} {array.shape}"
    if departure.is_divided:
        subject += ", divided by the number of ranks,"
    explained = departure.allowance if series.is_float[entry] or departure.allowance >= 1 else 0
    yield f"{subject} {how_far(first, second, series.gaps[entry], explained, names)}"
    yield from patterns.of_array(first, second, departure.allowance, array.shape)
    contributions = series.contributions(entry)
    if len(contributions) > 1 and not departure.is_unrepeated:
        if (sketches.distance(contributions, contributions[0]) == 0).all():
            yield "There all ranks contribute the same."
        elif kind_of(array.shape).size == 1 and not array.shape.startswith("c"):
            yield f"There the ranks contribute {listed([f'{each:.7g}' for each in contributions[:, sketches.TOTAL]])}."
    if departure.is_divided:
        yield "A mean of the ranks' means is the global one only if all have equally many elements."
    if departure.is_gradual:
        yield "The gap grows over many calls, far more than in a run that only rounds otherwise."
    if departure.is_unrepeated:
        yield f"It also differs between two runs on {names[0]}, so it is unseeded or changes with time."
