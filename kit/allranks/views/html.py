"""The light HTML output of a cell. It has no script and only inline styles, so it survives in an untrusted notebook."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jinja2

from allranks.diagnosis.findings import Verdict
from allranks.english import counted, label
from allranks.trace.cell import Cell
from allranks.views import palette, text

_BUDGET = 48_000  # bytes


def clipped(words: object, width: int = 400) -> str:
    """Make users' text printable, and cut it to `width` characters."""
    shown = text.printable(str(words)[: width + 1])
    if len(shown) <= width:
        return shown
    return shown[: width - 1] + "…"


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("allranks.views"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(clipped=clipped, label=label, counted=counted, worth_showing=text.frames_worth_showing)
templates.filters.update(reason_heading=text.reason_heading, reason_rows=text.reason_rows)
templates.globals.update(zip_longest=itertools.zip_longest, palette=palette)


def verdict_html(cell: Cell, verdict: Verdict) -> str:
    """Render a verdict. If it is large, it gets fewer rows and shorter texts, until it fits the budget."""
    quiet = text.quiet_line(cell, verdict)
    for most, width in ((text.MAX_ROWS, 400), (6, 160), (3, 80), (1, 40)):
        html = _render("verdict.html", verdict=verdict, quiet=quiet, most=most, width=width)
        if len(html.encode()) <= _BUDGET:
            break
    return html


def table_html(header: Sequence[str], rows: Sequence[Sequence[str]], marked: Collection[int] = ()) -> str:
    """Render a table within the budget. `marked` are the numbers of the rows to highlight."""
    marked = frozenset(marked)
    for most, width in ((100, 400), (50, 160), (25, 80), (8, 40)):
        shown = [(rows[number], number in marked) for number in rows_to_keep(len(rows), marked, most)]
        html = _render("table.html", header=header, rows=shown, total=len(rows), columns=min(most, 24), width=width)
        if len(html.encode()) <= _BUDGET:
            break
    return html


def rows_to_keep(count: int, marked: Collection[int], most: int) -> list[int]:
    """Choose at most `most` of `count` rows, and return their numbers in order. Marked rows are left out last."""
    by_interest = sorted(range(count), key=lambda number: number not in marked)
    return sorted(by_interest[:most])


def _render(template: str, **values: Any) -> str:
    return templates.get_template(template).render(values)
