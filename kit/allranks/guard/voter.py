"""The side that talks to the arbiter: a rank that votes, or the notebook that releases and closes."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable, Sequence

from allranks.guard.board import Board
from allranks.guard.protocol import NO_VALUES, REPLY, REQUEST, Answer, ValueDigests, VoteRequest
from allranks.protocol.channel import connect
from allranks.protocol.rank import Address
from allranks.verbose import logger, tolerate


class Voter:
    """One connection to the arbiter. Only one thread may wait for answers; others may announce."""

    def __init__(self, address: Address, key: str, rank: int = 0, board: str = "") -> None:
        self.board: Board | None = None
        if board:
            with tolerate("open the board of votes", OSError):
                self.board = Board(board, rank)
        self._channel = connect(address, key)
        self._socket, self._rank = self._channel.socket, rank
        self._tickets = itertools.count(1)
        self._flags = 0  # of the latest answer

    def vote(
        self,
        request: int,
        members: int,
        cell: int,
        group: int,
        seq: int,
        signature: int,
        patience: float | None = None,
        values: ValueDigests = NO_VALUES,
        on_unequal: Callable[[], None] = lambda: None,
    ) -> int:
        """Vote, and wait interruptibly for the `Answer`.

        Args:
            request: One of `VoteRequest`.
            members: How many ranks the group has.
            cell: The number of the running cell.
            group: The id of the group.
            seq: Says which vote this is, for a later decision on it.
            signature: What all members must agree on.
            patience: The seconds after which this rank asks to be released.
            values: The digests of the inputs that must be equal.
            on_unequal: Is called if those differ, before the wait goes on.
        """
        ticket = next(self._tickets)
        try:
            message = REQUEST.pack(request, self._rank, members, cell, ticket, group, seq, signature, *values)
            self._socket.sendall(message)
            while True:
                if patience is not None and not self._channel.has_data(patience):
                    self.release(self._rank, group, seq)
                    patience = None
                reply = self._socket.recv(REPLY.size, socket.MSG_WAITALL)
                if len(reply) < REPLY.size:
                    return Answer.RELEASED
                answered, answer, self._flags = REPLY.unpack(reply)
                if answered != ticket:  # it answers a wait that was interrupted
                    continue
                if answer != Answer.UNEQUAL:
                    return int(answer)
                on_unequal()
        except OSError:
            logger.debug("could not vote", exc_info=True)
            return Answer.RELEASED  # without an arbiter, the program runs as it would without us

    def union(self, members: int, cell: int, group: int, seq: int, flags: Sequence[bool]) -> list[bool] | None:
        """For each flag, whether any member has set it. None once the cell has been stopped."""
        found: list[bool] = []
        for start in range(0, len(flags), 64):
            part = flags[start : start + 64]
            bits = 0
            for index, flag in enumerate(part):
                bits |= flag << index
            if self.vote(VoteRequest.UNION, members, cell, group, seq, bits) != Answer.GO:
                return None
            found += [bool(self._flags >> index & 1) for index in range(len(part))]
        return found

    def announce_barrier(self, members: int, group: int, seq: int) -> None:
        self._tell(VoteRequest.ANNOUNCE_BARRIER, self._rank, group, seq, members=members)

    def announce_launch(self, members: int, cell: int, group: int, signature: int) -> None:
        self._tell(VoteRequest.ANNOUNCE_LAUNCH, self._rank, group, 0, members=members, cell=cell, signature=signature)

    def describe(self, signature: int, outline: int, *, is_deserialised: bool) -> None:
        self._tell(VoteRequest.OUTLINE, self._rank, outline, int(is_deserialised), signature=signature)

    def release(self, rank: int, group: int, seq: int) -> None:
        self._tell(VoteRequest.RELEASE, rank, group, seq)

    def refuse(self, rank: int, group: int, seq: int) -> None:
        self._tell(VoteRequest.REFUSE, rank, group, seq)

    def accept(self, rank: int, group: int, seq: int) -> None:
        self._tell(VoteRequest.ACCEPT, rank, group, seq)

    def close_cell(self, cell: int) -> None:
        """Refuse all open and later votes of a cell. On return, no rank will be told to go in it any more."""
        if self.board:
            self.board.close_cell(cell)
        self.vote(VoteRequest.CLOSE, 0, cell, 0, 0, 0)

    def _tell(
        self, request: int, rank: int, group: int, seq: int, *, members: int = 0, cell: int = 0, signature: int = 0
    ) -> None:
        with tolerate("reach the arbiter", OSError):
            self._socket.sendall(REQUEST.pack(request, rank, members, cell, 0, group, seq, signature, *NO_VALUES))

    def close(self) -> None:
        self._channel.hang_up()  # releases a thread that waits for an answer
        self._channel.close()
        self.board = None  # which closes it, once no thread votes there
