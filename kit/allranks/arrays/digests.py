"""Reduce an array to a `Digest`, from which a reader can tell equal copies, rounding and real differences apart.

That is a hash and, for floats, a sketch. One pass over the `blocks` makes both, for many small arrays at once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from allranks.arrays.blocks import BLOCK, on_host, stacked_blocks, stacks
from allranks.arrays.leaves import portable, portable_type
from allranks.arrays.rounding import Precision, precision_of
from allranks.arrays.sketches import Sketcher
from allranks.trace.entries.values import Digest

CHECKED_BYTES = 256 << 20  # of replicated arrays, at the launches of one cell, and again at its end
MOST_SHOWN = 8  # elements; docs/reference/privacy.md states this number

_FEWEST_REMEMBERED = 4096  # elements
_MOST_SHAPES = 256


class _Latest(NamedTuple):
    """The arrays of one shape that were digested last."""

    digests: dict[str, Digest]  # by their hash
    were_repeats: bool


_latest: dict[str, _Latest] = {}


def fingerprint(array: Any) -> str:
    """Hash an array's shape, type and elements. All NaNs count as equal, and so do the two zeros."""
    return fingerprints([array])[0]


def fingerprints(arrays: Sequence[Any]) -> list[str]:
    """Hash each of some arrays of one shape and type."""
    found = []
    for stack in stacks(arrays):
        found += _hash(stack)
    return found


def digests_of(arrays: Sequence[Any], shape: str, *, is_secret: bool = False) -> list[Digest]:
    """Digest arrays of one shape and type, which may be shards. `shape` is that of the whole, such as f32[4,8].

    A few elements are spelled out, unless the array `is_secret`. Of more floats there is also a sketch.
    """
    size = arrays[0].size
    if size <= MOST_SHOWN and not is_secret:
        return [_spelled_out(portable(on_host(array)), shape) for array in arrays]
    precision = precision_of(shape)
    if precision is None:
        return [Digest(shape, value) for value in fingerprints(arrays)]
    if size < _FEWEST_REMEMBERED:
        return _with_sketches(arrays, shape, precision)
    return _unless_repeated(arrays, shape, precision)


def _unless_repeated(arrays: Sequence[Any], shape: str, precision: Precision) -> list[Digest]:
    """The same table may come from the host anew at each step. Once that shows, its hash is enough to know it."""
    latest = _latest.get(shape, _Latest({}, were_repeats=False))
    found: dict[int, Digest] = {}
    if latest.were_repeats:
        for position, value in enumerate(fingerprints(arrays)):
            if value in latest.digests:
                found[position] = latest.digests[value]
    if new := [position for position in range(len(arrays)) if position not in found]:
        found.update(zip(new, _with_sketches([arrays[position] for position in new], shape, precision)))

    by_hash = {digest.value: digest for digest in found.values()}
    if len(_latest) >= _MOST_SHAPES:
        _latest.clear()
    _latest[shape] = _Latest(by_hash, were_repeats=by_hash.keys() <= latest.digests.keys())
    return [found[position] for position in range(len(arrays))]


def _with_sketches(arrays: Sequence[Any], shape: str, precision: Precision) -> list[Digest]:
    size = arrays[0].size
    digests = []
    for stack in stacks(arrays):
        sketcher = Sketcher(len(stack), size, precision)
        hashes = _hash(stack, sketcher)
        for value, sketch in zip(hashes, sketcher.sketches()):
            digests.append(Digest(shape, value, sketch=sketch, size=size if sketch else 0))
    return digests


def _spelled_out(data: np.ndarray, shape: str) -> Digest:
    """Let the elements be their own digest. NumPy prints as few digits as tell a number from its neighbours."""
    zero = "False" if data.dtype == bool else "0"  # also for -0.0
    words = []
    for element in data.flat:
        if element:
            words.append(str(element))
        else:
            words.append(zero)
    if not data.ndim:
        return Digest(shape, words[0], is_shown=True)
    return Digest(shape, f"[{', '.join(words)}]", is_shown=True)


def _hash(stack: Sequence[Any], sketcher: Sketcher | None = None) -> list[str]:
    """Hash each array of a stack, and show the blocks to the `sketcher` on the way.

    A checksum is thirty times as fast as SHA-1, but would give away bits of a short secret. So it is hashed too.
    """
    checksums = [0] * len(stack)
    with np.errstate(all="ignore"):
        for rows in _canonical_blocks(stack):
            checksums = list(map(crc32, rows.view(np.uint8), checksums))
            if sketcher:
                sketcher.add(rows)
    kind = repr((stack[0].shape, portable_type(stack[0].dtype).str)).encode()
    return [hashlib.sha1(kind + checksum.to_bytes(4)).hexdigest()[:16] for checksum in checksums]


def _canonical_blocks(stack: Sequence[Any]) -> Iterator[np.ndarray]:
    """Yield the blocks with one row for each array, and the same bytes for equal values.

    Floats are copies in at least single precision, which the next block overwrites.
    """
    dtype = portable_type(stack[0].dtype)
    if dtype.kind not in "fc":
        for block in stacked_blocks(stack):
            yield _as_rows(block)
        return
    # Zeros, since a long double has padding, which no result overwrites.
    buffer = np.zeros(len(stack) * min(stack[0].size, BLOCK), np.promote_types(dtype, np.float32))
    for block in stacked_blocks(stack):
        numbers = buffer[: block.size]
        np.add(_widened(block, numbers), 0, out=numbers.reshape(block.shape))  # which makes -0.0 into 0.0
        if np.isnan(numbers.view(numbers.real.dtype).max(initial=0)):
            numbers[np.isnan(numbers)] = np.nan
        yield numbers.reshape(len(stack), -1)


def _widened(block: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """The block in the buffer's type. It lies in the buffer, unless it had that type already."""
    if block.dtype == buffer.dtype:
        return block
    widened = buffer.reshape(block.shape)
    if block.dtype.name == "bfloat16":  # the upper half of a float32. Its own cast takes three times as long.
        np.left_shift(block.view(np.uint16), 16, dtype=np.uint32, out=widened.view(np.uint32))
    else:
        widened[...] = block
    return widened


def _as_rows(block: np.ndarray) -> np.ndarray:
    if block.dtype.hasobject:  # its bytes are addresses
        block = np.array([repr(each) for each in block.tolist()])
    return np.ascontiguousarray(block).reshape(len(block), -1)
