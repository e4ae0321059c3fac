"""The grammar of messages: plurals, verbs that agree with their ranks, lists, sizes and tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from allranks.ranges import spell

_MOST_LISTED = 32  # ranks or ranges; a column of a large mesh would fill the screen
_UNITS = ("kB", "MB", "GB", "TB", "PB")


def label(ranks: Iterable[int], noun: str = "rank", *, in_full: bool = False) -> str:
    """Write ranks with their noun: `rank 0`, `ranks 1-2`, or for a very long list `64 ranks (0,2,4,6,...,126)`.

    With `in_full`, no list is shortened.
    """
    members = set(ranks)
    if len(members) != 1:
        noun += "s"
    parts = spell(members).split(",")
    if in_full or len(parts) <= _MOST_LISTED:
        return f"{noun} {','.join(parts)}"
    return f"{len(members):,} {noun} ({','.join(parts[:4])},...,{parts[-1]})"


def subject(ranks: Iterable[int], singular: str, plural: str) -> str:
    """Write a label and the verb that agrees with it: `rank 0 waits`, `ranks 1-2 wait`."""
    members = set(ranks)
    if len(members) == 1:
        return f"{label(members)} {singular}"
    return f"{label(members)} {plural}"


def listed(names: Sequence[str], most: int = 5) -> str:
    """Write up to `most` names with commas, and count the rest: `a, b and 3 more`."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def counted(number: int, noun: str) -> str:
    """Write a number with its noun: `1 rank`, `2,048 ranks`."""
    if number != 1:
        noun += "s"
    return f"{number:,} {noun}"


def size_text(size: int | None) -> str:
    """Write bytes as `512 B` or `4.2 MB`, in powers of 1,000. An unknown size gives nothing."""
    if size is None:
        return ""
    if size < 1000:
        return f"{size} B"
    power = 1
    while power < len(_UNITS) and size >= 999.95 * 1000**power:  # which would be rounded to 1,000.0
        power += 1
    return f"{size / 1000**power:,.1f} {_UNITS[power - 1]}"


def joined(separator: str, parts: Iterable[str]) -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def in_columns(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows in indented columns. A column that is empty throughout takes no room."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        cells = [f"  {text.ljust(width)}" for text, width in zip(row, widths) if width]
        lines.append("".join(cells).rstrip())
    return "\n".join(lines)
