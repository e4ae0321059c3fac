"""Pick entries out of the changes of a rank's journals. The trace's own reader would decode all, and need NumPy."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry
from allranks.trace.records import STATUS, TABLES
from allranks.verbose import tolerate

T = TypeVar("T", bound=Entry)


def entries_in(changes: Sequence[Change], *kinds: type[T]) -> Iterator[T]:
    """Yield the new entries of these kinds, in the order of each journal."""
    for kind, line in lines_in(changes, *kinds):
        with tolerate("read an entry", ValueError):
            yield _decode(line, kind)


def has_entry(changes: Sequence[Change], *kinds: type[Entry]) -> bool:
    return any(lines_in(changes, *kinds))


def lines_in(changes: Sequence[Change], *kinds: type[T]) -> Iterator[tuple[type[T], bytes]]:
    """Yield the kind and the line of each new entry of these kinds."""
    by_start = {b'{"entry":"%s"' % str(kind.__struct_config__.tag).encode(): kind for kind in kinds}
    for change in changes:
        if change.file not in (STATUS, TABLES):
            continue
        starts = [start for start in by_start if start in change.data]
        if not starts:
            continue
        for line in change.data.splitlines():
            for start in starts:
                if line.startswith(start):
                    yield by_start[start], line


def _decode(line: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(line, type=kind)
    except msgspec.DecodeError:  # the faster decoder refuses the lone surrogates that users' text may hold
        return msgspec.convert(json.loads(line), kind, str_keys=True)
