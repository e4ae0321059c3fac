"""A shortcut for ranks on one host: those that arrive together and agree need no round trip to the arbiter.

Each rank posts its vote in a shared file, and waits a moment. The last to arrive tells all to go. Anything else is the
arbiter's to decide, so the others then withdraw their votes and ask there. Both steps are taken under one lock, so
either all members go, or none.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import struct
import weakref
from collections.abc import Iterable, Iterator
from time import perf_counter, sleep

from allranks.guard.protocol import Ballot, ValueDigests
from allranks.trace.writing.live import anonymous_file

_POST = struct.Struct("<BIQQQQQ")  # a state, the `Ballot` and the `ValueDigests`
_CLOSED_CELL = struct.Struct("<I")
_SLOT_SIZE = 64  # a cache line for each rank's post, after one for the closed cell
_GO, _WAITING, _WITHDRAWN = range(3)
_WAIT_SECONDS = 0.001
_POLL_SECONDS = 20e-6  # a rank that spins instead, even if it yields, slows the one that it waits for


@contextlib.contextmanager
def new_board(ranks: int) -> Iterator[str]:
    """Create a board, and yield the path under which the processes of this host can open it."""
    fd = anonymous_file()
    try:
        os.ftruncate(fd, _slot_of(ranks))
        yield f"/proc/{os.getpid()}/fd/{fd}"
    finally:
        os.close(fd)


class Board:
    """One rank's view of the shared file."""

    def __init__(self, path: str, rank: int = 0) -> None:
        self._fd = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._fd).atexit = False  # an exit hook may still vote
        self._memory = mmap.mmap(self._fd, 0)
        self._slot = _slot_of(rank)

    def agree(self, members: Iterable[int], ballot: Ballot, values: ValueDigests) -> bool:
        """Post a vote, and return whether all members go. If not, each of them must ask the arbiter."""
        memory, slot = self._memory, self._slot
        waiting, withdrawn = _POST.pack(_WAITING, *ballot, *values), _POST.pack(_WITHDRAWN, *ballot, *values)
        slots = [_slot_of(rank) for rank in members]
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)  # inside the try, since an interrupt may come just after it
            memory[slot : slot + _POST.size] = waiting
            posted = {memory[each : each + _POST.size] for each in slots}
            if withdrawn in posted or ballot[0] <= _CLOSED_CELL.unpack_from(memory)[0]:
                memory[slot] = _WITHDRAWN
                return False
            if posted == {waiting}:
                for each in slots:
                    memory[each] = _GO
                return True
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)
        return self._wait()

    def close_cell(self, cell: int) -> None:
        """Leave all later votes of a cell to the arbiter. This takes no lock, which a frozen rank might hold."""
        _CLOSED_CELL.pack_into(self._memory, 0, cell)

    def _wait(self) -> bool:
        memory, slot = self._memory, self._slot
        deadline = perf_counter() + _WAIT_SECONDS
        try:
            while memory[slot] == _WAITING and perf_counter() < deadline:
                sleep(_POLL_SECONDS)
        finally:
            if memory[slot] == _WAITING:
                self._withdraw()
        return memory[slot] == _GO

    def _withdraw(self) -> None:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
            if self._memory[self._slot] == _WAITING:  # unless the last member has come meanwhile
                self._memory[self._slot] = _WITHDRAWN
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)


def _slot_of(rank: int) -> int:
    return _SLOT_SIZE * (rank + 1)
