"""The notebook's requests about a rank's variables: `%ranks shapes`, `compare`, `pull`, `push`, `sync` and Tab.

A leaf is an array or other value inside a variable, and a path such as params['w'] names it. Replies hold NumPy's own
types only, so that the notebook can read them without JAX or the user's classes.
"""

from __future__ import annotations

from typing import Generic, TypeVar

import msgspec
import numpy as np

from allranks.protocol.engine import EngineRequest, Index
from allranks.protocol.message import WireMessage

Leaf = TypeVar("Leaf")


class Leaves(WireMessage, Generic[Leaf], frozen=True):
    by_path: dict[str, Leaf]
    cut_short: list[str]  # variables that have too many parts to search in full
    remarks: tuple[str, ...] = ()  # on the expression, such as which of its parts failed


class LeafLayout(msgspec.Struct, frozen=True):
    global_shape: str = ""
    local_shape: str = ""
    dtype: str = ""
    sharding: str = ""


class GetLayouts(EngineRequest[Leaves[LeafLayout]], frozen=True):
    expression: str  # empty for all arrays


class Statistics(msgspec.Struct, frozen=True):
    min: int | float  # of the finite elements, like the next two
    max: int | float
    mean: int | float
    nans: int
    infinities: int


class Summary(msgspec.Struct, frozen=True):
    """All that travels of a leaf, unless ranks differ."""

    digest: str | None  # None if it cannot be compared
    shown: str
    statistics: Statistics | None = None  # of numbers only
    shards: tuple[Index, ...] = ()  # which parts of a sharded array this rank holds
    size: int = 0  # of its numbers, in bytes
    is_minor: bool = False  # not worth a row while all ranks agree on it


class GetSummaries(EngineRequest[Leaves[Summary]], frozen=True):
    expression: str


class GetLocalValues(EngineRequest[Leaves[np.ndarray]], frozen=True):
    """All that the rank holds of some leaves of the expression."""

    expression: str
    paths: list[str]


class LocalValue(msgspec.Struct, frozen=True):
    """A value that the rank holds whole."""

    value: object


class GlobalArray(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    shards: dict[Index, np.ndarray]


class Container(msgspec.Struct, frozen=True):
    kind: type  # dict, list or tuple
    items: dict[object, Piece]  # by key or position


class Pickled(msgspec.Struct, frozen=True):
    data: bytes
    arrays: list[Piece]  # the pickle refers to them by position


Piece = LocalValue | GlobalArray | Container | Pickled


class GetPiece(EngineRequest[Leaves[Piece]], frozen=True):
    """The rank's piece of a value, under the expression. The notebook puts the pieces together."""

    expression: str


class Assign(EngineRequest[None], frozen=True):
    """The pickle of a dict of variables. Where it refers to a persistent id, that stands for a function's globals."""

    pickled: bytes
    sources: dict[str, str]  # of the notebook's cells in which its functions were defined


class VariableState(msgspec.Struct, frozen=True):
    """Enough of a variable to tell whether ranks agree on it."""

    digest: str | None  # None if it cannot be compared
    shown: str = ""  # a number, or a length
    has_shards: bool = False


class GetStates(EngineRequest[Leaves[VariableState]], frozen=True):
    """Of those of these global variables that the rank has."""

    names: list[str]


class Glimpse(msgspec.Struct, frozen=True):
    """What can be told of a variable quickly, and without running its code."""

    digest: str | None  # None if it is too large, or out of reach
    shown: str = ""  # a number, or a length
    is_immutable: bool = False
    has_iterator: bool = False  # so merely reading it may change it
    # Parts that the digest leaves out:
    has_shards: bool = False
    has_large_arrays: bool = False  # of JAX
    has_communicator: bool = False


class VariableChange(msgspec.Struct, frozen=True):
    """A variable before and after the last cell; None where it was not defined."""

    before: Glimpse | None = None
    after: Glimpse | None = None
    has_new_unread_arrays: bool = False  # sharded or large ones, which it did not hold before
    aliases: frozenset[str] = frozenset()  # other variables that hold a part which was changed in place
    is_code: bool = False  # a function or a class, which pickle copies only by name
    origins: frozenset[str] = frozenset()  # the module or imported function that it is, and what its code imports
    # Of the user's functions and methods in it:
    code_names: frozenset[str] = frozenset()  # globals and attributes
    code_binds: frozenset[str] = frozenset()  # globals that they assign


class GetChanges(EngineRequest[Leaves[VariableChange]], frozen=True):
    """Of the global variables that the last cell names, also in the functions and classes that it uses."""


class Pack(EngineRequest[bytes], frozen=True):
    name: str


class Unpack(EngineRequest[None], frozen=True):
    name: str
    packed: bytes


class Completion(msgspec.Struct, frozen=True):
    start: int  # the text replaces the code from here on
    text: str
    type: str


class Complete(EngineRequest[list[Completion]], frozen=True):
    code: str  # up to the cursor
    seconds: float  # after which the rank gives up


class Describe(EngineRequest[dict[str, str]], frozen=True):
    """IPython's help on a name, by MIME type."""

    name: str
    detail: int
    seconds: float
