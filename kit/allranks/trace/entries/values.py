"""Digests of the arrays that ranks must agree on, and the differences found between them."""

from __future__ import annotations

from allranks import ranges
from allranks.trace.entries.base import CellNumber, Entry, Frame, Part


class Found:
    """Where unequal values were found."""

    AT_END = ""  # among the variables, when the cell had ended
    OWN = "own"  # likewise, but it may be meant as each host's own
    AT_LAUNCH = "launch"  # fetched after a refusal, to add to what `Digests` say
    BY_JAX = "jax"  # its own equality check raised


class Values(Entry, tag="values", frozen=True):
    """An array that JAX takes for replicated, and whose copies differ."""

    cell: CellNumber
    path: str
    sides: tuple[str, ...]  # the ranks that hold each version
    samples: tuple[str, ...]
    difference: str
    rounding: bool = False
    frame: Frame | None = None
    found: str = Found.AT_END

    def __post_init__(self) -> None:
        for side in self.sides:
            ranges.parse(side)


class DigestRole:
    """What an array with a digest is to its launch."""

    INPUT = "input"
    KEY = "key"  # an input that is a random key
    RESULT = "result"
    SHARD = "shard"  # all that one rank holds of a sharded input which came from the hosts


class Sketch(Part, frozen=True):
    """A summary of a larger array of floats, which tells whether another version differs only by rounding."""

    sums: tuple[float, ...]  # with random weights, each of a part of the finite elements
    samples: tuple[int, ...]  # hashes of ever larger random samples
    limits: tuple[float, ...]  # the distance between sums that rounding explains, if 0, 1, 2... samples are equal
    marks: int = 0  # a hash of where the NaNs and infinities are
    are_counts: bool = False  # all elements are small whole numbers


class Digest(Part, frozen=True):
    """Stands for an array, or for a shard of one."""

    shape: str
    value: str  # a hash, or else the elements themselves
    index: int = 0  # among a program's used inputs or its results; in a `Replica`, a hash of its shape and devices
    shard: str = ""  # its bounds; empty for the whole array
    is_shown: bool = False
    is_uniform: bool = False  # a rank's part of a sharded input does not vary along the axis that is split
    is_key: bool = False  # such a part holds random keys
    may_be_shared: bool = False  # it is a host's only key for pmap, which may be meant to be the same on all
    sketch: Sketch | None = None
    # Earlier releases wrote these for floats. No pair of sums is further apart by rounding than its slack.
    sums: tuple[float, ...] = ()
    slacks: tuple[float, ...] = ()
    size: int = 0  # the number of elements, where there are sums


class Digests(Entry, tag="digests", frozen=True):
    """The digests of what one launch takes for the same on all ranks. A launch may have several such entries."""

    cell: CellNumber
    group: int
    position: int
    signature: int
    operation: int
    site: int
    number: int  # among the launches of this program in this cell, from 1
    role: str = DigestRole.INPUT
    digests: tuple[Digest, ...] = ()
    is_disputed: bool = False  # the guard found the ranks' digests unequal, and this rank's are all written
    function_number: int = 0  # among the launches of its function, which may have been compiled several times


class Replica(Part, frozen=True):
    """An array in a rank's variables of which other ranks hold a copy. This holds until a later entry has its path."""

    path: str  # such as params['w']
    digests: tuple[Digest, ...] = ()  # one for each shard; none once the array is gone, or was replaced and not read
    is_new: bool = False  # this cell put it there
    is_own: bool = False  # it may be meant to differ between ranks


class Replicas(Entry, tag="replicas", frozen=True):
    """What a cell's end adds to that which the trace knows of a rank's replicated arrays."""

    cell: CellNumber
    arrays: tuple[Replica, ...]
