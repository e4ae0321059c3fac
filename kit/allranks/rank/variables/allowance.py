"""Limit work that recurs in the user's own thread to a small share of its time."""

from __future__ import annotations

import math
from time import monotonic

_FIRST_SECONDS = 4.0  # the first times may take their share of this between them
_SAVED_UP_SECONDS = 0.5  # later, the share of this may be spent at once


class TimeAllowance:
    """Says when the work may be done again.

    The first times are free, since a small program may make all its calls in a row. They are counted, so that cheap
    work does not go on at full speed until it has used up what is meant for costly work.
    """

    def __init__(self, free_times: int, share: float = 0.005) -> None:
        self._share = share
        self._free_times = free_times
        self._free_seconds = share * _FIRST_SECONDS
        self.due = -math.inf  # on the monotonic clock

    def spend(self, began: float) -> None:
        """Account for work that began then, and has just ended."""
        cost = monotonic() - began
        if self._free_times and cost < self._free_seconds:
            self._free_times -= 1
            self._free_seconds -= cost
            self.due = began
        else:
            self._free_times = 0
            self.due = max(self.due, began - _SAVED_UP_SECONDS) + cost / self._share
