"""The MPI calls that a log tells of, whatever the format of its lines.

A format fills `Calls` with one `CallHistory` per rank. `numbering` and `pairing` then work out which calls belong
together, and `events` turns them into the records of a trace.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from allranks.errors import AllranksError
from allranks.trace.logged import COLLECTIVES, LoggedCall, Quote

MAX_MPI_RANKS = 16_384  # that log their calls; other lines may name as many ranks as a trace
MAX_CALLS = 131_072  # of all ranks together


@dataclass
class CallHistory:
    """The latest calls that were logged under one rank number."""

    file: int  # the index of the file that they are in
    calls: list[LoggedCall] = field(default_factory=list)
    forgotten: int = 0  # the number of collectives that came before `calls`
    cut: bool = False  # the log begins in the middle of a call
    interleaved: bool = False  # calls overlap, or come from several files

    @property
    def shared(self) -> bool:
        """Whether several processes write under this number, as they do with sub-communicators."""
        if self.interleaved:
            return True
        return len(self.calls) >= 2 and self.calls[-2].awaits_done_line


class FailedCall(NamedTuple):
    name: str  # of the MPI function
    code: int
    line: Quote


class Calls:
    """The histories of all ranks."""

    def __init__(self) -> None:
        self.ranks: dict[int, CallHistory] = {}
        self.failures: dict[int, FailedCall] = {}  # by rank, its first
        self.records = 0  # the number read so far
        self.trimmed = False

    def history(self, rank: int, file: int) -> CallHistory:
        """Return the rank's history. A new one starts in `file`."""
        if rank >= MAX_MPI_RANKS:
            raise AllranksError(
                f"The log names rank {rank}, and at most {MAX_MPI_RANKS} ranks can be read. If that line is damaged, "
                "delete it; otherwise pass the lines of the lower ranks."
            )
        if rank not in self.ranks:
            self.ranks[rank] = CallHistory(file)
        return self.ranks[rank]

    def forget_before(self, begins: Mapping[int, float]) -> None:
        """Forget the calls before a line of each file, from which the ranks count anew."""

        def is_kept(line: Quote) -> bool:
            file, number, _ = line
            return number >= begins[file]

        self.failures = {rank: failure for rank, failure in self.failures.items() if is_kept(failure.line)}
        for rank, history in list(self.ranks.items()):
            kept = [call for call in history.calls if is_kept(call.line)]
            if not kept and rank not in self.failures:
                del self.ranks[rank]
            elif len(kept) < len(history.calls):
                self.ranks[rank] = CallHistory(history.file, kept, interleaved=history.interleaved)
            elif begins[history.file] and history.forgotten:  # of which some were the earlier attempt's
                history.forgotten, history.cut = 0, True

    def trim(self) -> None:
        """Forget the oldest calls, so that a log of any length fits in memory."""
        per_rank = MAX_CALLS // max(1, len(self.ranks))
        for history in self.ranks.values():
            if len(history.calls) > per_rank:
                history.forgotten += sum(call.signature.name in COLLECTIVES for call in history.calls[:-per_rank])
                del history.calls[:-per_rank]
                self.trimmed = True
