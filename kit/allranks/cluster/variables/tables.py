"""Look at the ranks' variables side by side: `%ranks shapes` and `compare`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from allranks.arrays.gaps import largest_difference
from allranks.arrays.spelling import spell_number
from allranks.cluster.links.ranks import Ranks
from allranks.cluster.variables.asking import ask
from allranks.diagnosis.grouping import variants
from allranks.protocol.variables import (
    GetLayouts,
    GetLocalValues,
    GetSummaries,
    Leaf,
    LeafLayout,
    Leaves,
    Statistics,
    Summary,
)
from allranks.ranges import alike, spell

_STATISTICS = ("min", "max", "mean", "NaN", "Inf")
_UNDEFINED = "not defined"
_FEWEST_DIGITS, _MOST_DIGITS = 6, 17
_BYTES_AT_ONCE = 256 << 20


class RankTable(NamedTuple):
    """What a `%ranks` command shows."""

    header: list[str]
    rows: list[list[str]]
    marked: Collection[int]  # the rows to look at, such as those in which ranks differ
    caption: str = ""
    unknown: range = range(0)  # the rows that could not be compared, which come next


class _Block(NamedTuple):
    """The rows of one leaf."""

    differs: bool
    rows: list[list[str]]
    is_unknown: bool = False
    is_minor: bool = False  # shown only where there is nothing else


@dataclass
class _Version:
    """Ranks whose values of a leaf are equal, or close enough."""

    ranks: list[int]
    summary: Summary
    gap: float = 0.0  # the largest difference from the first version; NaN if the shapes differ

    def spell_gap(self) -> str:
        if math.isnan(self.gap):
            return "other shape"
        if self.gap:
            return f"{self.gap:.3g}"
        return ""


def shapes(ranks: Ranks, expression: str) -> RankTable:
    """Tabulate the shape, type and sharding of each leaf of an expression, or of all arrays if it is empty."""
    answers, remarks = ask(ranks, GetLayouts(expression))
    blocks = []
    for path, layouts in _by_path(answers, LeafLayout(_UNDEFINED)).items():
        rows = []
        for group, layout in variants(layouts):
            rows.append([path, spell(group), *msgspec.structs.astuple(layout)])
        blocks.append(_Block(len(rows) > 1, rows))
    header = ["leaf", "ranks", "global shape", "local shape", "dtype", "sharding"]
    return _table(header, blocks, [*remarks, *_cut_short(answers)])


class _Copies(NamedTuple):
    """The versions of one leaf, the most common first. Different shards of it are meant to differ, and are apart."""

    path: str
    versions: list[_Version]


def compare(ranks: Ranks, expression: str, rtol: float, atol: float) -> RankTable:
    """Tabulate the versions of each leaf of an expression. Numbers within the tolerances of NumPy count as one."""
    answers, remarks = ask(ranks, GetSummaries(expression))
    leaves: dict[str, list[_Copies]] = {}
    numeric: list[_Copies] = []
    for path, summaries in _by_path(answers, Summary("", _UNDEFINED)).items():
        leaves[path] = _copies(path, summaries)
        numeric += [copies for copies in leaves[path] if _differ_in_numbers(copies)]
    for batch in _batches(numeric):
        data = _fetch(ranks, expression, batch)
        for copies in batch:
            _merge_close(copies, data[copies.path], rtol, atol)

    blocks = [_block_of(path, leaf) for path, leaf in leaves.items()]
    if major := [block for block in blocks if not block.is_minor]:
        blocks = major
    header = ["leaf", "ranks", "value", *_STATISTICS, "largest difference"]
    return _table(header, blocks, [*remarks, *_cut_short(answers)])


def _block_of(path: str, leaf: list[_Copies]) -> _Block:
    versions: list[_Version] = []
    differs = False
    for copies in leaf:
        versions += copies.versions
        differs |= len(copies.versions) > 1

    digits = _digits_to_tell_apart(versions)
    rows = []
    is_unknown, is_minor = False, True
    for version in versions:
        summary = version.summary
        rows.append([path, spell(version.ranks), *_columns(summary, digits), version.spell_gap()])
        differs |= summary.shown == _UNDEFINED
        is_unknown |= summary.digest is None
        is_minor &= summary.is_minor
    if differs:
        return _Block(True, rows)
    if is_unknown:
        return _Block(False, rows, is_unknown=True)
    return _Block(False, rows, is_minor=is_minor)


def _copies(path: str, summaries: Mapping[int, Summary]) -> list[_Copies]:
    found = []
    for holders in alike(summaries, lambda summary: summary.shards):
        groups = alike({rank: summaries[rank] for rank in holders}, _identity)
        groups.sort(key=len, reverse=True)
        found.append(_Copies(path, [_Version(group, summaries[group[0]]) for group in groups]))
    return found


def _identity(summary: Summary) -> object:
    """What equal leaves have in common. The text of numbers holds their type, but an object's may hold anything."""
    is_object = summary.digest and not summary.statistics
    if is_object:
        return summary.digest, ""
    return summary.digest, summary.shown


