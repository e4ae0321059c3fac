"""Read records straight from the changes of a rank's files. The trace's own reader would need NumPy."""

from __future__ import annotations

from collections.abc import Sequence

from allranks.trace.changes import Change
from allranks.trace.records import FIELDS, OFFSET, RECORD, RINGS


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
