"""The figures of the first launch that differs, as the views show them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from allranks.diagnosis.numbers.counterparts import Status
from allranks.diagnosis.numbers.gaps import Gaps
from allranks.diagnosis.numbers.inner_wording import name_of_operation
from allranks.diagnosis.numbers.inside import Blame, Interior
from allranks.diagnosis.numbers.launches import Excess
from allranks.diagnosis.numbers.outcome import Point
from allranks.diagnosis.numbers.wording import place_of_input
from allranks.trace.entries.base import Frame

_MOST_OPERATIONS = 40


def of_inputs(excess: Excess) -> list[Point]:
    inputs = excess.pair.inputs
    allowed = np.maximum(inputs.matching.floors * inputs.norms, excess.drifts)
    points = _of_arrays(inputs, allowed, (), excess.pair.second.frame)
    for odd in excess.odd_inputs:
        if odd.pair is excess.pair:
            allowance = float(odd.allowance / (inputs.norms[odd.position] or 1))
            plain = points[odd.position]
            points[odd.position] = plain._replace(frame=place_of_input(odd), allowance=allowance, is_blamed=True)
    return points


def of_results(excess: Excess) -> list[Point]:
    return _of_arrays(excess.pair.results, excess.allowances, excess.beyond.tolist(), excess.pair.second.frame)


def of_operations(interior: Interior, blame: Blame) -> list[Point]:
    """The operands of the first value that differs, and the values that it spoils."""
    operands = sorted(blame.seen.operands, key=lambda value: value.order)
    following = [value for value in interior.on_the_way if value.order >= blame.seen.order]
    points = []
    for value in [*operands, *following][:_MOST_OPERATIONS]:
        match = interior.match(value)
        if match.status is not Status.UNKNOWN and match.other:
            name = name_of_operation(value.node) or "an input"
            gap, allowance = match.share(match.size), match.share(match.allowance)
            points.append(Point(name, value.node.frame, gap, allowance, match.other.node.shape, value is blame.seen))
    return points


def _of_arrays(gaps: Gaps, allowed: np.ndarray, blamed: Sequence[int], frame: Frame | None) -> list[Point]:
    points = []
    for position, (array, gap, allowance) in enumerate(zip(gaps.matching.second, gaps.relative, gaps.shares(allowed))):
        points.append(Point(array.name, frame, float(gap), float(allowance), array.shape, position in blamed))
    return points
