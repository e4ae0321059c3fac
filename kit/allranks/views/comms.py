"""What a cell communicated, as a table for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from allranks.diagnosis.traffic import comms
from allranks.diagnosis.traffic.comms import CommsRow
from allranks.english import label
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame
from allranks.trace.shapes import brief

_COLUMNS = ("line", "code", "kind", "axes", "shape", "bytes", "calls", "total", "waited", "ranks", "note")
_CODE_WIDTH = 48
_UNITS = ("kB", "MB", "GB", "TB", "PB")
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
    rows = comms.rows(cell)
    texts = [_texts(cell, row) for row in rows]
    header = [column for column in _COLUMNS if any(text[column] for text in texts)]
    return CommsTable(
        header=header,
        rows=[[text[column] for column in header] for text in texts],
        marked={index for index, row in enumerate(rows) if row.flagged},
        frames=[row.frame for row in rows],
        caption=" ".join(_caption(cell, rows)),
    )


def size_text(size: int) -> str:
    """Such as `512 B` or `4.2 MB`, in powers of 1,000."""
    if size < 1000:
        return f"{size} B"
    power = next((power for power in range(1, len(_UNITS)) if size < 999.95 * 1000**power), len(_UNITS))
    return f"{size / 1000**power:,.1f} {_UNITS[power - 1]}"


def _texts(cell: Cell, row: CommsRow) -> dict[str, str]:
    code = row.frame.code.strip() if row.frame else ""
    return {
        "line": str(row.frame or ""),
        "code": code if len(code) <= _CODE_WIDTH else f"{code[: _CODE_WIDTH - 3]}...",
        "kind": row.kind if row.reduction in ("", "sum") else f"{row.kind} {row.reduction}",
        "axes": ", ".join(row.axes),
        "shape": brief(row.shape),
        "bytes": "" if row.bytes is None else size_text(row.bytes),
        "calls": f"{row.calls:,}",
        "total": "" if row.total is None else size_text(row.total),
        "waited": _wait_text(row),
        "ranks": "" if len(row.ranks) == cell.size else label(row.ranks),
        "note": row.note,
    }


def _wait_text(row: CommsRow) -> str:
    if row.waited is None:
        return ""
    time = f"{row.waited:,.1f} s" if row.waited >= 1 else f"{row.waited * 1000:.1f} ms"
    return f"({time})" if row.shares_wait else time


def _caption(cell: Cell, rows: list[CommsRow]) -> Iterator[str]:
    caveats = list(comms.caveats(cell))
    if rows:
        yield from _totals(cell, rows)
    elif cell.source.shows_calls and not cell.source.shows_types:
        yield "This log lists no calls. Only the debug lines of mpi4jax do."
    elif caveats or not cell.source.shows_calls:
        yield "The trace shows no communication."
    elif cell.cut or not all(seen.ended or seen.death for seen in cell.ranks.values()):
        yield f"{cell.name or 'The cell'} communicated nothing {'before it was stopped' if cell.cut else 'so far'}."
    else:
        yield f"{cell.name or 'The cell'} communicated nothing."
    if any(row.flagged for row in rows):
        yield _ADVICE
    if any(row.shares_wait for row in rows):
        yield "A wait in brackets is that of a whole program, whose collectives share it."
    yield from caveats


def _totals(cell: Cell, rows: list[CommsRow]) -> Iterator[str]:
    totals: Counter[int] = Counter()
    for row in rows:
        totals.update(dict.fromkeys(row.ranks, row.total or 0))
    most = max(totals.values())
    busiest = [rank for rank, total in totals.items() if total == most]
    unsized = [row for row in rows if row.bytes is None and row.direction != "from"]
    if not cell.source.shows_types:
        yield "A log gives no element types, and so no sizes."
    elif unsized and not most:
        yield "The sizes of these calls are unknown."
    else:
        where = "on each rank" if len(busiest) == cell.size else f"on {label(busiest)}, and less on the others"
        yield f"{cell.name or 'The cell'} communicated {size_text(most)} {where}."
        if unsized:
            yield "Calls of unknown size are not in that total."
