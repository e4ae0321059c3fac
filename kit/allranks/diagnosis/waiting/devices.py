"""With --deep: the very collective and iteration that each device is in, and the devices that never got there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from allranks.diagnosis.grouping import variants
from allranks.english import label
from allranks.trace.cell import Call, Cell, Events
from allranks.trace.records import Kind, State

_MOST_LINES = 8


@dataclass
class StuckDevices:
    """The devices that are inside a collective of their program."""

    marks: dict[int, Call]  # by device
    first: Call
    missing: tuple[int, ...]  # the devices that never came to the first

    def describe(self, mark: Call, where: str = "") -> str:
        """Such as `all-reduce f32[] in iteration 3`. `where` goes before the iteration."""
        in_loop = any("loop" in collective.context for collective in mark.operation.collectives)
        if in_loop or mark.seq > 1:
            return f"{mark.describe()}{where} in iteration {mark.seq}"
        return f"{mark.describe()}{where}"

    def lines(self) -> Iterator[str]:
        """Sentences on where the devices are."""
        for devices, mark in variants(self.marks, lambda mark: (mark.operation_id, mark.seq))[:_MOST_LINES]:
            ranks = label(self.marks[device].rank for device in devices)
            inside = self.describe(mark, f" at {mark.frame or 'no source line'}")
            yield f"{label(devices, 'device').capitalize()} (on {ranks}): inside {inside}."
        if self.missing:
            yield f"{label(self.missing, 'device').capitalize()} never arrived there."


def stuck_devices(cell: Cell, launches: Mapping[int, Call]) -> StuckDevices | None:
    """Where the devices are inside these launches, given by rank. None if no device is in a collective."""
    marks: dict[int, Events] = {}
    stuck = []
    for rank, launch in launches.items():
        if not launch.is_launch:
            continue
        events = cell.ranks[rank].events
        own = marks[rank] = events[(events["kind"] == Kind.MARK) & (events["start"] >= launch.start)]
        stuck += cell.calls(rank, own[own["state"] == State.ENTERED])
    if not stuck:
        return None
    first = min(stuck, key=lambda mark: (mark.seq, mark.rank, mark.start))

    # Counts, not iterations, say who arrived: several launches of the program may be queued.
    visits: Counter[int] = Counter()
    marked: set[int] = set()
    for own in marks.values():
        visits.update(own["device"][own["operation"] == first.operation_id].tolist())
        marked.update(own["device"].tolist())
    devices = set(range(len(launches[first.rank].operation.devices)))
    # Devices without any mark may belong to ranks that are not compared here, or whose marks are lost.
    if len(launches) < cell.size or cell.untraced:
        devices &= marked
    devices -= {mark.device for mark in stuck if mark.operation_id == first.operation_id}
    missing = sorted(device for device in devices if visits[device] < visits[first.device])
    return StuckDevices({mark.device: mark for mark in stuck}, first, tuple(missing))
