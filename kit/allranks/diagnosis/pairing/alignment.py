"""Line up the ranks' collectives by group and position, never by clock."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from allranks.ranges import alike
from allranks.source.structure import Position, position
from allranks.trace.cell import Call, Cell, Events, RankCell
from allranks.trace.entries import Frame
from allranks.trace.masks import is_ordered
from allranks.trace.tables import Site

Place = tuple[tuple[str, int], ...]  # the file and first line of each statement on a stack


def locate(cell: Cell, frame: Frame) -> Position:
    return position(cell.tables.sources.get(frame.file, ""), frame.line)


def place_of(cell: Cell, site: Site) -> Place:
    return tuple((frame.file, locate(cell, frame).line) for frame in site.frames)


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
        return next((int(row) for row in self.singles if self.events["seq"][row] == position), None)

    def column(self, name: str, start: int = 0, stop: int = 2**62) -> np.ndarray:
        """A field of the positions from `start` up to, but without, `stop`."""
        values: np.ndarray = self.events[name][self.rows[max(0, start - self.first) : max(0, stop - self.first)]]
        return values


@dataclass
class Alignment:
    """The collectives of one group, which all its members must issue in one order."""

    cell: Cell
    group: int
    tracks: dict[int, Track]

    @property
    def members(self) -> frozenset[int]:
        known = self.cell.tables.groups.get(self.group)
        return known.members if known else frozenset(self.tracks)

    @functools.cached_property
    def common(self) -> range:
        """The positions of which every rank with a track has a record."""
        tracks = self.tracks.values()
        return range(max(track.first for track in tracks), min(track.last for track in tracks) + 1)

    def reached(self, rank: int) -> int:
        return self.tracks[rank].last if rank in self.tracks else 0

    def call(self, rank: int, position: int) -> Call:
        track = self.tracks[rank]
        return self.cell.call(rank, track.events[track.rows[position - track.first]])

    def calls_at(self, position: int) -> dict[int, Call]:
        rows = {rank: track.row_at(position) for rank, track in self.tracks.items()}
        return {r: self.cell.call(r, self.tracks[r].events[row]) for r, row in rows.items() if row is not None}

    def calls_from(self, rank: int, position: int, limit: int) -> list[Call]:
        track = self.tracks[rank]
        return [self.call(rank, p) for p in range(max(position, track.first), min(track.last + 1, position + limit))]

    def place(self, call: Call) -> Place:
        """As recorded, so that it compares with `places` even where the call's callers were corrected."""
        return self._place_of_site(call.site_id)

    def places(self, rank: int, start: int, stop: int) -> list[Place]:
        ids = self.tracks[rank].column("site", start, stop).tolist()
        known = {key: self._place_of_site(key) for key in set(ids)}
        return [known[key] for key in ids]

    def _place_of_site(self, key: int) -> Place:
        return place_of(self.cell, self.cell.tables.sites.get(key, Site()))

    def classes(self, fields: tuple[str, ...], start: int = 0, stop: int = 2**62) -> list[list[int]]:
        """The ranks, grouped by whether these fields of their calls are equal throughout."""

        def key(track: Track) -> tuple[int, ...]:
            return max(start, track.first), *(hash(track.column(name, start, stop).tobytes()) for name in fields)

        return alike(self.tracks, key)

    @functools.cached_property
    def first_unequal_call(self) -> int | None:
        """The first position at which two ranks ask for different things."""
        found = [self.first_unequal("signature"), self.first_unequal("element", wildcard=True)]
        return min(filter(None, found), default=None)

    def first_unequal(self, name: str, *, wildcard: bool = False) -> int | None:
        """The first position at which a field differs between ranks. With `wildcard`, 0 equals anything."""
        found = []
        base, agreed = 0, np.zeros(0, np.uint64)  # the values seen so far, from position `base`
        for track in sorted((self.tracks[ranks[0]] for ranks in self.classes((name,))), key=lambda t: t.first):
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
    """By group. Calls from other threads are left out, unless `threads` has found their place in the order."""
    alignments: dict[int, Alignment] = {}
    for rank, seen in cell.ranks.items():
        events = seen.events
        rows = np.flatnonzero(is_ordered(events))
        if not len(rows):
            continue
        rows = rows[np.argsort(events["group"][rows], kind="stable")]
        for part in np.split(rows, np.flatnonzero(np.diff(events["group"][rows])) + 1):
            group = int(events["group"][part[0]])
            alignments.setdefault(group, Alignment(cell, group, {})).tracks[rank] = _consecutive(seen, part)
    return alignments


def _consecutive(seen: RankCell, rows: np.ndarray) -> Track:
    """Positions have no gaps, unless a record is damaged or unread: then keep what follows the last gap."""
    positions = seen.events["seq"][rows]
    gaps = np.flatnonzero(positions[1:] != positions[:-1] + np.uint64(1))
    start = int(gaps[-1]) + 1 if len(gaps) else 0
    return Track(seen.events, rows[start:], int(positions[start]), rows[: start if seen.unread else 0])
