"""The open votes of all ranks, and the rules by which they are answered.

All members of a group go when they have asked for the same thing. Otherwise they stay held until the diagnosis lets one
through, refuses it, or accepts values that differ only by rounding.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from allranks.guard.protocol import Answer, VoteRequest, values_differ


class Reply(Protocol):
    def __call__(self, ticket: int, answer: int, flags: int = 0, /) -> None: ...


@dataclass(slots=True)
class Vote:
    seq: int
    signature: int
    values: list[int]
    ticket: int
    reply: Reply | None  # None once the rank no longer waits

    def answer(self, answer: int, flags: int = 0) -> None:
        if self.reply:
            self.reply(self.ticket, answer, flags)

    def is_waited_on(self, seq: int) -> bool:
        return self.seq == seq and self.reply is not None


class Outlines:
    """Knows which signatures stand for one program, on GPUs where some ranks compile it and others deserialise it.

    A deserialised executable has no lowered program, and so another signature. Only its outline can be compared.
    """

    def __init__(self) -> None:
        self._outlines: dict[int, int] = {}  # by signature
        self._deserialised: set[int] = set()

    def add(self, signature: int, outline: int, *, is_deserialised: bool) -> None:
        self._outlines[signature] = outline
        if is_deserialised:
            self._deserialised.add(signature)

    def are_one_program(self, signatures: set[int]) -> bool:
        """Whether these are one compiled program, and any deserialised ones of its outline."""
        if len(signatures - self._deserialised) != 1:
            return False
        return len({self._outlines.get(signature) for signature in signatures}) == 1


class LaunchQueue:
    """The launches of one group that not all of its members have come to.

    The votes of a rank's own thread are answered in their order. Its other threads do not wait, and have no fixed place
    in that order: each of their launches is a credit, which answers a peer's vote for the same program.
    """

    def __init__(self, members: int, outlines: Outlines) -> None:
        self._members, self._outlines = members, outlines
        self.votes: dict[int, deque[Vote]] = defaultdict(deque)  # by rank; only the last can still be waiting
        self._credits: dict[int, Counter[int]] = defaultdict(Counter)  # by signature and rank

    def vote(self, rank: int, vote: Vote) -> None:
        self.votes[rank].append(vote)
        self._settle(vote.signature)

    def credit(self, rank: int, signature: int) -> None:
        """Count a launch that another thread of the rank has made without waiting."""
        credits = self._credits[signature]
        credits[rank] += 1
        if len(credits) == self._members:
            self._spend(signature, list(credits))
        else:
            self._settle(signature)

    def withdraw(self, rank: int) -> None:
        """Take back the rank's latest vote."""
        self.votes[rank].pop()
        if not self.votes[rank]:
            del self.votes[rank]

    def accept(self, signature: int) -> None:
        """Let all go whose next launch this is, whatever their values."""
        self._go(signature, self._next_up(signature))

    def _settle(self, signature: int) -> None:
        """Answer the votes for this program, if all members have come to it."""
        credits = self._credits.get(signature, Counter())
        if len(self.votes) + len(credits) < self._members:
            return
        votes = self._next_up(signature)
        if len(votes.keys() | credits.keys()) < self._members:
            return
        if _must_be_held(list(votes.values())):
            _answer_all(votes.values(), Answer.UNEQUAL)
        else:
            self._go(signature, votes)

    def _next_up(self, signature: int) -> dict[int, Vote]:
        """The oldest vote of each rank, where that is for this program."""
        votes = {rank: queue[0] for rank, queue in self.votes.items()}
        signatures = {vote.signature for vote in votes.values()}
        if signature in signatures and self._outlines.are_one_program(signatures):
            return votes
        return {rank: vote for rank, vote in votes.items() if vote.signature == signature}

    def _go(self, signature: int, votes: dict[int, Vote]) -> None:
        _answer_all(votes.values(), Answer.GO)
        self._spend(signature, self._credits.get(signature, Counter()).keys() - votes.keys())
        for rank in votes:
            self.votes[rank].popleft()
            if not self.votes[rank]:
                del self.votes[rank]
        # A rank that was let through early may have voted again since.
        for following in {queue[0].signature for queue in self.votes.values()}:
            self._settle(following)

    def _spend(self, signature: int, ranks: Iterable[int]) -> None:
        self._credits[signature] -= Counter(ranks)
        if not self._credits[signature]:
            del self._credits[signature]


