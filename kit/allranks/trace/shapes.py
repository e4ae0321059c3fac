"""Read shapes as XLA spells them, such as `f32[8,4]` or `(bf16[2], s32[])`."""

from __future__ import annotations

import math
import re

Dimensions = tuple[int, ...]

# No array has longer numbers. A dynamic dimension is spelled by its bound, as `<=8`.
_ARRAY = re.compile(r"\b([a-z]\w*)\[((?:(?:<=)?[0-9]{1,19},?+){0,64}+)\]")
_BITS = re.compile(r"[a-z]+([0-9]{1,4})")


def arrays_in(shape: str) -> list[tuple[str, Dimensions]]:
    """The element type and dimensions of each."""
    return [(dtype, tuple(map(int, re.findall("[0-9]+", lengths)))) for dtype, lengths in _ARRAY.findall(shape)]


def bits_of(dtype: str) -> int:
    """Of the types without a number, `pred` and MPI's `bytes` take a byte."""
    number = _BITS.match(dtype)
    return int(number[1]) if number else 0 if dtype == "token" else 8


def bytes_of(shape: str) -> int | None:
    """None for what is no shape, or only the beginning of one."""
    arrays = arrays_in(shape)
    if not arrays or shape.count("(") != shape.count(")"):
        return None
    return sum((bits_of(dtype) * math.prod(dimensions) + 7) // 8 for dtype, dimensions in arrays)


def brief(shape: str) -> str:
    """XLA combines the gradients of a whole model into one collective."""
    arrays = shape.strip("()").split(", ")
    return shape if len(arrays) <= 3 else f"({arrays[0]}, {arrays[1]} and {len(arrays) - 2} more)"
