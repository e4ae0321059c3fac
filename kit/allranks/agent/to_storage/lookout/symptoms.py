"""Find what one rank's trace shows by itself, without a comparison."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from allranks.agent.entries import entries_in, has_entry
from allranks.agent.to_storage.lookout.written import WrittenRecords
from allranks.trace.changes import Change
from allranks.trace.entries.cells import Return
from allranks.trace.entries.nans import NanResult
from allranks.trace.records import Flag
from allranks.trace.tables import Misuse

ERROR, NAN, MISUSE, CHANGED_BUFFER, OPEN_REQUEST = "error", "nan", "misuse", "changed buffer", "open request"


class Symptoms:
    """Reads them from the changes of the rank's files, each as one of the words above."""

    def __init__(self) -> None:
        self._nan_results: set[tuple[int, str]] = set()  # the site and path of each that has not recovered

    def at_end(self, *, has_open_requests: bool) -> Iterator[str]:
        """Those that count only once the rank is about to end."""
        if self._nan_results:  # however briefly
            yield NAN
        if has_open_requests:
            yield OPEN_REQUEST

    def read(self, changes: Sequence[Change]) -> Iterator[str]:
        for result in entries_in(changes, NanResult):
            if result.has_recovered:
                self._nan_results.discard((result.site, result.path))
                continue
            self._nan_results.add((result.site, result.path))
            if result.stays:
                yield NAN
        for returned in entries_in(changes, Return):
            if returned.error and returned.error.type != KeyboardInterrupt.__name__:
                yield ERROR
        if has_entry(changes, Misuse):
            yield MISUSE
        if any(flags & Flag.CHANGED for flags in set(WrittenRecords(changes, rings=["mpi.ring"]).column("flags"))):
            yield CHANGED_BUFFER
