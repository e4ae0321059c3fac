"""Which launches of a program are checked. Each rank decides from the launch's number alone, so all decide alike."""

from __future__ import annotations

# The launches at which all replicated inputs and the small results are read: 1, 2, 32, 1,024 and so on.
THOROUGH = frozenset({2, *(32**power for power in range(13))})


def is_written(number: int, ranks: int) -> bool:
    """Whether the digests of small inputs go into the trace. They thin out, so that it grows with the logarithm."""
    doublings = ((number - 1) // written_in_full(ranks)).bit_length()
    if not doublings:
        return True
    return number % (4 << doublings) == 0


def written_in_full(ranks: int) -> int:
    """How many of a program's launches are written before they thin out."""
    return max(16, 4096 // ranks)


def most_arrays(ranks: int) -> int:
    """How many arrays of one launch are read, so that the digests of all ranks fit in a reader's memory."""
    return max(16, 200_000 // ranks)
