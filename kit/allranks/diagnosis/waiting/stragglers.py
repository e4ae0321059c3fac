"""How long the others waited for each rank."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from allranks.diagnosis.pairing.alignment import Alignment, Track
from allranks.trace.cell import Cell
from allranks.trace.records import Flag

_AT_ONCE_SECONDS = 1.0


def waited_for(cell: Cell, alignments: dict[int, Alignment]) -> dict[int, float]:
    """The seconds that the others waited for each rank.

    The last to arrive is the one that spends least time in a call, so no clocks are compared. Time at the debugger's
    prompt or in suspension is no slowness, so only calls begun after the last of those count.
    """
    seconds: dict[int, float] = defaultdict(float)
    for alignment in alignments.values():
        if len(alignment.tracks) < 2 or not alignment.common:
            continue
        totals = _waited_in_group(cell, alignment)
        for rank in np.flatnonzero(totals).tolist():
            seconds[rank] += float(totals[rank])
    return dict(seconds)


def _waited_in_group(cell: Cell, alignment: Alignment) -> np.ndarray:
    """The seconds, indexed by the rank that came last."""
    start, stop = alignment.common.start, alignment.common.stop
    shortest = np.full(stop - start, np.inf)
    longest = np.zeros(stop - start)
    last_to_arrive = np.zeros(stop - start, int)
    counts = np.ones(stop - start, bool)
    for rank, track in alignment.tracks.items():
        counts &= track.column("start", start, stop) >= cell.ranks[rank].resumed
        spent = _seconds_waited(cell, track, start, stop)
        last_to_arrive[spent < shortest] = rank
        shortest = np.minimum(shortest, spent)
        longest = np.maximum(longest, spent)
    return np.bincount(last_to_arrive, np.where(counts & (shortest >= 0), longest - shortest, 0))


def _seconds_waited(cell: Cell, track: Track, start: int, stop: int) -> np.ndarray:
    """The wait in each of a rank's calls; negative while one is open."""
    began = track.column("start", start, stop)
    entered = track.column("entered", start, stop)
    ended = track.column("end", start, stop)
    until = entered if cell.guard else ended
    waited: np.ndarray = (until - began) / 1e9
    # A call that ended as soon as the guard let it through had waited for the guard alone.
    early = track.column("flags", start, stop) & Flag.RELEASED > 0
    needed_its_peers = (ended == 0) | (ended - entered > _AT_ONCE_SECONDS * 1e9)
    waited[early] = np.where(needed_its_peers, (ended - began) / 1e9, 0)[early]
    return waited
