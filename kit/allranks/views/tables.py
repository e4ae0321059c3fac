"""A cell as pandas tables."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from allranks import english, ranges
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.traffic import comms
from allranks.trace.cell import NO_EVENTS, Call, Cell, Events
from allranks.trace.records import ANY, KIND_NAMES, NOBODY, STATE_NAMES, Kind
from allranks.views.columns import columns_of, group_name, mix, shapes
from allranks.views.spans import is_over, is_timed

_COMMS_TYPES = {
    "file": "object", "line": "Int64", "code": "object", "kind": "object", "reduction": "object", "axes": "object",
    "shape": "object", "bytes": "Int64", "calls": "int64", "total": "Int64", "waited": "float64", "program": "object",
    "program_waited": "float64", "ranks": "object", "flagged": "bool", "note": "object",
}  # fmt: skip


def events_frame(cell: Cell) -> pd.DataFrame:
    """One row per record. Times are seconds since the rank began the cell; what does not apply is missing."""
    seen = list(cell.ranks.values())
    lengths = [len(rank.events) for rank in seen]
    # As bytes, since NumPy joins structured arrays field by field.
    events = np.frombuffer(b"".join(rank.events.tobytes() for rank in seen), NO_EVENTS.dtype)
    origin = np.repeat(np.array([rank.origin for rank in seen], np.int64), lengths)
    calls, which = _distinct(cell, events, ("operation", "site", "count", "group"))
    message = np.isin(events["kind"], (Kind.SEND, Kind.RECEIVE))
    lines = np.array([call.frame.line if call.frame else 0 for call in calls], np.int64)[which]
    second = 1e9 if is_timed(cell) else np.nan
    return pd.DataFrame(
        {
            "rank": np.repeat(np.array(list(cell.ranks), np.int64), lengths),
            "kind": _named(KIND_NAMES, events["kind"]),
            "state": _named(STATE_NAMES, events["state"]),
            "operation": _texts([call.operation.name for call in calls], which),
            "shape": _texts([call.shape for call in calls], which),
            "group": _texts([call.group.ranks for call in calls], which),
            "position": _numbers(events["seq"], events["seq"] > 0),
            "peer": _numbers(events["peer"], events["peer"] >= 0),
            "tag": _numbers(events["tag"], message & (events["tag"] != ANY)),
            "device": _numbers(events["device"], events["device"] != NOBODY),
            "file": _texts([call.frame.file if call.frame else "" for call in calls], which),
            "line": _numbers(lines, lines > 0),
            "start": (events["start"] - origin) / second,
            "end": np.where(is_over(events["state"]) & (events["end"] > 0), (events["end"] - origin) / second, np.nan),
        }
    )


def shapes_frame(evidence: Evidence) -> pd.DataFrame:
    """One row per collective, by group and position, and one column for each set of ranks that agree throughout."""
    cell = evidence.cell
    parts: dict[int, dict[Hashable, pd.Series]] = {rank: {} for rank in range(cell.size)}
    names: list[str] = []
    in_order = sorted(evidence.alignments.values(), key=lambda a: (sorted(a.members), group_name(a), a.group))
    for alignment in in_order:
        name = group_name(alignment)
        names.append(name if name not in names else f"{name} #{len(names) + 1}")
        for column in columns_of(alignment):
            events = column.events
            if len(events):
                calls, which = _distinct(cell, events, ("operation", "site", "count", "peer"))
                texts = np.array([shapes(call) for call in calls], object)[which]
                series = pd.Series(texts, pd.MultiIndex.from_product([names[-1:], events["seq"].astype(np.int64)]))
                key = alignment.group, int(events["seq"][0]), hash((events["signature"].tobytes(), *texts))
                for rank in parts.keys() & column.ranks:
                    parts[rank][key] = series
    groups = ranges.alike({rank: tuple(parts[rank]) for rank in cell.ranks})
    lowest = {english.label(ranks, in_full=True): ranks[0] for ranks in groups}
    called = {heading: pd.concat(parts[rank].values()) for heading, rank in lowest.items() if parts[rank]}
    frame = pd.DataFrame(called, index=None if called else pd.MultiIndex.from_arrays([[], []]))
    return frame.reindex(columns=list(lowest)).rename_axis(["group", "position"]).sort_index()


def comms_frame(cell: Cell) -> pd.DataFrame:
    """One row per collective or message, largest total first. `attrs["caveats"]` says what the rows lack."""
    records = [
        {
            "file": row.frame.file if row.frame else None,
            "line": row.frame.line if row.frame else None,
            "code": row.frame.code.strip() if row.frame else None,
            "kind": row.kind,
            "reduction": row.reduction,
            "axes": ", ".join(row.axes),
            "shape": row.shape,
            "bytes": row.bytes,
            "calls": row.calls,
            "total": row.total,
            "waited": None if row.shares_wait else row.waited,
            "program": row.program,
            "program_waited": row.waited if row.program else None,
            "ranks": ranges.spell(row.ranks),
            "flagged": row.flagged,
            "note": row.note,
        }
        for row in comms.rows(cell)
    ]
    frame = pd.DataFrame(records, columns=list(_COMMS_TYPES), dtype=object).astype(_COMMS_TYPES)
    frame.attrs["caveats"] = list(comms.caveats(cell))
    return frame


def _distinct(cell: Cell, events: Events, fields: tuple[str, ...]) -> tuple[list[Call], np.ndarray]:
    """One call for each combination of these fields, and for each event the number of its own."""
    which, codes = pd.factorize(mix([events[name] for name in fields]))
    examples = np.zeros(len(codes), np.int64)
    examples[which] = np.arange(len(events))
    return [cell.call(NOBODY, event) for event in events[examples]], which


def _texts(texts: Sequence[str], which: np.ndarray) -> pd.Series:
    return pd.Series(np.array([text or None for text in texts], object)[which], dtype=object)


def _named(names: Mapping[int, str], values: np.ndarray) -> pd.Series:
    return _texts([names.get(value, "") for value in range(256)], values)


def _numbers(values: np.ndarray, known: np.ndarray) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values.astype(np.int64), ~known)
