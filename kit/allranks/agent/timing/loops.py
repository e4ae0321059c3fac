"""Tell whether a rank is in a loop that lasts. The diagnosis can sum up a shorter one from its records."""

from __future__ import annotations

from collections.abc import Mapping

from allranks.agent.sampling.calls import RingEnd
from allranks.trace import records
from allranks.trace.entries.timing import LEAST_RUN_SECONDS
from allranks.trace.records import FIELDS, RECORD, WAITING_KINDS

_LATEST = 64  # records of each ring
_MANY_CALLS = 20
_FEW_CALLS, _LONG_SECONDS = 4, 1.5
_START, _END, _CELL, _KIND = (list(FIELDS).index(name) for name in ("start", "end", "cell", "kind"))


class LoopDetector:
    def __init__(self, fds: Mapping[str, int]) -> None:
        self._rings = [RingEnd(fds[name]) for name in records.RINGS[:2]]

    def count(self) -> int:
        """Return the number of records ever written."""
        return sum(ring.count() for ring in self._rings)

    def is_in_loop(self, cell: int, written: int) -> bool:
        """`written` is the number of the cell's records. The latest ones stand for all."""
        if written > records.CAPACITY // 2:
            return True
        for ring in self._rings:
            starts, latest = [], 0
            for record in RECORD.iter_unpack(ring.latest(_LATEST)):
                if record[_KIND] in WAITING_KINDS and record[_CELL] == cell:
                    starts.append(record[_START])
                    latest = max(latest, record[_START], record[_END])  # launches may end long after the last began
            if len(starts) < _FEW_CALLS:
                continue
            seconds = (latest - starts[0]) / 1e9
            if len(starts) >= _MANY_CALLS and seconds * max(1, written / _LATEST) >= LEAST_RUN_SECONDS:
                return True
            if seconds >= _LONG_SECONDS:
                return True
        return False
