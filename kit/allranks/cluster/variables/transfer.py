"""`%ranks pull`: put the ranks' pieces of a value together in the notebook."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from allranks.arrays.blocks import have_equal_bytes
from allranks.arrays.contents import IncomparableError, content_of
from allranks.arrays.gaps import largest_difference
from allranks.cluster.links.ranks import Ranks
from allranks.cluster.variables.asking import ask
from allranks.errors import AllranksError
from allranks.protocol.engine import Index
from allranks.protocol.variables import Container, GetPiece, GlobalArray, LocalValue, Pickled, Piece
from allranks.ranges import alike

P = TypeVar("P", bound=Piece)


def pull(ranks: Ranks, expression: str, tell: Callable[[str], None] = print) -> Any:
    """Get the value of an expression from the free ranks. Remarks, such as on ranks that were left out, go to `tell`.

    Global arrays are assembled. Any other value comes once if all ranks agree, and else as a dict by rank.
    """
    answers, remarks = ask(ranks, GetPiece(expression))
    for remark in remarks:
        tell(remark)
    pieces = {}
    for rank, answer in answers.items():
        if answer:
            pieces[rank] = answer.by_path[expression]
    return _assemble(pieces, expression)


def _assemble(pieces: Mapping[int, Piece], path: str) -> object:
    if len({_outline(piece) for piece in pieces.values()}) > 1:
        return {rank: _assemble({rank: piece}, path) for rank, piece in pieces.items()}
    first = next(iter(pieces.values()))
    if isinstance(first, LocalValue):
        values = {rank: piece.value for rank, piece in _of_kind(pieces, LocalValue).items()}
        return _once_if_equal(values)
    if isinstance(first, Pickled):
        return _once_if_equal(_unpickled(_of_kind(pieces, Pickled), path))
    if isinstance(first, GlobalArray):
        return _whole_array(list(_of_kind(pieces, GlobalArray).values()), path)
    containers = _of_kind(pieces, Container)
    items = {}
    for key in first.items:
        parts = {rank: own.items[key] for rank, own in containers.items()}
        items[key] = _assemble(parts, f"{path}[{key!r}]")
    if first.kind is dict:
        return items
    return first.kind(items.values())


def _of_kind(pieces: Mapping[int, Piece], kind: type[P]) -> dict[int, P]:
    return {rank: piece for rank, piece in pieces.items() if isinstance(piece, kind)}


def _outline(piece: Piece) -> object:
    """Pieces fit together if their outlines are equal."""
    if isinstance(piece, Container):
        return piece.kind, tuple(piece.items)
    if isinstance(piece, GlobalArray):
        return GlobalArray, piece.shape
    if isinstance(piece, Pickled):
        return Pickled, tuple(map(_outline, piece.arrays))
    return LocalValue


def _once_if_equal(values: Mapping[int, object]) -> object:
    try:
        are_equal = len(alike(values, content_of)) == 1
    except IncomparableError:
        are_equal = len(values) == 1
    if are_equal:
        return next(iter(values.values()))
    return values


def _unpickled(pieces: Mapping[int, Pickled], path: str) -> dict[int, object]:
    """Each rank's object, around its own local arrays and the whole global ones."""
    columns = zip(*(piece.arrays for piece in pieces.values()))
    global_arrays = {}
    for position, column in enumerate(columns):
        if isinstance(column[0], GlobalArray):
            global_arrays[position] = _assemble(dict(zip(pieces, column)), f"an array in {path}")
    objects = {}
    for rank, piece in pieces.items():
        arrays = []
        for position, own in enumerate(piece.arrays):
            if isinstance(own, LocalValue):
                arrays.append(own.value)
            else:
                arrays.append(global_arrays[position])
        try:
            objects[rank] = _Unpickler(piece.data, arrays).load()
        except Exception as error:  # unpickling runs the value's own code
            remedy = "Install its package here, or pull a part of it."
            raise AllranksError(f"The notebook cannot rebuild {path}: {error}. {remedy}") from None
    return objects


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, arrays: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._arrays = arrays

    def persistent_load(self, position: int) -> object:
        return self._arrays[position]


def _whole_array(pieces: list[GlobalArray], path: str) -> np.ndarray:
    known: dict[Index, np.ndarray] = {}
    for piece in pieces:
        for index, data in piece.shards.items():
            first = known.setdefault(index, data)
            if first is not data and not have_equal_bytes(first, data) and largest_difference(first, data):
                raise AllranksError(
                    f"The ranks hold different copies of {path}, so there is no one array to give. "
                    "See `%ranks compare`, or pull the array's .addressable_data(0) to get each rank's."
                )
    shape = pieces[0].shape
    elements = sum(data.size for data in known.values())
    if not known or elements < math.prod(shape):
        raise AllranksError(
            f"Part of {path} is on ranks that cannot answer. Pull its .addressable_data(0) to get the other shards."
        )
    whole = np.empty(shape, next(iter(known.values())).dtype)
    for index, data in known.items():
        whole[tuple(slice(*bounds) for bounds in index)] = data
    return whole
