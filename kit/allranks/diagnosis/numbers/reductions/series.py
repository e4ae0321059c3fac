"""The gaps between the paired results of two runs, in order, and how much of each rounding explains."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from allranks.diagnosis.numbers.gaps import kind_of
from allranks.diagnosis.numbers.reductions.calls import Reduction, ReductionPair
from allranks.trace import sketches
from allranks.trace.entries.numbers import SketchedArray

SINGLE = 2.0**-23

# Shares of a type's digits. A sum of many numbers loses a few, and one that cancels loses more.
_KEPT_BY_SUMS = 0.75
_KEPT_BY_ANY_ROUNDING = 0.55
_LOST_IN_NOISE = 2 / 3

_JUMP = 1000  # times the drift so far. Conjugate gradients amplify rounding by up to 100 in a pass.
_PLAIN = 0.1  # a share that is no rounding, however small the result is beside others
_NUDGED_MARGIN = 30
_NUDGED_CALLS_AHEAD = 3
_TIPPED = 100  # times the drift: the share of a count that may fall on the other side of a threshold


class Series:
    """Attributes have an entry for each result of each pair, and `lines` lists the entries that follow one quantity.

    `least_step` is that of the coarsest type in which the program computes, since a Python float hides that.
    """

    def __init__(self, pairs: Sequence[ReductionPair], least_step: float) -> None:
        self.pairs: list[ReductionPair] = []
        self.positions: list[int] = []  # among the pair's results
        self.unlike: list[Reduction] = []  # whose shapes differ between the runs
        lines: dict[Hashable, list[int]] = defaultdict(list)
        for pair in pairs:
            positions = _alike(pair)
            if len(positions) < len(pair.second.function.results):
                self.unlike.append(pair.second)
            for position in positions:
                lines[pair.second.function.name, pair.second.site.frames, position].append(len(self.pairs))
                self.pairs.append(pair)
                self.positions.append(position)
        self.lines = [np.array(entries) for entries in lines.values()]
        self.first = self._sketches_of([pair.first for pair in self.pairs])
        self.second = self._sketches_of([pair.second for pair in self.pairs])
        self.contributed = np.array([self._contributed(entry) for entry in range(len(self.pairs))])
        self.steps = self._steps(least_step)
        self.is_float = self.steps > 0
        self.is_compared = np.ones(len(self.pairs), bool)
        self.measure()

    def _sketches_of(self, calls: Sequence[Reduction]) -> np.ndarray:
        rows = [call.results[position] for call, position in zip(calls, self.positions)]
        return np.array(rows).reshape(-1, sketches.ROW)

    def array(self, entry: int) -> SketchedArray:
        return self.pairs[entry].second.function.results[self.positions[entry]]

    def contributions(self, entry: int, *, of_first: bool = False) -> np.ndarray:
        """A sketch for each rank."""
        call = self.pairs[entry].first if of_first else self.pairs[entry].second
        return np.array([rows[self.positions[entry]] for rows in call.contributions]).reshape(-1, sketches.ROW)

    def _contributed(self, entry: int) -> float:
        """The size of a sum's terms, which is larger than its own where they cancel."""
        position, sizes = self.positions[entry], [0.0]
        for call in self.pairs[entry]:
            if call.function.reduction == "SUM":
                sizes.append(sum(abs(rows[position, sketches.SQUARES]) ** 0.5 for rows in call.contributions))
        return max(sizes)

    def _steps(self, least_step: float) -> np.ndarray:
        steps = np.zeros(len(self.pairs))
        for entry, (pair, position) in enumerate(zip(self.pairs, self.positions)):
            steps[entry] = max(kind_of(call.function.results[position].shape).step for call in pair)
        for line in self.lines:  # a sum may begin as the integer 0
            steps[line] = steps[line].max()
        least_step = max(least_step, min(steps.max(initial=0), SINGLE))
        return np.where(steps > 0, np.maximum(steps, least_step), 0)

    def measure(self) -> None:
        """Work out the gaps and what rounding explains at once. Call it again after a change of the attributes."""
        self.norms = np.maximum(sketches.norm(self.first), sketches.norm(self.second))
        self.magnitudes = np.maximum(np.maximum(self.norms, self.contributed), np.finfo(float).tiny ** 0.5)
        self.gaps = self._gaps_to(self.second) * self.is_compared
        self.largest = np.max(self.magnitudes, where=self.is_float & self.is_compared, initial=0)
        self.peaks, self.is_noise = self.magnitudes.copy(), np.zeros(len(self.gaps), bool)
        for line in self.lines:
            self.peaks[line] = np.maximum.accumulate(self.magnitudes[line])  # a residual keeps its first error
            self.is_noise[line] = self._is_noise(line)
        self.gaps[self.is_noise] = 0
        self.shares = self.gaps / self.magnitudes
        self.drifts = np.maximum.accumulate(np.r_[0, self.shares * self.is_float])[:-1]  # before each entry
        tipped = _TIPPED * self.drifts * self.magnitudes
        for_counts = np.where(tipped > 0.01, np.ceil(tipped), 1e-12 * self.magnitudes)
        self.allowed = np.where(self.is_float, 2 * self.steps**_KEPT_BY_SUMS * self.peaks, for_counts)

    def _gaps_to(self, others: np.ndarray) -> np.ndarray:
        has_other_marks = self.first[:, sketches.MARKED] != others[:, sketches.MARKED]
        self.magnitudes[has_other_marks & (self.norms == 0)] = 1
        return np.where(has_other_marks, self.magnitudes, sketches.distance(self.first, others))

    def _is_noise(self, line: np.ndarray) -> bool:
        """Whether a quantity is zero but for rounding throughout, because it cancels within each rank already."""
        floor = self.steps[line[0]] ** _LOST_IN_NOISE * max(self.largest, 1) ** 0.5
        is_erratic = np.max(self.gaps[line] / self.magnitudes[line]) > 1e-3
        return bool(self.magnitudes[line].max() < floor and is_erratic)

    def divide(self, line: np.ndarray, factor: float) -> None:
        """Take the second run's results of a line as the program does, which divides them."""
        self.second[line, : sketches.SUMS] /= factor
        self.second[line, sketches.SQUARES] /= factor**2
        self.contributed[line] /= factor

    @property
    def are_reductions(self) -> np.ndarray:
        """The others are broadcasts."""
        return np.array([bool(pair.second.function.reduction) for pair in self.pairs], bool)

    @property
    def are_clear(self) -> np.ndarray:
        """The gaps that are too large even for sums that cancel, or for arithmetic in another order."""
        return np.asarray(self.shares > self.steps**_KEPT_BY_ANY_ROUNDING)

    @property
    def are_jumps(self) -> np.ndarray:
        """The gaps that no growth of the drift so far explains."""
        least = np.maximum(_JUMP * self.drifts, np.sqrt(np.maximum(self.drifts, self.steps)))
        may_be_residual = (self.gaps < 4 * self.steps * self.largest) & (self.shares < _PLAIN)
        is_sudden = (self.shares > least) & ~may_be_residual
        return np.asarray((self.gaps > self.allowed) & (is_sudden | ~self.is_float))

    def gaps_in(self, partners: Mapping[Reduction, Reduction]) -> np.ndarray:
        """Between the first run and one that repeats it. They are NaN where that has no such call."""
        calls, is_known = [], []
        for pair in self.pairs:
            partner = partners.get(pair.first)
            is_known.append(partner is not None and partner.function.results == pair.first.function.results)
            calls.append(partner if partner and is_known[-1] else pair.first)
        return np.where(is_known, self._gaps_to(self._sketches_of(calls)), np.nan)

    def allowed_by(self, nudged_gaps: np.ndarray) -> np.ndarray:
        """What a nudged run shows rounding to build up, or had shown by its end."""
        allowed = self.allowed.copy()
        for line in self.lines:
            so_far = np.fmax.accumulate(np.nan_to_num(nudged_gaps[line] / self.magnitudes[line]))
            ahead = np.minimum(np.arange(len(line)) + _NUDGED_CALLS_AHEAD, len(line) - 1)
            allowed[line] += _NUDGED_MARGIN * so_far[ahead] * self.magnitudes[line]
        return np.asarray(allowed)


def _alike(pair: ReductionPair) -> list[int]:
    """The positions of the results that have one shape in both runs."""
    first, second = pair.first.function.results, pair.second.function.results
    if first == second:
        return list(range(len(first)))
    if [array.name for array in first] != [array.name for array in second]:
        return []
    sizes = [(kind_of(a.shape).dimensions or (1,), kind_of(b.shape).dimensions or (1,)) for a, b in zip(first, second)]
    return [position for position, (a, b) in enumerate(sizes) if a == b]
