"""Keep a running rank's stored files up to date by writing only what has changed.

This is the one writer that needs more than `Storage` offers, and so it serves only local and shared folders.
"""

from __future__ import annotations

import errno
from collections.abc import Iterable
from typing import BinaryIO

from allranks.trace import checksums, records
from allranks.trace.changes import Change
from allranks.trace.storage.interface import Location
from allranks.trace.storage.local import LocalStorage


class InPlaceWriter:
    """Writes a rank's files and their checksums into its `folder`, from the first change on.

    Each file is written and closed at once. On NFS and Lustre, other hosts would not see writes to a memory map.
    """

    def __init__(self, folder: Location) -> None:
        if not isinstance(folder.storage, LocalStorage):
            raise OSError(errno.ENOTSUP, "its files cannot be changed in place", str(folder))
        self._folder, self._storage = folder, folder.storage
        self._sums = checksums.Sums()
        self._created: set[str] = set()

    def apply(self, changes: Iterable[Change]) -> None:
        """Write the changes. After an error this writer is of no further use."""
        by_file: dict[str, list[Change]] = {}
        for change in changes:
            by_file.setdefault(change.file, []).append(self._sums.add(change))
        sums_change = not by_file.keys() <= {records.CLOCK, records.TIMING}
        if sums_change:
            with self._open(checksums.CHECKSUMS) as file:
                file.write(checksums.WRITING)
        for name, parts in by_file.items():
            with self._open(name) as file:
                for part in parts:
                    file.seek(part.offset)
                    file.write(part.data)
        if sums_change:
            with self._open(checksums.CHECKSUMS) as file:
                file.write(checksums.WRITING + self._sums.encode())
                file.truncate()
                file.seek(0)
                file.write(checksums.WRITTEN)

    def _open(self, name: str) -> BinaryIO:
        """Open a file. One that someone has removed is not made again, since it would lack its beginning."""
        is_new = name not in self._created
        self._created.add(name)
        return self._storage.open_in_place((self._folder / name).key, may_create=is_new)
