"""The collectives of one group as columns: one for each set of ranks that made the same calls."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from allranks.diagnosis.alignment import Alignment
from allranks.trace import ranges
from allranks.trace.cell import NO_EVENTS, Call, Events

_COMPARED_FIELDS = ("signature", "element", "site", "count", "state")


@dataclass
class Column:
    ranks: tuple[int, ...]
    events: Events  # of the first rank, at consecutive positions

    def codes(self, names: tuple[str, ...] = _COMPARED_FIELDS) -> np.ndarray:
        """Hash these fields, once per call. No hash is 0."""
        codes: np.ndarray = mix([self.events[name] for name in names]) | np.uint64(1 << 63)
        return codes


def mix(columns: list[np.ndarray]) -> np.ndarray:
    """Hash some arrays, element by element."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        mixed = (mixed ^ mixed >> np.uint64(29) ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed


def columns_of(alignment: Alignment) -> list[Column]:
    """Members that made no call have a column too."""
    columns = []
    for ranks in alignment.classes(_COMPARED_FIELDS):
        track = alignment.tracks[ranks[0]]
        columns.append(Column(tuple(ranks), track.events[track.rows]))
    if silent := alignment.members - alignment.tracks.keys():
        columns.append(Column(tuple(sorted(silent)), NO_EVENTS))
    return sorted(columns, key=lambda column: column.ranks[0])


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
