"""Read one rank's stored files, and check what is read against their checksums."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

from allranks.trace.checksums import CHECKSUMS, Checker, is_checked_clock
from allranks.trace.disk import Disk
from allranks.trace.records import CLOCK, HEADER_SIZE, RINGS, STATUS, TABLES
from allranks.trace.rings import RingReader

_FILES = (CLOCK, STATUS, *RINGS, TABLES)


class RankFolder:
    """A file that fails its checksums reads as empty. Anything in the folder that is not a trace's is ignored."""

    def __init__(self, disk: Disk, path: str) -> None:
        self._disk, self._path = disk, path
        self.checker = Checker(lambda: disk.read_if_present(self.path(CHECKSUMS)))
        self.sizes = disk.retry(self._list)  # after the checksums, so that it has every file which they name
        self._short: set[str] = set()
        for name, stored in self.checker.files.items():
            # A listing may come from a cache, so the file itself has the last word.
            if self.sizes.get(name, 0) < stored.length and disk.size(self.path(name)) < stored.length:
                self._short.add(name)
                self.checker.suspect(name)
            elif name in RINGS and self.sizes.get(name, 0) > stored.length:
                self.checker.suspect(name)

    def require_checksums(self) -> None:
        """For a trace in which other ranks have them, so that it is no earlier release's."""
        if self.sizes and not self.checker.has_sums:
            self._short.add(CHECKSUMS)
            self.checker.suspect(CHECKSUMS)

    def path(self, name: str) -> str:
        return f"{self._path}/{name}"

    def read(self, name: str) -> bytes:
        return self._disk.read_all(self.path(name)) if name in self.sizes else b""

    def journal(self, name: str) -> bytes:
        return self.checker.journal(name, self.read(name))

    def clock(self) -> bytes:
        text = self.read(CLOCK)
        if self.checker.has_sums and not is_checked_clock(text):
            text = self.read(CLOCK)  # it changes without the checksums, and may have done so under our eyes
            if not is_checked_clock(text):
                self.checker.suspect(CLOCK)
        return text

    def rings(self) -> Iterator[tuple[str, RingReader]]:
        """One at a time, so that a ring's records are read right after its header, and with the same `open`."""
        for name in RINGS:
            if name in self.sizes:
                read = functools.partial(self._disk.read, self.path(name))
                size = functools.partial(self._disk.size, self.path(name))
                ring = RingReader(functools.partial(self.checker.ring, name, read), size)
                ring.torn |= not ring.count and self.sizes[name] > HEADER_SIZE  # it has records, but no count
                yield name, ring

    def damaged_files(self) -> dict[str, str]:
        """What is wrong with each file that has failed its checksums, by its name."""
        fates = dict.fromkeys(sorted(self.checker.damaged), "is damaged")
        return fates | dict.fromkeys(fates.keys() & self._short, "is missing or cut short")

    def unreadable_files(self) -> dict[str, str]:
        errors = {name: self._disk.failures.get(self.path(name)) for name in self.sizes}
        return {name: f"could not be read: {error.strerror}" for name, error in errors.items() if error}

    def _list(self) -> dict[str, int]:
        with os.scandir(self._path) as files:
            return {file.name: file.stat().st_size for file in files if file.name in _FILES and file.is_file()}