class Ballots:
    """Takes every request of the voters. Launches queue up by group; barriers and unions meet by their number."""

    def __init__(self) -> None:
        self._launches: dict[int, LaunchQueue] = {}
        self._barriers: dict[tuple[int, int], dict[int, Vote]] = {}  # by group and occurrence, across cells
        self._unions: dict[tuple[int, int, int], dict[int, Vote]] = {}  # by cell, group and number
        self._outlines = Outlines()
        self._closed_cell = -1

    def handle(self, message: tuple[int, ...], reply: Reply) -> None:
        """Take one `REQUEST`. Its answer goes to `reply`, now or when it is decided."""
        request, rank, members, cell, ticket, group, seq, signature, *values = message
        vote = Vote(seq, signature, values, ticket, reply)
        match request:
            case VoteRequest.CLOSE:
                self._close(cell)
                vote.answer(Answer.GO)
            case VoteRequest.RELEASE | VoteRequest.REFUSE | VoteRequest.ACCEPT:
                self._decide(request, rank, group, seq)
            case VoteRequest.OUTLINE:
                self._outlines.add(signature, group, is_deserialised=bool(seq))
            case VoteRequest.ANNOUNCE_BARRIER:
                vote.reply = None
                self._meet(rank, members, group, vote)
            case VoteRequest.ANNOUNCE_LAUNCH:
                if cell > self._closed_cell:
                    self._queue_of(group, members).credit(rank, signature)
            case _ if cell <= self._closed_cell:
                vote.answer(Answer.REFUSED)
            case VoteRequest.LAUNCH:
                self._queue_of(group, members).vote(rank, vote)
            case VoteRequest.BARRIER:
                self._meet(rank, members, group, vote)
            case VoteRequest.UNION:
                self._unite(rank, members, (cell, group, seq), vote)

    def _queue_of(self, group: int, members: int) -> LaunchQueue:
        if group not in self._launches:
            self._launches[group] = LaunchQueue(members, self._outlines)
        return self._launches[group]

    def _meet(self, rank: int, members: int, group: int, vote: Vote) -> None:
        votes = self._barriers.setdefault((group, vote.seq), {})
        votes[rank] = vote
        if len(votes) == members:
            _answer_all(self._barriers.pop((group, vote.seq)).values(), Answer.GO)

    def _unite(self, rank: int, members: int, key: tuple[int, int, int], vote: Vote) -> None:
        votes = self._unions.setdefault(key, {})
        votes[rank] = vote
        if len(votes) == members:
            flags = functools.reduce(operator.or_, (each.signature for each in votes.values()))
            _answer_all(self._unions.pop(key).values(), Answer.GO, flags)

    def _decide(self, request: int, rank: int, group: int, seq: int) -> None:
        """Carry out a decision on the vote that a rank waits on. It may have been answered meanwhile."""
        queue, barrier = self._launches.get(group), self._barriers.get((group, seq), {})
        vote = barrier.get(rank)
        if queue and rank in queue.votes:
            vote = queue.votes[rank][-1]
        if vote is None or not vote.is_waited_on(seq):
            return
        if request == VoteRequest.RELEASE:
            vote.answer(Answer.RELEASED)
            vote.reply = None
        elif request == VoteRequest.REFUSE:
            vote.answer(Answer.REFUSED)
            if queue:
                queue.withdraw(rank)
            else:
                del barrier[rank]
        elif queue:
            queue.accept(vote.signature)

    def _close(self, cell: int) -> None:
        """Refuse every vote that is waited on. A barrier that some rank has entered stays open."""
        self._closed_cell = cell
        for queue in self._launches.values():
            for votes in queue.votes.values():
                _answer_all(votes, Answer.REFUSED)
        for union in self._unions.values():
            _answer_all(union.values(), Answer.REFUSED)
        self._launches.clear()
        self._unions.clear()
        for key, barrier in list(self._barriers.items()):
            _answer_all(barrier.values(), Answer.REFUSED)
            self._barriers[key] = {rank: vote for rank, vote in barrier.items() if vote.reply is None}
            if not self._barriers[key]:
                del self._barriers[key]


def _must_be_held(votes: list[Vote]) -> bool:
    """Whether the ranks must be held for their values. Once one was let through early, the others must follow it."""
    return values_differ(vote.values for vote in votes) and all(vote.reply for vote in votes)


def _answer_all(votes: Iterable[Vote], answer: int, flags: int = 0) -> None:
    for vote in votes:
        vote.answer(answer, flags)
