"""The collectives of one group as columns: one for each set of ranks that made the same calls."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from allranks import ranges
from allranks.diagnosis.pairing.alignment import Alignment, Track
from allranks.trace.cell import NO_EVENTS, Call, Events
from allranks.trace.rings import select
from allranks.trace.tables import Site
from allranks.views.spans import place_key

_COMPARED_FIELDS = ("signature", "element", "site", "count", "state")


@dataclass
class Column:
    ranks: tuple[int, ...]
    track: Track | None
    shown: int  # the rank whose track that is
    sites: Mapping[int, Site]

    @property
    def events(self) -> Events:
        """At consecutive positions. They are copied on demand, since a view shows few of many columns."""
        return select(self.track.events, self.track.rows) if self.track else NO_EVENTS

    def field(self, name: str) -> np.ndarray:
        return self.track.column(name) if self.track else NO_EVENTS[name]

    def codes(self, names: tuple[str, ...] = _COMPARED_FIELDS) -> np.ndarray:
        """Hash these fields, once per call. No hash is 0."""
        fields = [self._places if name == "site" else self.field(name) for name in names]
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
    """Members that made no call have a column too."""
    columns, sites = [], alignment.cell.tables.sites
    for ranks in _alike_in_tails(alignment) if alignment.cell.read_whole else alignment.classes(_COMPARED_FIELDS):
        rank = min(ranks, key=lambda rank: alignment.tracks[rank].first)
        columns.append(Column(tuple(ranks), alignment.tracks[rank], rank, sites))
    if silent := alignment.members - alignment.tracks.keys():
        columns.append(Column(tuple(sorted(silent)), None, min(silent), sites))
    return sorted(columns, key=lambda column: column.ranks[0])


def _alike_in_tails(alignment: Alignment) -> list[list[int]]:
    """Equal running hashes stand for the calls that were not read."""

    def key(track: Track) -> tuple[bytes, ...]:
        return tuple(track.column(name, track.last).tobytes() for name in ("seq", "chain", *_COMPARED_FIELDS))

    return ranges.alike(alignment.tracks, key)


def group_name(alignment: Alignment) -> str:
    group = alignment.cell.tables.groups.get(alignment.group)
    name = group.name if group and group.name != "world" else ""
    return f"{name} ({ranges.spell(alignment.members)})" if name else ranges.spell(alignment.members)


def shapes(call: Call) -> str:
    """The kind and shape of each collective in a call."""
    collectives = call.operation.collectives
    if len(collectives) < 2 or call.site.label:
        return call.describe()
    return ", ".join(f"{collective.kind} {collective.shape}" for collective in collectives)
