"""The numbers of a sketch, which stands for an array however that is sharded.

Each is a sum over the elements, so the sketches of an array's shards add up to that of the whole. Most sums have random
signs, and the distance between two arrays' sums is then about the norm of their difference.
"""

from __future__ import annotations

import itertools

import numpy as np

SIGNED = slice(0, 8)  # with a sign for each element
UNORDERED = slice(8, 11)  # with signs that are the same for all rows, so that their order does not matter
TOTAL = 10  # the last of those has no signs at all
SUMS = 11
SQUARES = 11
MARKED = 12  # how many elements were left out: NaNs, infinities, and masks such as -1e30
LENGTH = 13

# A stored row goes on with these.
SHARE = 13  # of the array's elements, that the rank holds. It is 0 if the array could not be read.
PART = 14  # the same on ranks that hold the same shards
ROW = 15

# A row of `Inside` begins with these: the node, its placement, and a bit for each mesh axis along which it varies.
TAP_COLUMNS = 3
MOST_TAPS = 24_000
MOST_TAPS_IN_LOOPS = 16_000

COARSE = 2.0**-10
MOST_BINS = 256  # of a profile, for each axis
_MOST_PLACEMENTS = 30

Placement = tuple[int | None, ...]


def norm(sketches: np.ndarray) -> np.ndarray:
    """Of the arrays with these sketches, which lie along the last axis."""
    squares = sketches[..., SQUARES]
    by_sums = _root_mean_square(sketches[..., SIGNED])  # the squares of tiny numbers underflow
    return np.where(squares > 1e-30, np.sqrt(np.abs(squares)), by_sums)


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """About the norm of the difference between two arrays of one shape."""
    return _root_mean_square(a[..., SIGNED] - b[..., SIGNED])


def _root_mean_square(sums: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(np.square(sums), axis=-1)))


def placements(dimensions: int, mesh_axes: int) -> list[Placement]:
    """The ways in which the devices' parts of a value within shard_map may make up a whole.

    Along each mesh axis they lie side by side on one of the value's axes, or with None they are added up.
    """
    choices: list[int | None] = [None, *range(dimensions)]
    return list(itertools.islice(itertools.product(choices, repeat=mesh_axes), _MOST_PLACEMENTS))


def bin_width(length: int) -> int:
    """How many indices of an axis share a bin of its profile."""
    return max(1, -(-length // MOST_BINS))