def _differ_in_numbers(copies: _Copies) -> bool:
    return len(copies.versions) > 1 and all(version.summary.statistics for version in copies.versions)


def _batches(leaves: list[_Copies]) -> Iterator[list[_Copies]]:
    """Split the leaves into batches that the notebook's memory can hold. Each takes one round trip."""
    batch: list[_Copies] = []
    size = 0
    for copies in leaves:
        batch.append(copies)
        size += sum(version.summary.size for version in copies.versions)
        if size >= _BYTES_AT_ONCE or copies is leaves[-1]:
            yield batch
            batch, size = [], 0


def _fetch(ranks: Ranks, expression: str, leaves: list[_Copies]) -> dict[str, dict[int, np.ndarray]]:
    """The numbers of each version, by path and by the first of its ranks."""
    wanted = defaultdict(list)
    for copies in leaves:
        for version in copies.versions:
            wanted[version.ranks[0]].append(copies.path)
    futures = {rank: ranks.call_rank(rank, GetLocalValues(expression, paths)) for rank, paths in wanted.items()}
    data: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for rank, answer in ranks.gather(futures).items():
        for path, values in answer.by_path.items():
            data[path][rank] = values
    return data


def _merge_close(copies: _Copies, data: Mapping[int, np.ndarray], rtol: float, atol: float) -> None:
    """Measure how far the versions are apart, and join those that are within tolerance."""

    def is_close(own: np.ndarray, other: np.ndarray) -> bool:
        if rtol == atol == 0:
            return False
        return own.shape == other.shape and np.allclose(own, other, rtol, atol, equal_nan=True)

    first, *others = copies.versions
    kept, usual = [first], data[first.ranks[0]]
    for version in others:
        own = data[version.ranks[0]]
        version.gap = math.nan
        if own.shape == usual.shape:
            version.gap = largest_difference(usual, own)
        for known in kept:
            if is_close(own, data[known.ranks[0]]):
                known.ranks = known.ranks + version.ranks
                known.gap = max(known.gap, version.gap)
                break
        else:
            kept.append(version)
    copies.versions[:] = kept


def _digits_to_tell_apart(versions: list[_Version]) -> int:
    statistics = {version.summary.statistics for version in versions if version.summary.statistics}
    if len(statistics) < 2:
        return _FEWEST_DIGITS
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
        spelled = {_spell_statistics(each, digits) for each in statistics}
        if len(spelled) == len(statistics):
            return digits
    return _FEWEST_DIGITS


def _spell_statistics(statistics: Statistics, digits: int) -> tuple[str, ...]:
    return tuple(spell_number(number, digits) for number in msgspec.structs.astuple(statistics))


def _columns(summary: Summary, digits: int) -> list[str]:
    if summary.statistics is None:
        return [summary.shown] + [""] * len(_STATISTICS)
    return [summary.shown, *_spell_statistics(summary.statistics, digits)]


def _by_path(answers: Mapping[int, Leaves[Leaf] | None], undefined: Leaf) -> dict[str, dict[int, Leaf]]:
    """For each path that some rank has, every rank's leaf there, or else `undefined`."""
    by_path: dict[str, dict[int, Leaf]] = {}
    for rank, answer in answers.items():
        if answer is None:
            continue
        for path, leaf in answer.by_path.items():
            if path not in by_path:
                by_path[path] = dict.fromkeys(answers, undefined)
            by_path[path][rank] = leaf
    return by_path


def _cut_short(answers: Mapping[int, Leaves[Leaf] | None]) -> list[str]:
    names = set()
    for answer in answers.values():
        if answer:
            names.update(answer.cut_short)
    return [f"{name} has too many parts to show in full. Name one of them to see it." for name in sorted(names)]


def _table(header: list[str], blocks: list[_Block], remarks: list[str]) -> RankTable:
    """Put the rows that differ first, then those that could not be compared."""
    differing, unknown, equal = [], [], []
    for block in blocks:
        if block.differs:
            differing += block.rows
        elif block.is_unknown:
            unknown += block.rows
        else:
            equal += block.rows
    if not (blocks or remarks):
        remarks = ["There are no arrays here."]
    doubtful = range(len(differing), len(differing) + len(unknown))
    return RankTable(header, differing + unknown + equal, range(len(differing)), "\n".join(remarks), doubtful)
