"""Read entries and records straight from the changes of a rank's files. The trace's own reader would need NumPy."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from allranks.trace.changes import Change
from allranks.trace.entries.base import Entry
from allranks.trace.records import FIELDS, OFFSET, RECORD, RINGS
from allranks.verbose import tolerate

T = TypeVar("T", bound=Entry)


def entries_in(changes: Sequence[Change], kind: type[T]) -> Iterator[T]:
    """The new entries of one kind, from either journal."""
    start = b'{"entry":"%s"' % str(kind.__struct_config__.tag).encode()
    for change in changes:
        if change.file in RINGS or start not in change.data:
            continue
        for line in change.data.splitlines():
            if line.startswith(start):
                with tolerate("read an entry", ValueError):
                    yield _decode(line, kind)


def _decode(line: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(line, type=kind)
    except msgspec.DecodeError:  # the faster decoder refuses the lone surrogates that users' text may hold
        return msgspec.convert(json.loads(line), kind, str_keys=True)


class WrittenRecords:
    """The records that are new in some rings, or have changed. There may be tens of thousands."""

    def __init__(self, changes: Sequence[Change], rings: Sequence[str] = RINGS) -> None:
        self._data = b"".join(change.data for change in changes if change.file in rings and change.offset > 0)

    def column(self, name: str) -> list[int]:
        """One field of all of them."""
        words = memoryview(self._data).cast(FIELDS[name])  # type: ignore[call-overload]
        return list(words[OFFSET[name] // words.itemsize :: RECORD.size // words.itemsize].tolist())

    def at(self, row: int) -> dict[str, int]:
        """All fields of one of them."""
        return dict(zip(FIELDS, RECORD.unpack_from(self._data, row * RECORD.size)))
