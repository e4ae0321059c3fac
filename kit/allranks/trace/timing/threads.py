"""Pick the records of the thread that runs a rank's loop."""

from __future__ import annotations

from allranks.trace.cell import Events
from allranks.trace.masks import has_flag
from allranks.trace.reading.rings import select
from allranks.trace.records import Flag
from allranks.trace.timing.rounds import are_finished_waits, call_keys


class LoopThread:
    """That is the main thread once it repeats a call. Until then it may have left the loop to another."""

    def __init__(self) -> None:
        self._keys: set[int] = set()  # of the main thread's calls, until it repeats one
        self._is_main = False
        self._has_picked_others = False
        self.was_mistaken = False  # the latest block has shown that the earlier ones were not from the loop

    def pick(self, events: Events) -> Events:
        """Take the rank's records in blocks."""
        is_in_main = ~has_flag(events, Flag.BACKGROUND)
        self.was_mistaken = False
        if not self._is_main:
            keys = call_keys(events)[is_in_main & are_finished_waits(events)].tolist()
            expected = len(self._keys) + len(keys)
            self._keys.update(keys)
            if len(self._keys) == expected:
                self._has_picked_others |= not is_in_main.all()
                return events
            self._is_main, self.was_mistaken = True, self._has_picked_others
        return select(events, is_in_main)
