"""The collectives of one group as columns: one for each set of ranks that made the same calls."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from allranks import ranges
from allranks.diagnosis.pairing.alignment import Alignment, Track
from allranks.trace.cell import NO_EVENTS, Call, Events
from allranks.trace.reading.rings import select
from allranks.trace.tables import Site
from allranks.views.spans import place_key

_COMPARED_FIELDS = ("signature", "element", "site", "count", "state")


@dataclass
class Column:
    """Ranks that made the same calls in a group. Without a track, they made none."""

    ranks: tuple[int, ...]
    track: Track | None
    shown: int  # the rank whose track that is
    sites: Mapping[int, Site]

    @property
    def events(self) -> Events:
        """The calls, at consecutive positions. They are copied on demand, since a view shows few of many columns."""
        if self.track is None:
            return NO_EVENTS
        return select(self.track.events, self.track.rows)

    def field(self, name: str) -> np.ndarray:
        if self.track is None:
            return NO_EVENTS[name]
        return self.track.column(name)

    def codes(self, names: tuple[str, ...] = _COMPARED_FIELDS) -> np.ndarray:
        """Hash these fields, once per call. No hash is 0."""
        fields = []
        for name in names:
            if name == "site":
                fields.append(self._places)
            else:
                fields.append(self.field(name))
        codes: np.ndarray = mix(fields) | np.uint64(1 << 63)
        return codes

    @functools.cached_property
    def _places(self) -> np.ndarray:
        ids, which = np.unique(self.field("site"), return_inverse=True)
        return np.array([place_key(self.sites.get(key, Site())) for key in ids.tolist()], np.uint64)[which]


def mix(columns: list[np.ndarray]) -> np.ndarray:
    """Hash some arrays, element by element."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        mixed = (mixed ^ mixed >> np.uint64(29) ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed


def columns_of(alignment: Alignment) -> list[Column]:
    """Split a group into columns, in the order of their ranks. Members that made no call have a column too."""
    classes = _alike_in_tails(alignment) if alignment.cell.read_whole else alignment.classes(_COMPARED_FIELDS)
    sites = alignment.cell.tables.sites
    columns = []
    for ranks in classes:
        rank = min(ranks, key=lambda rank: alignment.tracks[rank].first)
        columns.append(Column(tuple(ranks), alignment.tracks[rank], rank, sites))
    if silent := alignment.members - alignment.tracks.keys():
        columns.append(Column(tuple(sorted(silent)), None, min(silent), sites))
    return sorted(columns, key=lambda column: column.ranks[0])


def _alike_in_tails(alignment: Alignment) -> list[list[int]]:
    """Group the ranks by their last call. Its running hash stands for the calls that were not read."""

    def key(track: Track) -> tuple[bytes, ...]:
        return tuple(track.column(name, track.last).tobytes() for name in ("seq", "chain", *_COMPARED_FIELDS))

    return ranges.alike(alignment.tracks, key)


def group_name(alignment: Alignment) -> str:
    """Name a group by its members, such as `0-2`, or `rows (0-2)` if it has a name of its own."""
    members = ranges.spell(alignment.members)
    group = alignment.cell.tables.groups.get(alignment.group)
    if group is None or group.name in ("", "world"):
        return members
    return f"{group.name} ({members})"


def shapes(call: Call) -> str:
    """Write the kind and shape of each collective in a call."""
    collectives = call.operation.collectives
    if len(collectives) < 2 or call.site.label:
        return call.describe()
    return ", ".join(f"{collective.kind} {collective.shape}" for collective in collectives)
