"""Read shapes as XLA spells them, such as `f32[8,4]` or `(bf16[2], s32[])`."""

from __future__ import annotations

import math
import re

Dimensions = tuple[int, ...]

# No array has longer numbers. A dynamic dimension is spelled by its bound, as `<=8`.
_ARRAY = re.compile(r"\b([a-z]\w*)\[((?:(?:<=)?[0-9]{1,19},?+){0,64}+)\]")
_BITS = re.compile(r"[a-z]+([0-9]{1,4})")


def arrays_in(shape: str) -> list[tuple[str, Dimensions]]:
    """The element type and the dimensions of each array in a shape."""
    arrays = []
    for dtype, lengths in _ARRAY.findall(shape):
        dimensions = tuple(int(length) for length in re.findall("[0-9]+", lengths))
        arrays.append((dtype, dimensions))
    return arrays


def bits_of(dtype: str) -> int:
    """The size of an element type. Of those without a number, `pred` and MPI's `bytes` take a byte."""
    if number := _BITS.match(dtype):
        return int(number[1])
    if dtype == "token":
        return 0
    return 8


def bytes_of(shape: str) -> int | None:
    """The size of all arrays in a shape. None for what is no shape, or only the beginning of one."""
    arrays = arrays_in(shape)
    if not arrays or shape.count("(") != shape.count(")"):
        return None
    return sum((bits_of(dtype) * math.prod(dimensions) + 7) // 8 for dtype, dimensions in arrays)


def brief(shape: str) -> str:
    """Shorten a long tuple of shapes. XLA combines the gradients of a whole model into one collective."""
    arrays = shape.strip("()").split(", ")
    if len(arrays) <= 3:
        return shape
    return f"({arrays[0]}, {arrays[1]} and {len(arrays) - 2} more)"
