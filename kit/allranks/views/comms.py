"""What a cell communicated, as a table for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from allranks.diagnosis.traffic import comms
from allranks.diagnosis.traffic.comms import CommsRow
from allranks.english import label, size_text
from allranks.trace.cell import Cell
from allranks.trace.entries.base import Frame
from allranks.trace.shapes import brief
from allranks.views.text import code_of, place_of

_COLUMNS = ("line", "code", "kind", "axes", "shape", "bytes", "calls", "total", "waited", "ranks", "note")
_CODE_WIDTH = 48
_ADVICE = (
    "An all-gather rebuilds a large sharded array in full on every device. Unless you mean it to, look for a sharding "
    "that asks for that array replicated (out_shardings, in_specs, with_sharding_constraint), or for an operation "
    "along its sharded dimension."
)


@dataclass(frozen=True)
class CommsTable:
    """Plain text. It quotes the user's code, so whoever shows it must escape it."""

    header: list[str]  # without the columns that would be empty
    rows: list[list[str]]
    marked: set[int]  # the indices of the flagged rows
    frames: list[Frame | None]  # one for each row
    caption: str


def comms_table(cell: Cell) -> CommsTable:
    """Make the table that `%ranks comms` and the dashboard show."""
    rows = comms.rows(cell)
    texts = [_texts(cell, row) for row in rows]
    header = []
    for column in _COLUMNS:
        if any(text[column] for text in texts):
            header.append(column)
    table = CommsTable(header, rows=[], marked=set(), frames=[], caption=" ".join(_caption(cell, rows)))
    for index, row in enumerate(rows):
        table.rows.append([texts[index][column] for column in header])
        table.frames.append(row.frame)
        if row.flagged:
            table.marked.add(index)
    return table


def _texts(cell: Cell, row: CommsRow) -> dict[str, str]:
    """Return a row's texts by column. What goes without saying is left out: a sum, and all ranks."""
    code = code_of(row.frame)
    if len(code) > _CODE_WIDTH:
        code = f"{code[: _CODE_WIDTH - 3]}..."
    kind = row.kind
    if row.reduction not in ("", "sum"):
        kind += f" {row.reduction}"
    ranks = ""
    if len(row.ranks) != cell.size:
        ranks = label(row.ranks)
    return {
        "line": place_of(row.frame),
        "code": code,
        "kind": kind,
        "axes": ", ".join(row.axes),
        "shape": brief(row.shape),
        "bytes": size_text(row.bytes),
        "calls": f"{row.calls:,}",
        "total": size_text(row.total),
        "waited": _wait_text(row),
        "ranks": ranks,
        "note": row.note,
    }


def _wait_text(row: CommsRow) -> str:
    if row.waited is None:
        return ""
    time = f"{row.waited:,.1f} s" if row.waited >= 1 else f"{row.waited * 1000:.1f} ms"
    if row.shares_wait:
        return f"({time})"
    return time


def _caption(cell: Cell, rows: list[CommsRow]) -> Iterator[str]:
    """Yield the sentences below the table."""
    caveats = list(comms.caveats(cell))
    if rows:
        yield from _totals(cell, rows)
    else:
        yield _why_empty(cell, has_caveats=bool(caveats))
    if any(row.flagged for row in rows):
        yield _ADVICE
    if any(row.shares_wait for row in rows):
        yield "A wait in brackets is that of a whole program, whose collectives share it."
    yield from caveats


def _why_empty(cell: Cell, *, has_caveats: bool) -> str:
    if cell.source.shows_calls and not cell.source.shows_types:
        return "This log lists no calls. Only the debug lines of mpi4jax do."
    if has_caveats or not cell.source.shows_calls:
        return "The trace shows no communication."
    if cell.cut:
        return f"{_name(cell)} communicated nothing before it was stopped."
    if all(seen.ended or seen.death for seen in cell.ranks.values()):
        return f"{_name(cell)} communicated nothing."
    return f"{_name(cell)} communicated nothing so far."


def _name(cell: Cell) -> str:
    return cell.name or "The cell"


def _totals(cell: Cell, rows: list[CommsRow]) -> Iterator[str]:
    """Yield the sentences on how much the busiest ranks communicated."""
    if not cell.source.shows_types:
        yield "A log gives no element types, and so no sizes."
        return
    totals: Counter[int] = Counter()
    has_unknown_sizes = False
    for row in rows:
        totals.update(dict.fromkeys(row.ranks, row.total or 0))
        if row.bytes is None and row.direction != "from":
            has_unknown_sizes = True
    most = max(totals.values())
    if has_unknown_sizes and not most:
        yield "The sizes of these calls are unknown."
        return
    busiest = [rank for rank, total in totals.items() if total == most]
    if len(busiest) == cell.size:
        yield f"{_name(cell)} communicated {size_text(most)} on each rank."
    else:
        yield f"{_name(cell)} communicated {size_text(most)} on {label(busiest)}, and less on the others."
    if has_unknown_sizes:
        yield "Calls of unknown size are not in that total."
