"""Share out the GPUs of each host among its ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from allranks.protocol.engine import Gpus


def share_out(views: Sequence[tuple[str, Gpus]], each: int) -> list[tuple[int, ...]]:
    """From each rank's host and view, the GPUs that it is to ask for, by its own numbers."""
    earlier: Counter[tuple[str, Gpus]] = Counter()
    shares = []
    for host, gpus in views:
        place = earlier[host, gpus]
        earlier[host, gpus] += 1
        # Without files, equal numbers may mean different GPUs. That is the likely reading where they are too few.
        if gpus.variables and not gpus.files:
            listed = min(len(value.split(",")) for _, value in gpus.variables)
            place %= max(listed // each, 1)
        shares.append(tuple(range(place * each, (place + 1) * each)))
    return shares
