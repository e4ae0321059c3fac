"""The messages between voters and the arbiter. One goes with every launch, so they are binary and of fixed size."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

# request, rank, members, cell, ticket, group, seq, signature, and the two `ValueDigests`
REQUEST = struct.Struct("<BIIIQQQQQQ")
# ticket, answer, and the flags of a UNION
REPLY = struct.Struct("<QBQ")

# A launch's cell, group, position and signature.
Ballot = tuple[int, int, int, int]
# Of the inputs that must be equal: those from the host, and those on the devices. 0 matches any.
ValueDigests = tuple[int, int]
NO_VALUES = (0, 0)


def values_differ(votes: Iterable[Sequence[int]]) -> bool:
    """Whether the `ValueDigests` of some members contradict each other."""
    return any(len(set(digests) - {0}) > 1 for digests in zip(*votes))


class VoteRequest:
    """What a voter asks. `seq` says which vote is meant: a barrier's occurrence, or the serial of a launch's record."""

    LAUNCH = 1  # vote, and wait
    BARRIER = 2  # vote, and wait; occurrences run on across cells
    ANNOUNCE_BARRIER = 3  # vote without waiting, as other threads than the cell's do
    ANNOUNCE_LAUNCH = 4
    RELEASE = 5  # let `rank` through early; its vote stands
    REFUSE = 6  # refuse the vote that `rank` is waiting on
    ACCEPT = 7  # let `rank` and its peers go, though their values differ
    CLOSE = 8  # refuse every open and later vote of `cell`
    UNION = 9  # wait for all, and learn the flags that any has set in place of a signature
    OUTLINE = 10  # tell the outline of a signature's program in place of a group; `seq` is 1 if it was deserialised


class Answer:
    GO = 1
    RELEASED = 2
    REFUSED = 3
    UNEQUAL = 4  # the values differ; another answer follows
