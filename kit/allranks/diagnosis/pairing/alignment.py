"""Line up the ranks' collectives by group and position, never by clock."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.forks import Place, place_of_frames, source_of
from allranks.ranges import alike
from allranks.source.structure import Position, position
from allranks.trace.cell import Call, Cell, Events, RankCell
from allranks.trace.entries.base import Frame
from allranks.trace.masks import is_ordered
from allranks.trace.tables import Site


def locate(cell: Cell, frame: Frame) -> Position:
    """Find a frame's line in the source that the trace holds."""
    return position(source_of(frame, cell.tables.sources), frame.line)


def place_of(cell: Cell, site: Site) -> Place:
    """A site's whole stack, in the form in which stacks are compared."""
    return place_of_frames(site.stack, cell.tables.sources)


def users_place_of(cell: Cell, site: Site) -> Place:
    """The same for the user's frames alone, which agree even where a library gives the ranks different roles."""
    return place_of_frames(site.frames, cell.tables.sources)


@dataclass
class Track:
    """One rank's collectives in one group: consecutive positions, from `first`."""

    events: Events
    rows: np.ndarray
    first: int
    singles: np.ndarray  # rows of earlier positions, which were picked from records that are otherwise unread

    @property
    def last(self) -> int:
        return self.first + len(self.rows) - 1

    def row_at(self, position: int) -> int | None:
        if self.first <= position <= self.last:
            return int(self.rows[position - self.first])
        for row in self.singles:
            if self.events["seq"][row] == position:
                return int(row)
        return None

    def column(self, name: str, start: int = 0, stop: int = 2**62) -> np.ndarray:
        """A field of the positions from `start` up to, but without, `stop`."""
        rows = self.rows[max(0, start - self.first) : max(0, stop - self.first)]
        values: np.ndarray = self.events[name][rows]
        return values


@dataclass
class Alignment:
    """The collectives of one group, which all its members must issue in one order."""

    cell: Cell
    group: int
    tracks: dict[int, Track]

    @property
    def members(self) -> frozenset[int]:
        if known := self.cell.tables.groups.get(self.group):
            return known.members
        return frozenset(self.tracks)

    @functools.cached_property
    def common(self) -> range:
        """The positions of which every rank with a track has a record."""
        tracks = self.tracks.values()
        return range(max(track.first for track in tracks), min(track.last for track in tracks) + 1)

    def reached(self, rank: int) -> int:
        """The last position of which a rank has a record; 0 if it has none."""
        if rank in self.tracks:
            return self.tracks[rank].last
        return 0

    def call(self, rank: int, position: int) -> Call:
        track = self.tracks[rank]
        return self.cell.call(rank, track.events[track.rows[position - track.first]])

    def calls_at(self, position: int) -> dict[int, Call]:
        """The call of each rank that has a record of this position."""
        calls = {}
        for rank, track in self.tracks.items():
            row = track.row_at(position)
            if row is not None:
                calls[rank] = self.cell.call(rank, track.events[row])
        return calls

    def calls_from(self, rank: int, position: int, limit: int) -> list[Call]:
        """A rank's calls at the `limit` positions from this one on, as far as it has records of them."""
        track = self.tracks[rank]
        positions = range(max(position, track.first), min(track.last + 1, position + limit))
        return [self.call(rank, each) for each in positions]

    def place(self, call: Call) -> Place:
        """A call's place as recorded, so that it compares with `places` even where its callers were corrected."""
        return place_of(self.cell, self.cell.tables.site(call.site_id))

    def places(self, rank: int, start: int, stop: int, view: Callable[[Cell, Site], Place] = place_of) -> list[Place]:
        """The places of a rank's calls from `start` up to, but without, `stop`."""
        ids = self.tracks[rank].column("site", start, stop).tolist()
        known = {key: view(self.cell, self.cell.tables.site(key)) for key in set(ids)}
        return [known[key] for key in ids]

    def classes(self, fields: tuple[str, ...], start: int = 0, stop: int = 2**62) -> list[list[int]]:
        """The ranks, grouped by whether these fields of their calls are equal throughout."""

        def key(track: Track) -> tuple[int, ...]:
            return max(start, track.first), *(hash(track.column(name, start, stop).tobytes()) for name in fields)

        return alike(self.tracks, key)

    @functools.cached_property
    def first_unequal_call(self) -> int | None:
        """The first position at which two ranks ask for different things."""
        signature = self.first_unequal("signature")
        element = self.first_unequal("element", wildcard=True)
        if signature and element:
            return min(signature, element)
        return signature or element or None

    def first_unequal(self, name: str, *, wildcard: bool = False) -> int | None:
        """The first position at which a field differs between ranks. With `wildcard`, 0 equals anything."""
        examples = [self.tracks[ranks[0]] for ranks in self.classes((name,))]
        found = []
        base, agreed = 0, np.zeros(0, np.uint64)  # the values seen so far, from position `base`
        for track in sorted(examples, key=lambda track: track.first):
            values = track.column(name)
            base, agreed = track.first, agreed[track.first - base :]
            shared = min(len(agreed), len(values))
            unequal = agreed[:shared] != values[:shared]
            if wildcard:
                unequal &= (agreed[:shared] != 0) & (values[:shared] != 0)
                agreed[:shared] = np.where(agreed[:shared] == 0, values[:shared], agreed[:shared])
            if unequal.any():
                found.append(base + int(unequal.argmax()))
            agreed = np.concatenate([agreed, values[shared:].astype(np.uint64)])
        return min(found, default=None)


def align(cell: Cell) -> dict[int, Alignment]:
    """Align each group. Calls from other threads are left out, unless `threads` has found their place in the order."""
    alignments: dict[int, Alignment] = {}
    for rank, seen in cell.ranks.items():
        events = seen.events
        rows = np.flatnonzero(is_ordered(events))
        if not len(rows):
            continue
        rows = rows[np.argsort(events["group"][rows], kind="stable")]
        boundaries = np.flatnonzero(np.diff(events["group"][rows])) + 1
        for own in np.split(rows, boundaries):
            group = int(events["group"][own[0]])
            if group not in alignments:
                alignments[group] = Alignment(cell, group, {})
            alignments[group].tracks[rank] = _track(seen, own)
    return alignments


def _track(seen: RankCell, rows: np.ndarray) -> Track:
    """Make a track of what follows the last gap. Positions have gaps only where a record is damaged or unread."""
    positions = seen.events["seq"][rows]
    gaps = np.flatnonzero(positions[1:] != positions[:-1] + np.uint64(1))
    start = 0
    if len(gaps):
        start = int(gaps[-1]) + 1
    singles = rows[:start] if seen.unread else rows[:0]
    return Track(seen.events, rows[start:], int(positions[start]), singles)
