"""Store a rank's files as snapshots and segments. No object is ever changed, and outdated ones are deleted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from allranks.trace import layout
from allranks.trace.changes import Change
from allranks.trace.records import HEADER, RINGS, slot_at
from allranks.trace.snapshots import (
    IN_SNAPSHOT,
    Block,
    FileIndex,
    Index,
    Schedule,
    Snapshot,
    append_block,
    block_numbers,
    compress_block,
)
from allranks.trace.storage.interface import Location
from allranks.verbose import tolerate

# Compressed bytes of one file in a snapshot. They are written again and again, and each segment costs a request.
_MOST_RECENT_BYTES = 128 << 10
_KEPT_RECENT_BYTES = 40 << 10  # when the others go to a segment; they hold the tail that a reader begins with


class _File:
    """A copy of one file, with the place of each of its blocks."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.data = bytearray()
        self.recent: dict[int, bytes] = {}  # those in no segment, by number; empty until compressed
        self.in_segments: dict[int, Block] = {}

    def apply(self, change: Change) -> None:
        written = change.apply_to(self.data)
        for number in block_numbers(written.start, written.stop):
            self.mark_changed(number)

    def mark_changed(self, number: int) -> None:
        self.in_segments.pop(number, None)
        self.recent[number] = b""

    def compress(self) -> None:
        for number, compressed in self.recent.items():
            if not compressed:
                self.recent[number] = compress_block(self.name, self.data, number)

    def blocks_for_a_segment(self) -> list[int]:
        """The oldest blocks that lie in none, once there are enough of them."""
        size = sum(map(len, self.recent.values()))
        if size <= _MOST_RECENT_BYTES:
            return []
        numbers = []
        for number in self._oldest_first():
            if size <= _KEPT_RECENT_BYTES:
                break
            numbers.append(number)
            size -= len(self.recent[number])
        return sorted(numbers)

    def _oldest_first(self) -> list[int]:
        """The recent blocks, without a ring's header."""
        numbers = sorted(self.recent)
        if self.name not in RINGS:
            return numbers
        *_, capacity, count = HEADER.unpack_from(self.data)
        [newest] = block_numbers(slot_at(count, capacity), slot_at(count, capacity) + 1)
        earlier_lap = [number for number in numbers if number > newest]
        return earlier_lap + [number for number in numbers if 0 < number <= newest]

    def add_to_snapshot(self, blocks: bytearray) -> FileIndex:
        places = dict(self.in_segments)
        for number, compressed in self.recent.items():
            places[number] = append_block(blocks, compressed, IN_SNAPSHOT)
        return FileIndex(len(self.data), [places[number] for number in sorted(places)])


class SnapshotWriter:
    """Writes into a rank's `folder`. After an error, the next `write` makes up for it."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._files: dict[str, _File] = {}
        # A write that fails uses up its number, since its object may still arrive.
        self._snapshots = self._segments = 0
        self._stored: set[Location] = set()

    def apply(self, changes: Iterable[Change]) -> None:
        """Take in changes, from the first on. They are stored by the next `write`."""
        for change in changes:
            if change.file not in self._files:
                self._files[change.file] = _File(change.file)
            self._files[change.file].apply(change)

    def write(self, schedule: Schedule | None = None) -> None:
        """Store the files as they are now, and then delete the objects that this has made needless."""
        indexes, blocks = {}, bytearray()
        for name, file in self._files.items():
            file.compress()
            if numbers := file.blocks_for_a_segment():
                self._write_segment(file, numbers)
            indexes[name] = file.add_to_snapshot(blocks)
        self._snapshots += 1
        snapshot = layout.snapshot_in(self._folder, self._snapshots)
        snapshot.put(Snapshot(Index(indexes, schedule), bytes(blocks)).encode())
        self._stored.add(snapshot)

        needless = self._stored - self._needed()
        self._stored -= needless
        with tolerate("delete outdated objects", OSError):  # a job may have the right to add objects, and no other
            for outdated in sorted(needless, key=str):
                outdated.delete()

    def check(self) -> bool:
        """Return whether the last write is still there, which a script or a bucket's rule on age may have deleted.

        The next `write` adds what is missing, and deletes what failed writes have left.
        """
        self._stored = self._listed()
        missing = self._needed() - self._stored
        for file in self._files.values():
            for number, block in list(file.in_segments.items()):
                if layout.segment_in(self._folder, block.segment) in missing:
                    file.mark_changed(number)
        return not missing

    def _write_segment(self, file: _File, numbers: list[int]) -> None:
        self._segments += 1
        places, blocks = {}, bytearray()
        for number in numbers:
            places[number] = append_block(blocks, file.recent[number], self._segments)
        segment = layout.segment_in(self._folder, self._segments)
        segment.put(bytes(blocks))
        self._stored.add(segment)
        file.in_segments.update(places)
        for number in numbers:
            del file.recent[number]

    def _needed(self) -> set[Location]:
        needed = {layout.snapshot_in(self._folder, self._snapshots)}
        for file in self._files.values():
            for block in file.in_segments.values():
                needed.add(layout.segment_in(self._folder, block.segment))
        return needed

    def _listed(self) -> set[Location]:
        listed = set()
        with contextlib.suppress(FileNotFoundError):
            listing = self._folder.list()
            for number in layout.snapshots_in(listing):
                listed.add(layout.snapshot_in(self._folder, number))
            if layout.SEGMENTS in listing.folders:
                segments = self._folder / layout.SEGMENTS
                listed.update(segments / name for name in segments.list().files)
        return listed
