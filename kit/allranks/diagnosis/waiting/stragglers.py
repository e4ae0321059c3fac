"""How long the others waited for each rank."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from allranks.diagnosis.pairing.alignment import Alignment, Track
from allranks.trace.cell import Cell
from allranks.trace.records import Flag

_AT_ONCE_SECONDS = 1.0


def waited_for(cell: Cell, alignments: dict[int, Alignment]) -> dict[int, float]:
    """Seconds by rank. The last to arrive is the one that spends least time in a call, so no clocks are compared.

    Time at the debugger's prompt or in suspension is no slowness, so only calls begun after the last of those count.
    """
    seconds: dict[int, float] = defaultdict(float)
    for alignment in alignments.values():
        start, stop = alignment.common.start, alignment.common.stop
        if len(alignment.tracks) < 2 or stop <= start:
            continue
        shortest = np.full(stop - start, np.inf)
        longest, last = np.zeros(stop - start), np.zeros(stop - start, int)
        counts = np.ones(stop - start, bool)
        for rank, track in alignment.tracks.items():
            counts &= track.column("start", start, stop) >= cell.ranks[rank].resumed
            spent = _seconds_waited(cell, track, start, stop)
            last[spent < shortest] = rank
            shortest, longest = np.minimum(shortest, spent), np.maximum(longest, spent)
        totals = np.bincount(last, np.where(counts & (shortest >= 0), longest - shortest, 0))
        for culprit in np.flatnonzero(totals):
            seconds[int(culprit)] += float(totals[culprit])
    return dict(seconds)


def _seconds_waited(cell: Cell, track: Track, start: int, stop: int) -> np.ndarray:
    """In each of a rank's calls; negative while one is open."""
    began, entered, ended = (track.column(name, start, stop) for name in ("start", "entered", "end"))
    waited: np.ndarray = ((entered if cell.guard else ended) - began) / 1e9
    # A call that ended as soon as the guard let it through had waited for the guard alone.
    early = track.column("flags", start, stop) & Flag.RELEASED > 0
    needed_its_peers = (ended == 0) | (ended - entered > _AT_ONCE_SECONDS * 1e9)
    waited[early] = np.where(needed_its_peers, (ended - began) / 1e9, 0)[early]
    return waited
