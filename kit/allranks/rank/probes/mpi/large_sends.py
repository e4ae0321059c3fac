"""Spare the reading of large send buffers where the program waits for them at once, as in most exchanges.

To read a buffer twice takes half as long as to send it. But only a receive into it could change such a one, which
would show in the first sends from its site, which are read whole, or in the samples of the later ones. Once the program
has started a thread, the shim spares nothing.
"""

from __future__ import annotations

import linecache
import sys
from collections import Counter
from typing import Any

from allranks.rank.probes import frames
from allranks.source.sends import is_awaited_at_once
from allranks.source.structure import position

_SAMPLED_BYTES = 32 << 10  # as in native/mpi_buffers.h
_WHOLE_SENDS = 4


class LargeSends:
    """Knows the sites of one cell."""

    def __init__(self) -> None:
        self._sends: Counter[int] = Counter()  # by site, as is the next
        self._is_awaited: dict[int, bool] = {}

    def forget(self) -> None:
        self._sends, self._is_awaited = Counter(), {}

    def needs_only_samples(self, site: int, message: Any) -> bool:
        """Call this from the wrapper of a non-blocking send, which the program has called."""
        if site in self._is_awaited:
            return self._is_awaited[site]
        if type(message) in (list, tuple) and message:  # [array, count, datatype]
            message = message[0]
        if getattr(message, "nbytes", 0) <= _SAMPLED_BYTES:
            return False
        self._sends[site] += 1
        if self._sends[site] == _WHOLE_SENDS:
            caller = sys._getframe(2)
            text = "".join(linecache.getlines(frames.file_of(caller)))
            self._is_awaited[site] = is_awaited_at_once(position(text, caller.f_lineno or 0))
        return False
