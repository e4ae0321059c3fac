"""Keep account of the gaps that were explained, since a verdict without a finding has to own up to them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from allranks.diagnosis.numbers.pairs import CallPair

_LEAST_CREEP = 1e-5  # a smaller drift is not worth another run
_FEWEST_IN_LOOP = 3  # launches of a function. One that sums up a run has all the drift of the run.
_HIDING = 0.5  # an allowance of this share of the results lets most faults pass


class GapAt(NamedTuple):
    pair: CallPair
    share: float


@dataclass
class Drift:
    """Over the launches that have agreed. Arguments have an entry for each result."""

    largest: GapAt | None = None  # of a launch's floats, taken together
    creep: GapAt | None = None  # the first gap in floats that is larger than the rounding of the launches adds up to
    tipped_at: CallPair | None = None  # the first launch with whole numbers that differ
    hiding: list[CallPair] = field(default_factory=list)  # the launches with a very wide allowance

    def add(self, pair: CallPair, sizes: np.ndarray, allowed: np.ndarray) -> None:
        is_float, are_unlike = pair.results.matching.is_float, pair.results.matching.are_unlike
        if self.tipped_at is None and sizes[~is_float & ~are_unlike].any():
            self.tipped_at = pair
        if not sizes[is_float].any():
            return
        norm = np.linalg.norm(pair.results.norms[is_float])
        share = float(np.linalg.norm(sizes[is_float]) / norm)
        if self.largest is None or share > self.largest.share:
            self.largest = GapAt(pair, share)
        if np.linalg.norm(allowed[is_float]) > _HIDING * norm:
            self.hiding.append(pair)

    def look_for_creep(self, pair: CallPair, sizes: np.ndarray, added_up: np.ndarray) -> None:
        if self.creep or pair.second.number < _FEWEST_IN_LOOP:
            return
        shares = pair.results.shares(sizes)
        is_creeping = pair.results.matching.is_float & (sizes > added_up) & (shares > _LEAST_CREEP)
        if is_creeping.any():
            self.creep = GapAt(pair, float(shares[is_creeping].max()))
