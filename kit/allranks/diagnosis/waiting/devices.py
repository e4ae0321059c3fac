"""With --deep: the very collective and iteration that each device is in, and the devices that never got there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from allranks.english import label
from allranks.ranges import alike
from allranks.trace.cell import Call, Cell
from allranks.trace.records import Flag, Kind, State


@dataclass
class StuckDevices:
    marks: dict[int, Call]  # by device
    first: Call
    missing: tuple[int, ...]  # the devices that never came to the first

    def describe(self, mark: Call, where: str = "") -> str:
        in_loop = mark.seq > 1 or any("loop" in collective.context for collective in mark.operation.collectives)
        return mark.describe() + where + (f" in iteration {mark.seq}" if in_loop else "")

    def lines(self) -> Iterator[str]:
        for devices in alike(self.marks, lambda mark: (mark.operation_id, mark.seq))[:8]:
            mark, ranks = self.marks[devices[0]], label(self.marks[device].rank for device in devices)
            inside = self.describe(mark, f" at {mark.frame or 'no source line'}")
            yield f"{label(devices, 'device').capitalize()} (on {ranks}): inside {inside}."
        if self.missing:
            yield f"{label(self.missing, 'device').capitalize()} never arrived there."


def stuck_devices(cell: Cell, launches: Mapping[int, Call]) -> StuckDevices | None:
    marks = {}
    for rank, launch in launches.items():
        events = cell.ranks[rank].events
        if launch.flags & Flag.LAUNCH:
            marks[rank] = events[(events["kind"] == Kind.MARK) & (events["start"] >= launch.start)]
    stuck = [cell.call(rank, e) for rank, events in marks.items() for e in events[events["state"] == State.ENTERED]]
    if not stuck:
        return None
    first = min(stuck, key=lambda mark: (mark.seq, mark.rank, mark.start))
    # Counts, not iterations, say who arrived: several launches of the program may be queued.
    visits = Counter(int(d) for own in marks.values() for d in own["device"][own["operation"] == first.operation_id])
    devices = set(range(len(launches[first.rank].operation.devices)))
    # Devices without any mark may belong to ranks that are not compared here, or whose marks are lost.
    if len(launches) < cell.size or cell.untraced:
        devices &= {int(device) for own in marks.values() for device in own["device"]}
    devices -= {mark.device for mark in stuck if mark.operation_id == first.operation_id}
    missing = sorted(device for device in devices if visits[device] < visits[first.device])
    return StuckDevices({mark.device: mark for mark in stuck}, first, tuple(missing))
