"""The messages between voters and the arbiter. One goes with every launch, so they are binary and of fixed size."""

from __future__ import annotations

import struct

# request, rank, members, cell, ticket, group, seq, signature
REQUEST = struct.Struct("<BIIIQQQQ")
# ticket, answer
REPLY = struct.Struct("<QB")


class VoteRequest:
    LAUNCH = 1  # vote, and wait; positions start again in every cell
    BARRIER = 2  # vote, and wait; occurrences run on across cells
    ANNOUNCE = 3  # vote for a barrier without waiting
    RELEASE = 4  # let `rank` through early; its vote stands
    REFUSE = 5  # refuse the vote that `rank` is waiting on
    CLOSE = 6  # refuse every open and later vote of `cell`


class Answer:
    GO = 1
    RELEASED = 2
    REFUSED = 3
