"""A shortcut for ranks on one host: those that arrive together and agree need no round trip to the arbiter.

Each rank posts its vote in a shared file, and waits a moment. The last to arrive tells all to go. Anything else is the
arbiter's to decide, so the others then withdraw their votes and ask there. Both steps are taken under one lock, so
either all members go, or none.

A rank waits on a pipe, through which the last one wakes it. A sleep would overshoot by as much as a small collective
takes, and a rank that spins, even if it yields, slows the one that it waits for.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import struct
import weakref
from collections.abc import Iterator
from fcntl import LOCK_EX, LOCK_UN, lockf

from allranks.guard.protocol import Ballot, ValueDigests, values_differ
from allranks.trace.writing.live import anonymous_file
from allranks.verbose import tolerate

_POST = struct.Struct("<BIQQQQQ")  # a state, the `Ballot` and the `ValueDigests`
_VALUES = struct.Struct("<QQ")
_BALLOT = slice(1, _POST.size - _VALUES.size)
_PIPE = struct.Struct("<I")  # follows the post: the descriptor of the rank's pipe, in the process that made the board
_CLOSED_CELL = struct.Struct("<I")
_SLOT_SIZE = 64  # a cache line for each rank's post, after one for the closed cell
_GO, _WAITING, _WITHDRAWN = range(3)
_WAIT_MILLISECONDS = 1


@contextlib.contextmanager
def new_board(ranks: int) -> Iterator[str]:
    """Create a board, and yield the path under which the processes of this host can open it."""
    with contextlib.ExitStack() as cleanup:
        fd = anonymous_file()
        cleanup.callback(os.close, fd)
        os.ftruncate(fd, _slot_of(ranks))
        for rank in range(ranks):
            reader, writer = os.pipe()
            os.close(writer)  # whoever opens the other end by its path gets both
            cleanup.callback(os.close, reader)
            os.pwrite(fd, _PIPE.pack(reader), _slot_of(rank) + _POST.size)
        yield f"/proc/{os.getpid()}/fd/{fd}"


class Board:
    """One rank's view of the shared file."""

    def __init__(self, path: str, rank: int = 0) -> None:
        self._fd = self._open(path)
        self._folder = os.path.dirname(path)
        self._memory = mmap.mmap(self._fd, 0)
        self._slot = _slot_of(rank)
        self._peers: dict[frozenset[int], list[int]] = {}  # the slots of a group's other members
        self._pipes: dict[int, int] = {}  # by slot
        self._poller = select.poll()

    def _open(self, path: str) -> int:
        fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        weakref.finalize(self, os.close, fd).atexit = False  # an exit hook may still vote
        return fd

    def agree(self, members: frozenset[int], ballot: Ballot, values: ValueDigests) -> bool:
        """Post a vote, and return whether all members go. If not, each of them must ask the arbiter."""
        memory, slot = self._memory, self._slot
        if members not in self._peers and not self._join(members):
            return False
        peers = self._peers[members]
        post = _POST.pack(_WAITING, *ballot, *values)
        try:
            lockf(self._fd, LOCK_EX)  # inside the try, since an interrupt may come just after it
            memory[slot : slot + _POST.size] = post
            state = _WITHDRAWN
            if ballot[0] > _CLOSED_CELL.unpack_from(memory)[0]:
                state = self._judge(post, peers)
            memory[slot] = state
            if state == _GO:
                for peer in peers:
                    memory[peer] = _GO
        finally:
            lockf(self._fd, LOCK_UN)
        if state == _WAITING:
            return self._wait()
        if state == _WITHDRAWN:
            return False
        for peer in peers:
            os.write(self._pipes[peer], b".")
        return True

    def close_cell(self, cell: int) -> None:
        """Leave all later votes of a cell to the arbiter. This takes no lock, which a frozen rank might hold."""
        _CLOSED_CELL.pack_into(self._memory, 0, cell)

    def _join(self, members: frozenset[int]) -> bool:
        """Open the pipes of a group's members, and return whether that worked."""
        slots = [_slot_of(rank) for rank in members]
        if self._slot not in slots or min(members) < 0 or max(slots) >= len(self._memory):
            return False  # a barrier's members are whatever the program says
        with tolerate("open the pipes of the board", OSError):
            for slot in slots - self._pipes.keys():
                [fd] = _PIPE.unpack_from(self._memory, slot + _POST.size)
                self._pipes[slot] = self._open(f"{self._folder}/{fd}")
            self._poller.register(self._pipes[self._slot], select.POLLIN)
            self._peers[members] = [slot for slot in slots if slot != self._slot]
        return members in self._peers

    def _judge(self, post: bytes, peers: list[int]) -> int:
        """What becomes of a new post, given those of the other members."""
        state, other_values = _GO, []
        for peer in peers:
            other = self._memory[peer : peer + _POST.size]
            if other == post:
                continue
            if other[_BALLOT] != post[_BALLOT]:
                state = _WAITING
            elif other[0] == _WAITING:
                other_values.append(_VALUES.unpack_from(other, _BALLOT.stop))
            else:
                return _WITHDRAWN
        if other_values and values_differ([_VALUES.unpack_from(post, _BALLOT.stop), *other_values]):
            return _WITHDRAWN
        return state

    def _wait(self) -> bool:
        memory, slot = self._memory, self._slot
        try:
            while self._poller.poll(_WAIT_MILLISECONDS):
                os.read(self._pipes[slot], select.PIPE_BUF)
                if memory[slot] == _GO:  # or else the byte came too late for an earlier wait
                    return True
        finally:
            if memory[slot] == _WAITING:
                self._withdraw()
        return memory[slot] == _GO

    def _withdraw(self) -> None:
        try:
            lockf(self._fd, LOCK_EX)
            if self._memory[self._slot] == _WAITING:  # unless the last member has come meanwhile
                self._memory[self._slot] = _WITHDRAWN
        finally:
            lockf(self._fd, LOCK_UN)


def _slot_of(rank: int) -> int:
    return _SLOT_SIZE * (rank + 1)
