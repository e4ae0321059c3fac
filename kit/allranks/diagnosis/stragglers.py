"""How long the others waited for each rank."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from allranks.diagnosis.alignment import Alignment
from allranks.trace.cell import Cell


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
            until = track.column("entered" if cell.guard else "end", start, stop)
            began = track.column("start", start, stop)
            counts &= began >= cell.ranks[rank].resumed
            spent = (until - began) / 1e9  # negative while the call is open
            last[spent < shortest] = rank
            shortest, longest = np.minimum(shortest, spent), np.maximum(longest, spent)
        totals = np.bincount(last, np.where(counts & (shortest >= 0), longest - shortest, 0))
        for culprit in np.flatnonzero(totals):
            seconds[int(culprit)] += float(totals[culprit])
    return dict(seconds)
