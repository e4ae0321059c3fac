"""Pick entries out of the changes of a rank's journals. The trace's own reader would decode all, and need NumPy."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry
from allranks.trace.json_text import from_json
from allranks.trace.records import STATUS, TABLES
from allranks.verbose import tolerate

T = TypeVar("T", bound=Entry)

_LINE = re.compile(rb'^\{"entry":"([^"\n]*)".*', re.MULTILINE)


class _WithId(msgspec.Struct):
    id: int


def entries_in(changes: Sequence[Change], *kinds: type[T]) -> Iterator[T]:
    """Yield the new entries of these kinds, in the order of each journal."""
    for kind, line in _lines_in(changes, *kinds):
        with tolerate("read an entry", ValueError):
            yield from_json(line, kind)


def entries_with_ids(changes: Sequence[Change], *kinds: type[T]) -> Iterator[tuple[int, T]]:
    """The same for entries of the tables, each after the id by which records refer to it."""
    for kind, line in _lines_in(changes, *kinds):
        with tolerate("read an entry of the tables", ValueError):
            yield from_json(line, _WithId).id, from_json(line, kind)


def has_entry(changes: Sequence[Change], *kinds: type[Entry]) -> bool:
    return any(_lines_in(changes, *kinds))


def _lines_in(changes: Sequence[Change], *kinds: type[T]) -> Iterator[tuple[type[T], bytes]]:
    """Yield the kind and the line of each new entry of these kinds."""
    by_tag = {str(kind.__struct_config__.tag).encode(): kind for kind in kinds}
    for change in changes:
        if change.file not in (STATUS, TABLES):
            continue
        for tag, line in _tagged_lines(change.data):
            if tag in by_tag:
                yield by_tag[tag], line[0]


@functools.lru_cache(maxsize=2)
def _tagged_lines(data: bytes) -> list[tuple[bytes, re.Match[bytes]]]:
    """Find the lines once. A dozen readers look into the same changes, and a model's digests take megabytes."""
    return [(line[1], line) for line in _LINE.finditer(data)]
