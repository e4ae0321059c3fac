"""A cell as pandas tables."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from allranks import english, ranges
from allranks.diagnosis.delays.table import Delays
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.pairing.alignment import Alignment
from allranks.diagnosis.traffic import comms
from allranks.diagnosis.traffic.comms import CommsRow
from allranks.trace.cell import NO_EVENTS, Call, Cell, Events
from allranks.trace.entries.base import Frame
from allranks.trace.records import ANY, KIND_NAMES, NOBODY, STATE_NAMES, Kind
from allranks.views.columns import columns_of, group_name, mix, shapes
from allranks.views.spans import is_over, is_timed

_COMMS_TYPES = {
    "file": "object", "line": "Int64", "code": "object", "kind": "object", "reduction": "object", "axes": "object",
    "shape": "object", "bytes": "Int64", "calls": "int64", "total": "Int64", "waited": "float64", "program": "object",
    "program_waited": "float64", "ranks": "object", "flagged": "bool", "note": "object",
}  # fmt: skip
_DELAYS_TYPES = {"rank": "int64", "seconds": "float64", "share": "float64", "reason": "object", "site": "object"}
_NO_FRAME = Frame("", 0)


def events_frame(cell: Cell) -> pd.DataFrame:
    """Make one row per record. Times are seconds since the rank began the cell; what does not apply is missing."""
    lengths, origins, buffers = [], [], []
    for seen in cell.ranks.values():
        lengths.append(len(seen.events))
        origins.append(seen.origin)
        buffers.append(seen.events.tobytes())  # NumPy would join structured arrays field by field
    events = np.frombuffer(b"".join(buffers), NO_EVENTS.dtype)
    origin = np.repeat(np.array(origins, np.int64), lengths)
    calls, which = _distinct(cell, events, ("operation", "site", "count", "group"))
    frames = [call.frame or _NO_FRAME for call in calls]
    message = np.isin(events["kind"], (Kind.SEND, Kind.RECEIVE))
    lines = np.array([frame.line for frame in frames], np.int64)[which]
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
            "device": _numbers(events["device"], events["kind"] == Kind.MARK),
            "file": _texts([frame.file for frame in frames], which),
            "line": _numbers(lines, lines > 0),
            "start": (events["start"] - origin) / second,
            "end": np.where(is_over(events["state"]) & (events["end"] > 0), (events["end"] - origin) / second, np.nan),
        }
    )


def shapes_frame(evidence: Evidence) -> pd.DataFrame:
    """Make one row per collective, by group and position, and a column for each set of ranks that agree throughout."""
    cell = evidence.cell
    parts: dict[int, dict[Hashable, pd.Series]] = {rank: {} for rank in range(cell.size)}
    for name, alignment in _named_groups(evidence).items():
        for column in columns_of(alignment):
            events = column.events
            if not len(events):
                continue
            calls, which = _distinct(cell, events, ("operation", "site", "count", "peer"))
            texts = np.array([shapes(call) for call in calls], object)[which]
            index = pd.MultiIndex.from_product([[name], events["seq"].astype(np.int64)])
            series = pd.Series(texts, index)
            content = hash((events["signature"].tobytes(), *texts))
            for rank in parts.keys() & column.ranks:
                parts[rank][alignment.group, int(events["seq"][0]), content] = series

    headings = []
    columns = {}
    for ranks in ranges.alike({rank: tuple(parts[rank]) for rank in cell.ranks}):
        heading = english.label(ranks, in_full=True)
        headings.append(heading)
        if parts[ranks[0]]:
            columns[heading] = pd.concat(parts[ranks[0]].values())
    frame = pd.DataFrame(columns) if columns else pd.DataFrame({}, index=pd.MultiIndex.from_arrays([[], []]))
    return frame.reindex(columns=headings).rename_axis(["group", "position"]).sort_index()


def _named_groups(evidence: Evidence) -> dict[str, Alignment]:
    """Return each group's alignment by a name of its own, in the order of their members."""

    def order(alignment: Alignment) -> tuple[object, ...]:
        return sorted(alignment.members), group_name(alignment), alignment.group

    named: dict[str, Alignment] = {}
    for alignment in sorted(evidence.alignments.values(), key=order):
        name = group_name(alignment)
        if name in named:
            name += f" #{len(named) + 1}"
        named[name] = alignment
    return named


def comms_frame(cell: Cell) -> pd.DataFrame:
    """Make one row per collective or message, largest total first. `attrs["caveats"]` says what the rows lack."""
    records = [_comms_record(row) for row in comms.rows(cell)]
    frame = pd.DataFrame(records, columns=list(_COMMS_TYPES), dtype=object).astype(_COMMS_TYPES)
    frame.attrs["caveats"] = list(comms.caveats(cell))
    return frame


def delays_frame(delays: Delays) -> pd.DataFrame:
    """Make one row per rank and line, largest first. `attrs["caveats"]` says what was not measured."""
    records = []
    for row in delays.rows():
        site = str(row.frame) if row.frame else None
        records.append([row.rank, row.seconds, row.share, str(row.reason), site])
    frame = pd.DataFrame(records, columns=list(_DELAYS_TYPES), dtype=object).astype(_DELAYS_TYPES)
    frame.attrs["caveats"] = list(delays.unmeasured)
    return frame


def _comms_record(row: CommsRow) -> dict[str, object]:
    record: dict[str, object] = dict.fromkeys(_COMMS_TYPES)
    record.update(
        kind=row.kind,
        reduction=row.reduction,
        axes=", ".join(row.axes),
        shape=row.shape,
        bytes=row.bytes,
        calls=row.calls,
        total=row.total,
        program=row.program,
        ranks=ranges.spell(row.ranks),
        flagged=row.flagged,
        note=row.note,
    )
    if row.frame:
        record.update(file=row.frame.file, line=row.frame.line, code=row.frame.code.strip())
    if not row.shares_wait:
        record["waited"] = row.waited
    if row.program:
        record["program_waited"] = row.waited
    return record


def _distinct(cell: Cell, events: Events, fields: tuple[str, ...]) -> tuple[list[Call], np.ndarray]:
    """Return one call for each combination of these fields, and for each event the number of its own."""
    which, codes = pd.factorize(mix([events[name] for name in fields]))
    examples = np.zeros(len(codes), np.int64)
    examples[which] = np.arange(len(events))
    return [cell.call(NOBODY, event) for event in events[examples]], which


def _texts(texts: Sequence[str], which: np.ndarray) -> pd.Series:
    """Make a column whose rows are the texts that `which` picks. An empty text is missing."""
    return pd.Series(np.array([text or None for text in texts], object)[which], dtype=object)


def _named(names: Mapping[int, str], values: np.ndarray) -> pd.Series:
    return _texts([names.get(value, "") for value in range(256)], values)


def _numbers(values: np.ndarray, known: np.ndarray) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values.astype(np.int64), ~known)
