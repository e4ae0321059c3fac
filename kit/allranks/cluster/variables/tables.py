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
from allranks.protocol.variables import GetLayouts, GetLocalValues, GetSummaries, Layout, Leaf, Leaves, Summary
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


@dataclass
class _Version:
    """Ranks whose values of a leaf are equal, or close enough."""

    ranks: list[int]
    summary: Summary
    gap: float = 0.0  # the largest difference from the first version; NaN if the shapes differ

    def spell_gap(self) -> str:
        if math.isnan(self.gap):
            return "other shape"
        return f"{self.gap:.3g}" if self.gap else ""


def shapes(ranks: Ranks, expression: str) -> RankTable:
    answers, remarks = ask(ranks, GetLayouts(expression))
    blocks = []
    for path, by_rank in _by_path(answers):
        layouts = {rank: layout or Layout(_UNDEFINED) for rank, layout in by_rank.items()}
        rows = [[path, spell(group), *msgspec.structs.astuple(layouts[group[0]])] for group in alike(layouts)]
        blocks.append(_Block(len(rows) > 1, rows))
    header = ["leaf", "ranks", "global shape", "local shape", "dtype", "sharding"]
    return _table(header, blocks, [*remarks, *_cut_short(answers)])


class _Copies(NamedTuple):
    """The versions of one leaf, the most common first. Different shards of it are meant to differ, and are apart."""

    path: str
    versions: list[_Version]


def compare(ranks: Ranks, expression: str, rtol: float, atol: float) -> RankTable:
    answers, remarks = ask(ranks, GetSummaries(expression))
    leaves = {path: _copies(path, by_rank) for path, by_rank in _by_path(answers)}
    numeric = [copies for leaf in leaves.values() for copies in leaf if _differ_in_numbers(copies)]
    for batch in _batches(numeric):
        data = _fetch(ranks, expression, batch)
        for copies in batch:
            _merge_close(copies, data[copies.path], rtol, atol)
    blocks: list[_Block] = []
    minor: list[_Block] = []
    for path, leaf in leaves.items():
        versions = [version for copies in leaf for version in copies.versions]
        summaries = [version.summary for version in versions]
        differs = any(len(copies.versions) > 1 for copies in leaf) or any(s.shown == _UNDEFINED for s in summaries)
        is_unknown = any(summary.digest is None for summary in summaries)
        digits = _digits_to_tell_apart(summaries)
        rows = [[path, spell(each.ranks), *_columns(each.summary, digits), each.spell_gap()] for each in versions]
        is_minor = all(summary.is_minor for summary in summaries) and not (differs or is_unknown)
        (minor if is_minor else blocks).append(_Block(differs, rows, is_unknown and not differs))
    header = ["leaf", "ranks", "value", *_STATISTICS, "largest difference"]
    return _table(header, blocks or minor, [*remarks, *_cut_short(answers)])


def _copies(path: str, by_rank: Mapping[int, Summary | None]) -> list[_Copies]:
    summaries = {rank: summary or Summary("", _UNDEFINED) for rank, summary in by_rank.items()}
    found = []
    for holders in alike(summaries, lambda summary: summary.shards):
        groups = alike({rank: summaries[rank] for rank in holders}, _identity)
        groups.sort(key=len, reverse=True)
        found.append(_Copies(path, [_Version(group, summaries[group[0]]) for group in groups]))
    return found


def _identity(summary: Summary) -> object:
    """The text of an object may hold more than its value. That of numbers holds their type."""
    return summary.digest, summary.shown if summary.statistics or not summary.digest else ""


def _differ_in_numbers(copies: _Copies) -> bool:
    return len(copies.versions) > 1 and all(version.summary.statistics for version in copies.versions)


def _batches(leaves: list[_Copies]) -> Iterator[list[_Copies]]:
    """One round trip serves any number of leaves, but the notebook's memory is limited."""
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
        return bool(rtol or atol) and own.shape == other.shape and np.allclose(own, other, rtol, atol, equal_nan=True)

    first, *others = copies.versions
    kept, usual = [first], data[first.ranks[0]]
    for version in others:
        own = data[version.ranks[0]]
        version.gap = largest_difference(usual, own) if own.shape == usual.shape else math.nan
        close = next((each for each in kept if is_close(own, data[each.ranks[0]])), None)
        if close:
            close.ranks, close.gap = close.ranks + version.ranks, max(close.gap, version.gap)
        else:
            kept.append(version)
    copies.versions[:] = kept


def _digits_to_tell_apart(summaries: list[Summary]) -> int:
    statistics = {msgspec.structs.astuple(summary.statistics) for summary in summaries if summary.statistics}
    for digits in range(_FEWEST_DIGITS, _MOST_DIGITS + 1):
        spelled = {tuple(spell_number(number, digits) for number in numbers) for numbers in statistics}
        if len(spelled) == len(statistics):
            return digits
    return _FEWEST_DIGITS


def _columns(summary: Summary, digits: int) -> list[str]:
    if summary.statistics is None:
        return [summary.shown, *("" for _ in _STATISTICS)]
    return [summary.shown, *(spell_number(number, digits) for number in msgspec.structs.astuple(summary.statistics))]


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
    unknown = [row for block in blocks if block.is_unknown for row in block.rows]
    equal = [row for block in blocks if not (block.differs or block.is_unknown) for row in block.rows]
    if not (blocks or remarks):
        remarks = ["There are no arrays here."]
    doubtful = range(len(differing), len(differing) + len(unknown))
    return RankTable(header, differing + unknown + equal, range(len(differing)), "\n".join(remarks), doubtful)
