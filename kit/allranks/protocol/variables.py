"""The notebook's requests about a rank's variables: `%ranks shapes`, `compare`, `pull` and `push`.

A leaf is an array or other value inside a variable, and a path such as params['w'] names it. Replies hold NumPy's own
types only, so that the notebook can read them without JAX or the user's classes.
"""

from __future__ import annotations

from typing import Generic, TypeVar

import msgspec
import numpy as np

from allranks.protocol.engine import EngineRequest, Index
from allranks.protocol.message import Message

Leaf = TypeVar("Leaf")


class Leaves(Message, Generic[Leaf], frozen=True):
    by_path: dict[str, Leaf]
    cut_short: list[str]  # variables that have too many parts to search in full


class Layout(msgspec.Struct, frozen=True):
    global_shape: str = ""
    local_shape: str = ""
    dtype: str = ""
    sharding: str = ""


class GetLayouts(EngineRequest[Leaves[Layout]], frozen=True):
    expression: str  # empty for all arrays


class Statistics(msgspec.Struct, frozen=True):
    min: float  # of the finite elements, like the next two
    max: float
    mean: float
    nans: int
    infinities: int


class Summary(msgspec.Struct, frozen=True):
    """All that travels of a leaf, unless ranks differ."""

    digest: str
    shown: str
    statistics: Statistics | None = None  # of numbers only
    shards: tuple[Index, ...] = ()  # which parts of a sharded array this rank holds


class GetSummaries(EngineRequest[Leaves[Summary]], frozen=True):
    expression: str


class GetLocalValues(EngineRequest[np.ndarray], frozen=True):
    """All that the rank holds of one leaf of the expression."""

    expression: str
    path: str


class GetShard(EngineRequest[np.ndarray], frozen=True):
    path: str
    index: Index


class LocalValue(msgspec.Struct, frozen=True):
    """A value that the rank holds whole."""

    value: object


class GlobalArray(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    shards: dict[Index, np.ndarray]


class Container(msgspec.Struct, frozen=True):
    kind: type  # dict, list or tuple
    items: dict[str | int, Piece]  # by key or position


Piece = LocalValue | GlobalArray | Container


class GetPiece(EngineRequest[Piece], frozen=True):
    """The rank's piece of a value. The notebook puts the pieces together."""

    expression: str


class Assign(EngineRequest[None], frozen=True):
    name: str
    value: object
