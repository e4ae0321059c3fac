"""Limit work that recurs in the user's own thread to a small share of its time."""

from __future__ import annotations

import math
from time import monotonic

_SAVED_UP_SECONDS = 4.0  # of which the share may be spent at once, as in a step that makes hundreds of calls in a row


class TimeAllowance:
    """Says when the work may be done again."""

    def __init__(self, share: float = 0.005) -> None:
        self._share = share
        self.due = -math.inf  # on the monotonic clock

    def spend(self, began: float) -> None:
        """Account for work that began then, and has just ended."""
        cost = monotonic() - began
        self.due = max(self.due, began - _SAVED_UP_SECONDS) + cost / self._share
