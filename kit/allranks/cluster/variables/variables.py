"""Look at the ranks' variables side by side, and move values between the ranks and the notebook."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from allranks.cluster.control.ranks import Ranks
from allranks.cluster.variables.replicas import largest_difference
from allranks.errors import AllranksError
from allranks.protocol.engine import EngineRequest, Index, Reply
from allranks.protocol.variables import (
    Assign,
    Container,
    GetLayouts,
    GetLocalValues,
    GetPiece,
    GetSummaries,
    GlobalArray,
    Layout,
    Leaf,
    Leaves,
    LocalValue,
    Piece,
    Summary,
)
from allranks.trace.ranges import alike, label, spell

_STATISTICS = ("min", "max", "mean", "NaN", "Inf")
_UNDEFINED = "not defined"

P = TypeVar("P", bound=Piece)


class RankTable(NamedTuple):
    """What a `%ranks` command shows."""

    header: list[str]
    rows: list[list[str]]
    marked: range  # the rows in which ranks differ, which come first
    caption: str = ""


class _Block(NamedTuple):
    """The rows of one leaf."""

    differs: bool
    rows: list[list[str]]


@dataclass
class _Version:
    """Ranks whose values of a leaf are equal, or close enough."""

    ranks: list[int]
    data: np.ndarray | None = None
    gap: float = 0.0  # the largest difference from the first version; NaN if the shapes differ

    def spell_gap(self) -> str:
        if math.isnan(self.gap):
            return "other shape"
        return f"{self.gap:.3g}" if self.gap else ""


def shapes(ranks: Ranks, expression: str) -> RankTable:
    answers, remarks = _ask(ranks, GetLayouts(expression))
    blocks = []
    for path, by_rank in _by_path(answers):
        layouts = {rank: layout or Layout(_UNDEFINED) for rank, layout in by_rank.items()}
        rows = [[path, spell(group), *msgspec.structs.astuple(layouts[group[0]])] for group in alike(layouts)]
        blocks.append(_Block(len(rows) > 1, rows))
    header = ["leaf", "ranks", "global shape", "local shape", "dtype", "sharding"]
    return _table(header, blocks, [*remarks, *_cut_short(answers)])


def compare(ranks: Ranks, expression: str, rtol: float, atol: float) -> RankTable:
    answers, remarks = _ask(ranks, GetSummaries(expression))
    blocks = []
    for path, by_rank in _by_path(answers):
        summaries = {rank: summary or Summary("", _UNDEFINED) for rank, summary in by_rank.items()}
        groups = alike(summaries, lambda summary: (summary.digest, summary.shown, summary.shards))
        rows, differs = [], None in by_rank.values()
        # Different shards of one array are meant to differ, so only the holders of the same ones are compared.
        for holders in alike(summaries, lambda summary: summary.shards):
            equals = sorted((group for group in groups if group[0] in holders), key=len, reverse=True)
            versions = [_Version(group) for group in equals]
            if len(equals) > 1 and all(summaries[group[0]].statistics for group in equals):
                versions = _merge_close(ranks, GetLocalValues(expression, path), equals, rtol, atol)
            differs |= len(versions) > 1
            for version in versions:
                rows.append([path, spell(version.ranks), *_columns(summaries[version.ranks[0]]), version.spell_gap()])
        blocks.append(_Block(differs, rows))
    header = ["leaf", "ranks", "value", *_STATISTICS, "largest difference"]
    return _table(header, blocks, [*remarks, *_cut_short(answers)])


def _merge_close(
    ranks: Ranks, request: GetLocalValues, groups: list[list[int]], rtol: float, atol: float
) -> list[_Version]:
    """Fetch the value of each group, and join the groups that are within tolerance."""

    def is_close(data: np.ndarray, other: np.ndarray | None) -> bool:
        if not (rtol or atol) or other is None or data.shape != other.shape:
            return False
        return np.allclose(data, other, rtol, atol, equal_nan=True)

    versions: list[_Version] = []
    first = None
    for group in groups:
        data = ranks.call(request, group[:1])[group[0]]
        if first is None:
            first = data
        gap = largest_difference(first, data) if data.shape == first.shape else math.nan
        close = next((version for version in versions if is_close(data, version.data)), None)
        if close:
            close.ranks, close.gap = close.ranks + group, max(close.gap, gap)
        else:
            versions.append(_Version(group, data, gap))
    return versions


def _columns(summary: Summary) -> list[str]:
    if summary.statistics is None:
        return [summary.shown, *("" for _ in _STATISTICS)]
    return [summary.shown, *(f"{number:.6g}" for number in msgspec.structs.astuple(summary.statistics))]


def pull(ranks: Ranks, expression: str) -> Any:
    """Global arrays are assembled. Any other value comes once if all ranks agree, and else as a dict by rank."""
    answers, _ = _ask(ranks, GetPiece(expression))
    return _assemble({rank: piece for rank, piece in answers.items() if piece is not None}, expression)


def _assemble(pieces: Mapping[int, Piece], path: str) -> object:
    if len({_outline(piece) for piece in pieces.values()}) > 1:
        return {rank: _assemble({rank: piece}, path) for rank, piece in pieces.items()}
    first = next(iter(pieces.values()))
    if isinstance(first, LocalValue):
        values = {rank: piece.value for rank, piece in _of_kind(pieces, LocalValue).items()}
        return first.value if len(alike(values, _content)) == 1 else values
    if isinstance(first, GlobalArray):
        return _whole_array(list(_of_kind(pieces, GlobalArray).values()), path)
    containers = _of_kind(pieces, Container)
    items = {}
    for key in first.items:
        items[key] = _assemble({rank: own.items[key] for rank, own in containers.items()}, f"{path}[{key!r}]")
    return items if first.kind is dict else first.kind(items.values())


def _of_kind(pieces: Mapping[int, Piece], kind: type[P]) -> dict[int, P]:
    return {rank: piece for rank, piece in pieces.items() if isinstance(piece, kind)}


def _outline(piece: Piece) -> object:
    """Pieces fit together if their outlines are equal."""
    if isinstance(piece, Container):
        return piece.kind, tuple(piece.items)
    if isinstance(piece, GlobalArray):
        return GlobalArray, piece.shape
    return LocalValue


def _content(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    return repr(value)


def _whole_array(pieces: list[GlobalArray], path: str) -> np.ndarray:
    known: dict[Index, np.ndarray] = {}
    for piece in pieces:
        for index, data in piece.shards.items():
            if largest_difference(known.setdefault(index, data), data):
                raise AllranksError(
                    f"The ranks hold different copies of {path}, so there is no one array to give. "
                    f"See `%ranks compare {path}`, or pull {path}.addressable_data(0) to get each rank's."
                )
    shape = pieces[0].shape
    if not known or sum(data.size for data in known.values()) < np.prod(shape):
        raise AllranksError(
            f"Part of {path} is on ranks that cannot answer. Pull {path}.addressable_data(0) to get the other shards."
        )
    whole = np.empty(shape, next(iter(known.values())).dtype)
    for index, data in known.items():
        whole[tuple(slice(*bounds) for bounds in index)] = data
    return whole


def push(ranks: Ranks, name: str, value: object) -> str:
    free = _free(ranks)
    try:
        ranks.call(Assign(name, value), free)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise AllranksError(f"{name} cannot be sent: {error}. Create it in an %%allranks cell instead.") from None
    return f"sent {name} to {label(free)}"


def _free(ranks: Ranks) -> list[int]:
    free = ranks.free
    if not free:
        raise AllranksError("All ranks are busy, stuck or dead. See `%ranks status`, and try `%ranks recover`.")
    return free


def _ask(ranks: Ranks, request: EngineRequest[Reply]) -> tuple[dict[int, Reply | None], list[str]]:
    """Each free rank's answer, None where the expression fails, and remarks on the ranks that gave none."""
    futures = {rank: ranks.call_rank(rank, request) for rank in _free(ranks)}
    answers: dict[int, Reply | None] = dict.fromkeys(futures)
    errors = {}
    for rank, future in futures.items():
        try:
            answers[rank] = ranks.gather({rank: future})[rank]
        except AllranksError as error:
            errors[rank] = str(error)
    remarks = [f"On {label(group)}: {errors[group[0]]}" for group in alike(errors)]
    if len(errors) == len(futures):
        raise AllranksError("\n".join(remarks))
    others = set(ranks.everyone) - futures.keys()
    if others:
        remarks.append(f"Left out as busy, stuck or dead: {label(others)}.")
    return answers, remarks


def _by_path(answers: Mapping[int, Leaves[Leaf] | None]) -> Iterator[tuple[str, dict[int, Leaf | None]]]:
    """Each path that some rank has, with every rank's leaf there, or None."""
    leaves = {rank: answer.by_path if answer else {} for rank, answer in answers.items()}
    for path in dict.fromkeys(path for own in leaves.values() for path in own):
        yield path, {rank: own.get(path) for rank, own in leaves.items()}


def _cut_short(answers: Mapping[int, Leaves[Leaf] | None]) -> list[str]:
    names = {name for answer in answers.values() if answer for name in answer.cut_short}
    return [f"{name} has too many parts to show in full. Name one of them to see it." for name in sorted(names)]


def _table(header: list[str], blocks: list[_Block], remarks: list[str]) -> RankTable:
    differing = [row for block in blocks if block.differs for row in block.rows]
    equal = [row for block in blocks if not block.differs for row in block.rows]
    if not (blocks or remarks):
        remarks = ["There are no arrays here."]
    return RankTable(header, differing + equal, range(len(differing)), "\n".join(remarks))
