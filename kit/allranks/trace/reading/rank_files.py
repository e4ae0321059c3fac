"""What a reader needs of one rank's stored files. `checked_files` reads plain ones, and `snapshot_files` the others."""

from __future__ import annotations

import abc
from collections.abc import Iterator

from allranks.trace.layout import SNAPSHOT
from allranks.trace.reading.retries import RetryingReader
from allranks.trace.reading.rings import RingReader
from allranks.trace.records import CLOCK, RINGS, STATUS, TABLES, TIMING
from allranks.trace.snapshots import Schedule
from allranks.trace.storage.interface import Location

FILES = (CLOCK, STATUS, *RINGS, TABLES, TIMING)
CUT_SHORT, DAMAGED = "is missing or cut short", "is damaged"


class RankFiles(abc.ABC):
    """The files of the rank whose folder is given. One that is damaged or cannot be read looks empty."""

    def __init__(self, reader: RetryingReader, folder: Location) -> None:
        self._reader, self._folder = reader, folder
        self.sizes: dict[str, int] = {}  # by name
        self.schedule: Schedule | None = None

    @property
    @abc.abstractmethod
    def has_sums(self) -> bool:
        """Whether what is read now is checked against checksums."""

    @property
    @abc.abstractmethod
    def is_checked(self) -> bool:
        """Whether its writer keeps checksums, which earlier releases did not."""

    @abc.abstractmethod
    def require_checksums(self) -> None:
        """Take a lack of checksums for damage. This is for a trace in which other ranks have them."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes:
        """A whole file, perhaps unchecked. Empty if the rank has none of that name."""

    def journal(self, name: str) -> bytes:
        return self.read(name)

    def clock(self) -> bytes:
        return self.read(CLOCK)

    def ring_sizes(self) -> list[int]:
        return [self.sizes[name] for name in RINGS if name in self.sizes]

    @abc.abstractmethod
    def rings(self) -> Iterator[tuple[str, RingReader]]:
        """Yield each ring that the rank has, with its name."""

    @abc.abstractmethod
    def damaged_files(self) -> dict[str, str]:
        """What is wrong with each file that has failed its checksums, by its name."""

    def skipped_files(self) -> dict[str, str]:
        """What is wrong with each file in whose place an older one was read, by its name."""
        return {}

    def unreadable_files(self) -> dict[str, str]:
        """Why each file that could not be read could not, by its name."""
        fates = {}
        for name in (*self.sizes, SNAPSHOT):
            if error := self._reader.failures.get(self._folder / name):
                fates[name] = f"could not be read: {error.strerror}"
        return fates
