"""Why the results of a line may differ between two runs of a healthy program."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from allranks.diagnosis.numbers.gaps import kind_of
from allranks.diagnosis.numbers.reductions.calls import Reduction
from allranks.diagnosis.numbers.reductions.series import SINGLE, Series
from allranks.source import reductions
from allranks.source.influences import reads_anywhere
from allranks.trace import sketches
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame

MEASURED = "they measure time or memory"
BOOKKEEPING = "they describe how the work is divided"
UNREPEATED = "they also differ between two runs on one rank"


def least_step(cell: Cell, calls: list[Reduction]) -> float:
    """That of single precision, if the program computes in that anywhere."""
    for seen in cell.ranks.values():
        for function in seen.numbers.functions if seen.numbers else ():
            if any(array.shape.startswith(("f32", "c64")) for array in function.results):
                return SINGLE
    for file in _files(calls):
        if reads_anywhere(cell.tables.sources.get(file, "")) & {".float32", ".complex64", "float32"}:
            return SINGLE
    return SINGLE if _are_widened(calls) else 0


def _are_widened(calls: list[Reduction]) -> bool:
    """Whether the numbers that the ranks contribute have just the digits of single precision."""
    totals = []
    for call in calls[:100]:
        for rows in call.contributions:
            totals += rows[:, sketches.TOTAL].tolist()
    digits = np.frexp(totals)[0]
    digits = digits[(digits * 2**16 % 1 != 0) & (np.array(totals) % 1 != 0)]  # round numbers say nothing
    return bool(np.any(digits * 2**24 % 1 == 0))


def unseeded_generator(cell: Cell, calls: list[Reduction]) -> Frame | None:
    """One in the files from which these calls were made."""
    for file in _files(calls):
        text = cell.tables.sources.get(file, "")
        if line := reductions.unseeded_line(text):
            return Frame(file, line, code=text.split("\n")[line - 1])
    return None


def _files(calls: list[Reduction]) -> list[str]:
    stacks = {id(call.site): call.site.frames for call in calls}
    return list(dict.fromkeys(frame.file for frame in itertools.chain(*stacks.values())))


def is_measurement(cell: Cell, call: Reduction) -> bool:
    return _is_said_of(call, cell, reductions.sends_measurement)


def may_be_outcome(cell: Cell, call: Reduction) -> bool:
    """Whether a call reduces floats that the program has computed, and so would show a fault."""
    has_floats = any(kind_of(array.shape).step for array in call.function.results)
    return bool(call.function.reduction) and has_floats and not is_measurement(cell, call)


def is_mean(series: Series, entry: int, cell: Cell, factor: float) -> bool:
    """Whether a sum grows with the ranks by this factor, and the program then divides it by their number."""
    call, first, second = series.pairs[entry].second, series.first[entry], series.second[entry]
    if call.function.reduction != "SUM" or factor == 1:
        return False
    if sketches.distance(first, second / factor) * max(factor, 1) >= series.gaps[entry]:
        return False
    return _is_said_of(call, cell, reductions.is_divided_by_ranks)


def _is_said_of(call: Reduction, cell: Cell, question: Callable[[str, int, str], bool]) -> bool:
    """Ask about the call's own line, and about the line that calls the helper in which that stands."""
    frames = call.site.frames[:2]
    for frame, callee in zip(frames, (call.function.name, frames[0].function)):
        if question(cell.tables.sources.get(frame.file, ""), frame.line, callee):
            return True
    return False


def is_bookkeeping(series: Series, entry: int, sizes: tuple[int, int]) -> bool:
    """Whether a result is such as the largest local size, the owner of a maximum, or the number of ranks."""
    reduction = series.pairs[entry].second.function.reduction
    totals = series.first[entry, sketches.TOTAL], series.second[entry, sketches.TOTAL]
    if reduction == "SUM":
        return totals == sizes
    if not series.is_float[entry]:
        return True
    if reduction not in ("MAX", "MIN"):
        return False
    # The extreme of a load: the ranks' shares still add up to the same.
    first, second = (series.contributions(entry, of_first=side).sum(axis=0) for side in (True, False))
    return bool(sketches.distance(first, second) <= series.allowed[entry])


def may_follow_ranks(series: Series, entry: int, factor: float) -> bool:
    """Whether a result may be bookkeeping or a fault: a broadcast, or a count such as that of messages or of halos."""
    if not series.pairs[entry].second.function.reduction:
        return True
    first, second = series.first[entry, sketches.TOTAL], series.second[entry, sketches.TOTAL]
    is_count = not series.is_float[entry] or (first % 1 == 0 and second % 1 == 0)
    return bool(is_count and factor != 1 and (first == 0 or second == first * factor))
