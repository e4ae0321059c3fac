"""One run's reductions and broadcasts as all ranks saw them, and which of two runs stand for each other."""

from __future__ import annotations

import difflib
import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.numbers.runs import Key, code_of
from allranks.trace import sketches
from allranks.trace.cell import Cell, RankNumbers
from allranks.trace.entries.base import at_line
from allranks.trace.entries.numbers import SketchedFunction
from allranks.trace.tables import Site

_BYTES_OF_ROW = 8 * sketches.ROW
_ALIKE = 0.75  # of the text of a line that was edited
_IN_ONE_RUN = "only one run gets there"


class _RankCall(NamedTuple):
    position: int  # among the rank's calls
    function: SketchedFunction
    site: Site
    rows: np.ndarray


@dataclass(eq=False, slots=True)
class Reduction:
    """A call of all ranks. A broadcast is one without contributions."""

    function: SketchedFunction
    site: Site  # on the rank that has the result
    position: int  # among the calls of the lowest rank
    results: np.ndarray  # a sketch for each
    contributions: list[np.ndarray]  # the same, from each rank
    number: int = 0  # among the calls from its line, from 1

    @property
    def line(self) -> str:
        """Such as "allreduce at cg.py:12 from cg.py:30"."""
        callers = f" from {self.site.frames[1]}" if len(self.site.frames) > 1 else ""
        return f"{self.function.name}{at_line(self.site.frame)}{callers}"

    @property
    def title(self) -> str:
        return f"call {self.number:,} of {self.line}"


class ReductionPair(NamedTuple):
    first: Reduction
    second: Reduction


Lines = dict[Key, list[Reduction]]  # a line is the whole stack of the user's, since one helper may make all calls


@dataclass
class LinePairing:
    pairs: list[ReductionPair] = field(default_factory=list)  # in the second run's order
    uneven: list[ReductionPair] = field(default_factory=list)  # the last calls of lines whose numbers of calls differ
    left_out: dict[str, list[Reduction]] = field(default_factory=lambda: defaultdict(list))  # by the reason
    unpaired: tuple[list[Reduction], ...] = field(default_factory=lambda: ([], []))  # by run: those lines' last calls
    is_related: bool = False  # the runs have a line in common
    fork: int | None = None  # the first of `pairs` that the runs reach by different paths


def has_reductions(cell: Cell, *, or_broadcasts: bool = False) -> bool:
    for seen in cell.ranks.values():
        for function in seen.numbers.functions if seen.numbers else ():
            if function.is_mpi and (function.reduction or or_broadcasts):
                return True
    return False


def read_lines(cell: Cell) -> Lines:
    """Leave out calls that hold no numbers, and those that no line of the user's has led to."""
    joined: dict[tuple[Hashable, int], list[_RankCall]] = defaultdict(list)
    for _, seen in sorted(cell.ranks.items()):
        counts: Counter[Hashable] = Counter()
        for call in _calls_of_rank(cell, seen.numbers or RankNumbers()):
            order = _order_of(call, cell)
            counts[order] += 1
            joined[order, counts[order]].append(call)
    lines: Lines = defaultdict(list)
    code = functools.cache(code_of)
    for calls in joined.values():
        reduction = _joined(calls)
        if reduction and reduction.site.frames:
            line = lines[reduction.function.name, code(reduction.site.frames)]
            line.append(reduction)
            reduction.number = len(line)
    return dict(lines)


def _calls_of_rank(cell: Cell, stored: RankNumbers) -> Iterator[_RankCall]:
    functions = {function.id: function for function in stored.functions}
    position = 0
    for entry in stored.calls:
        function = functions.get(entry.function)
        if function is None or not function.is_mpi:
            continue
        count = len(function.inputs) + len(function.results)
        if entry.first != position or len(entry.rows) != count * _BYTES_OF_ROW:
            return  # a line was lost, so the later ones would be joined wrongly
        rows = np.frombuffer(entry.rows, "<f8").reshape(count, sketches.ROW)
        yield _RankCall(position, function, cell.tables.site(entry.site), rows)
        position += 1


def _order_of(call: _RankCall, cell: Cell) -> Hashable:
    """All ranks make the calls with the same such key in one order, though perhaps from different lines."""
    function = call.function
    if call.site.call or function.devices != cell.size:  # a program's callbacks may change places
        return function.name, function.devices, tuple(map(str, call.site.frames))
    return function.name, function.reduction, function.root


def _joined(calls: Sequence[_RankCall]) -> Reduction | None:
    holder = next((call for call in calls if call.function.results), None)
    if holder is None:
        return None
    function = holder.function
    count = len(function.results)
    contributions = [call.rows[:count] for call in calls if len(call.function.inputs) == count]
    return Reduction(function, holder.site, calls[0].position, holder.rows[-count:], contributions)


def pair_lines(first: Lines, second: Lines, sizes: tuple[int, int], *, is_same_code: bool = True) -> LinePairing:
    """`sizes` are the runs' numbers of ranks."""
    pairing, in_first, in_second = LinePairing(), [], []
    if not is_same_code:
        first = _with_edited_lines(first, second)
    pairing.is_related = not first.keys().isdisjoint(second)
    for key, calls in second.items():
        others = first.get(key, [])
        if reason := _obstacle(others, calls, sizes):
            pairing.left_out[reason].append(calls[0])
            pairing.unpaired[1].append(calls[-1])
            continue
        pairing.pairs += map(ReductionPair, others, calls)
        in_first += others
        in_second += calls
        if len(others) != len(calls):
            pairing.uneven.append(ReductionPair(others[-1], calls[-1]))
    for key, calls in first.items():
        if key not in second:
            pairing.left_out[_IN_ONE_RUN].append(calls[0])
            pairing.unpaired[0].append(calls[-1])
    pairing.pairs.sort(key=lambda pair: pair.second.position)
    if pairing.uneven:
        pairing.fork = _fork(pairing.pairs, in_first, in_second)
    return pairing


def _obstacle(first: Sequence[Reduction], second: Sequence[Reduction], sizes: tuple[int, int]) -> str:
    if not first:
        return _IN_ONE_RUN
    for calls, size in zip((first, second), sizes):
        if any(call.function.devices != size for call in calls):
            return "only some of the ranks take part"
        if sizes[0] != sizes[1] and len({call.function.root for call in calls}) > 1:
            return "the ranks take turns as the root"
    if sizes[0] != sizes[1] and len(first) * sizes[1] == len(second) * sizes[0]:
        return "there is a call for each rank"
    return ""


def _with_edited_lines(first: Lines, second: Lines) -> Lines:
    """Give the first run's lines the keys of the second, if another version has just changed their text."""
    old, new = ([key for key in own if key not in other] for own, other in ((first, second), (second, first)))
    if [_outline(first[key][0]) for key in old] != [_outline(second[key][0]) for key in new]:
        return first
    renamed = {a: b for a, b in zip(old, new) if difflib.SequenceMatcher(None, a[1], b[1]).ratio() > _ALIKE}
    return {renamed.get(key, key): calls for key, calls in first.items()}


def _outline(call: Reduction) -> Hashable:
    return call.function.name, call.function.results, tuple(frame.function for frame in call.site.frames)


def _fork(pairs: Sequence[ReductionPair], first: list[Reduction], second: list[Reduction]) -> int | None:
    """`first` and `second` are all calls of the paired lines. After a loop's further passes, occurrences are off."""
    paths = [sorted(calls, key=lambda call: call.position) for calls in (first, second)]
    for position, (pair, *steps) in enumerate(zip(pairs, *paths)):
        if list(pair) != steps:
            return position
    return None
