"""Quote the lines of a log."""

from __future__ import annotations

from collections.abc import Iterable

from allranks.trace.logged import Log, LoggedFailure, Quote

_MAX_LINES_QUOTED = 12
_QUOTED_END = 200  # characters from each end of a long line


def quote_failure(log: Log, failure: LoggedFailure) -> str:
    lines = set(failure.lines)
    if failure.frame_line:
        lines.add(failure.frame_line)
    return quote_lines(log, [(line.file, line.number, line.whole) for line in sorted(lines)])


def quote_lines(log: Log, quotes: Iterable[Quote]) -> str:
    """Show lines of the log, each with its number."""
    rows = []
    for file, number, text in list(quotes)[:_MAX_LINES_QUOTED]:
        where = f"line {number}"
        if len(log.files) > 1:
            where = f"{log.files[file].name}, {where}"
        if len(text) > 2 * _QUOTED_END:
            text = f"{text[:_QUOTED_END]} ... {text[-_QUOTED_END:]}"
        rows.append(f"  {where} | {text.strip()}")
    return "\n".join(rows)
