"""Notice in a rank's own samples that its memory grows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from allranks.agent.entries import entries_in, has_entry
from allranks.agent.to_storage.notes import MUCH_MORE
from allranks.diagnosis.memory.growth import Growth, is_urgent, steady_growth
from allranks.trace.changes import Change
from allranks.trace.entries.cells import Return
from allranks.trace.entries.memory import DeviceMemory, HostMemory, MemoryUse

_ROOM_TO_JUDGE = 100_000_000  # a judgement loads NumPy and the trace, and must not be what fills the memory


class Growing(NamedTuple):
    """The suspicion of a leak."""

    on_device: bool
    per_second: float


class MemorySymptoms:
    """Reads them from the changes of the rank's files."""

    def __init__(self) -> None:
        self._host, self._device = _Series(on_device=False), _Series(on_device=True)
        self._has_returned = False

    def read(self, changes: Sequence[Change]) -> Iterator[Growing]:
        """Yield the growth that should not wait for the end of the job."""
        if self._has_returned:
            return
        self._has_returned = has_entry(changes, Return)
        for series, kind in ((self._host, HostMemory), (self._device, DeviceMemory)):
            samples = list(entries_in(changes, kind))
            series.samples += samples
            if samples and self._has_room_to_judge():
                yield from series.suspicions(only_urgent=True)

    def at_end(self) -> Iterator[Growing]:
        if self._has_room_to_judge():
            yield from self._host.suspicions(only_urgent=False)
            yield from self._device.suspicions(only_urgent=False)

    def _has_room_to_judge(self) -> bool:
        if not self._host.samples:
            return True
        latest = self._host.samples[-1]
        return all(latest.room_under(limit) >= _ROOM_TO_JUDGE for limit in latest.limits)


class _Series:
    def __init__(self, *, on_device: bool) -> None:
        self.samples: list[MemoryUse] = []
        self._on_device = on_device
        self._judged: Growth | None = None

    def suspicions(self, *, only_urgent: bool) -> Iterator[Growing]:
        growth = steady_growth(self.samples)
        if growth is None:
            return
        if only_urgent and not (_may_be_urgent(growth) and self._is_new(growth)):
            return
        self._judged = growth
        yield Growing(self._on_device, growth.per_second)

    def _is_new(self, growth: Growth) -> bool:
        judged = self._judged
        if judged is None or growth.first.time > judged.last.time:
            return True
        return growth.size >= MUCH_MORE * judged.size or growth.per_second >= MUCH_MORE * judged.per_second


def _may_be_urgent(growth: Growth) -> bool:
    """Whether it is urgent, or has a limit whose use only a judgement can tell, by adding up the ranks."""
    if any(limit.used is None for limit in growth.last.limits):
        return True
    return is_urgent(growth.seconds, growth.share_of_room)
