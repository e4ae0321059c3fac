"""One run's calls with the sketches of their whole arrays, added up from what each rank stored."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from allranks.trace import sketches
from allranks.trace.cell import Cell, RankNumbers
from allranks.trace.entries.base import Frame
from allranks.trace.entries.numbers import Inside, Profile, Rounding, SketchedArray, SketchedFunction, Sketches
from allranks.trace.tables import Site

_ANONYMOUS = re.compile(r"_*(lambda|unknown|unnamed\w*|fun|wrapped)_*|<.*")
_NOT_CODE = re.compile(r"\s+|#.*")
_LARGEST_ROUNDING = 1e150  # the square of a larger one may overflow

Key = tuple[str, str]  # the same for one function's calls in both runs


class Arrays(NamedTuple):
    """The sketches of a call's inputs, or of its results, with a row for each array."""

    rows: np.ndarray
    odd_rows: np.ndarray  # where ranks hold unequal copies: with the copy that departs most
    are_whole: np.ndarray  # all shards were sketched


class Leaves(NamedTuple):
    """A program's inputs, or its results."""

    arrays: tuple[SketchedArray, ...]
    first_rows: bytes  # their sketches at its first launch


class _RankCall(NamedTuple):
    number: int  # among the rank's calls
    entry: Sketches
    function: SketchedFunction
    inputs: np.ndarray  # the numbers of their sketches
    results: np.ndarray


class _RankTable:
    """A rank's calls, and all of its sketches as one matrix."""

    def __init__(self, stored: RankNumbers, functions: Mapping[int, SketchedFunction]) -> None:
        self.calls: list[_RankCall] = []
        self.roundings = {rounding.call: rounding for rounding in stored.roundings if _is_sound(rounding)}
        self.profiles = {profile.sketch: profile for profile in stored.profiles}
        self.is_damaged = False
        blocks, count = [np.zeros((0, sketches.ROW))], 0
        for entry in stored.calls:
            function, dtype = functions.get(entry.function), np.dtype("<f8" if entry.is_wide else "<f4")
            if function and function.is_mpi:
                continue
            length, rest = divmod(len(entry.rows), sketches.ROW * dtype.itemsize)
            if function is None or rest or entry.first != count or len(entry.inputs) != 4 * len(function.inputs):
                self.is_damaged = True  # a line was lost, so the later ones refer to unknown sketches
                break
            inputs, end = np.frombuffer(entry.inputs, "<u4"), count + length
            if length < len(function.results) or (inputs >= end).any():
                self.is_damaged = True
                break
            blocks.append(np.frombuffer(entry.rows, dtype).reshape(length, sketches.ROW))
            results = np.arange(end - len(function.results), end)
            self.calls.append(_RankCall(len(self.calls), entry, function, inputs, results))
            count = end
        self.rows = np.concatenate(blocks, dtype=np.result_type(*{block.dtype for block in blocks[1:]}, np.float32))
        self.rows[~np.isfinite(self.rows).all(axis=1)] = 0  # as for an array that could not be read


@dataclass(eq=False)
class SketchedCall:
    """A launch, as all ranks that made it saw it."""

    run: Run
    key: Key
    number: int = 0  # among the calls with that key, from 1
    by_rank: dict[int, _RankCall] = field(default_factory=dict)

    @functools.cached_property
    def _first(self) -> _RankCall:
        return self.by_rank[min(self.by_rank)]

    @property
    def function(self) -> SketchedFunction:
        return self._first.function

    @property
    def shapes(self) -> tuple[list[str], list[str]]:
        """Of its inputs, and of its results."""
        return [array.shape for array in self.function.inputs], [array.shape for array in self.function.results]

    @property
    def leaves(self) -> tuple[Leaves, Leaves]:
        """Its inputs, and its results."""
        return self.run.first_launches[self.function.id]._own_leaves

    @functools.cached_property
    def _own_leaves(self) -> tuple[Leaves, Leaves]:
        inputs = Leaves(self.function.inputs, self.inputs.rows.tobytes())
        return inputs, Leaves(self.function.results, self.results.rows.tobytes())

    @property
    def name(self) -> str:
        return self.key[0]

    @property
    def site(self) -> Site:
        return self.run.cell.tables.site(self._first.entry.site)

    @property
    def frame(self) -> Frame | None:
        return self.site.frame

    @property
    def numbers_on_ranks(self) -> dict[int, int]:
        """Its number among each rank's sketched calls."""
        return {rank: call.number for rank, call in self.by_rank.items()}

    @functools.cached_property
    def rounding(self) -> Rounding | None:
        """Each rank has estimated it from its own shards, so their squares are averaged."""
        first = self.run.tables[min(self.by_rank)].roundings.get(self._first.number)
        if first is None or not len(first.fine) == len(first.coarse) > 0:
            return first
        estimates = []
        for rank, call in self.by_rank.items():
            own = self.run.tables[rank].roundings.get(call.number)
            if own and len(own.fine) == len(own.coarse) == len(first.fine):
                estimates.append([own.fine, own.coarse])
        fine, coarse = np.sqrt(np.square(estimates).mean(axis=0)).tolist()
        return Rounding(first.call, tuple(fine), tuple(coarse))

    @property
    def is_alike_on_ranks(self) -> bool:
        return len({call.function.id for call in self.by_rank.values()}) == 1

    @functools.cached_property
    def inputs(self) -> Arrays:
        return _added_up(self.rows_by_rank(is_input=True))

    @functools.cached_property
    def results(self) -> Arrays:
        return _added_up(self.rows_by_rank(is_input=False))

    def rows_by_rank(self, *, is_input: bool) -> np.ndarray:
        """The stored rows, with an axis for the ranks and one for the arrays."""
        rows = []
        for rank, call in self.by_rank.items():
            if call.function.id == self.function.id:
                rows.append(self.run.tables[rank].rows[call.inputs if is_input else call.results])
        return np.array(rows, np.float64)

    @functools.cached_property
    def sources(self) -> list[Result | None]:
        """For each input: the result of an earlier call that it is."""
        makers = self.run.makers(min(self.by_rank))
        return [makers.get(number) for number in self._first.inputs.tolist()]

    def built_at(self, position: int) -> Site | None:
        """Where an input was made, if that is known."""
        if source := self.sources[position]:
            return source.call.site
        if site := dict(self._first.entry.built_at).get(position):
            return self.run.cell.tables.site(site)
        return None

    def profile(self, position: int, dimensions: Sequence[int], *, is_input: bool) -> list[np.ndarray] | None:
        """The bins of each axis of an array with these dimensions, if all of its shards have a profile."""
        if not self.is_alike_on_ranks:
            return None
        by_part: dict[float, Profile] = {}
        sizes = [8 * math.ceil(length / sketches.bin_width(length)) for length in dimensions]
        for rank, call in self.by_rank.items():
            table, number = self.run.tables[rank], int((call.inputs if is_input else call.results)[position])
            profile = table.profiles.get(number)
            if profile is None or list(map(len, profile.axes)) != sizes:
                return None
            by_part.setdefault(table.rows[number, sketches.PART], profile)
        by_axis = zip(*(profile.axes for profile in by_part.values()))
        return [np.nan_to_num(np.sum(list(map(np.frombuffer, parts)), axis=0)) for parts in by_axis]


class Result(NamedTuple):
    call: SketchedCall
    position: int


class Run:
    """The calls that a cell has sketched, in order."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        stored = {rank: seen.numbers for rank, seen in sorted(cell.ranks.items()) if seen.numbers}
        functions = {function.id: function for numbers in stored.values() for function in numbers.functions}
        self.tables = {rank: _RankTable(numbers, functions) for rank, numbers in stored.items()}
        self._makers: dict[int, dict[int, Result]] = {}
        self.calls = self._merged()
        self.first_launches = {call.function.id: call for call in reversed(self.calls)}  # by program
        for calls in by_key(self.calls).values():
            for number, call in enumerate(calls, 1):
                call.number = number

    def _merged(self) -> list[SketchedCall]:
        """Join the ranks' shares of each call. One that only some ranks make stays behind what they did before."""
        calls: dict[tuple[Key, bool, int], SketchedCall] = {}
        by_rank = defaultdict(list)
        for rank, table in self.tables.items():
            counts: Counter[tuple[Key, bool]] = Counter()
            for key, own in self._with_keys(table):
                kind = key, own.function.is_global  # a rank may also launch the function on its own
                counts[kind] += 1
                if (*kind, counts[kind]) not in calls:
                    calls[*kind, counts[kind]] = SketchedCall(self, key)
                call = calls[*kind, counts[kind]]
                call.by_rank[rank] = own
                by_rank[rank].append(call)
        order: dict[SketchedCall, float] = {call: max(call.numbers_on_ranks.values()) for call in calls.values()}
        for own_calls in by_rank.values():
            for before, call in itertools.pairwise(own_calls):
                order[call] = max(order[call], order[before] + 1 / len(own_calls))
        return sorted(order, key=order.__getitem__)

    def _with_keys(self, table: _RankTable) -> Iterator[tuple[Key, _RankCall]]:
        keys: dict[tuple[int, int], Key] = {}
        for call in table.calls:
            where = call.entry.function, call.entry.site
            if where not in keys:
                keys[where] = _key(call.function, self.cell.tables.site(call.entry.site))
            yield keys[where], call

    @property
    def damaged(self) -> list[int]:
        """The ranks that have stored sketches which cannot be read."""
        return [rank for rank, table in self.tables.items() if table.is_damaged]

    @functools.cached_property
    def devices(self) -> int:
        """The most that any launch used."""
        return max((call.function.devices for call in self.calls), default=1)

    @functools.cached_property
    def building_sites(self) -> list[Site]:
        """All at which an input was built from host data."""
        ids: set[int] = set()
        for table in self.tables.values():
            for call in table.calls:
                ids.update(site for _, site in call.entry.built_at)
        return [self.cell.tables.site(site) for site in ids]

    @property
    def inside(self) -> Inside | None:
        for seen in self.cell.ranks.values():
            if seen.numbers and seen.numbers.inside:
                return seen.numbers.inside
        return None

    def makers(self, rank: int) -> dict[int, Result]:
        """By the number of a rank's sketch: the result that it is of."""
        if rank not in self._makers:
            makers = self._makers[rank] = {}
            for call in self.calls:
                if own := call.by_rank.get(rank):
                    for position, number in enumerate(own.results.tolist()):
                        makers[number] = Result(call, position)
        return self._makers[rank]


def by_key(calls: Sequence[SketchedCall]) -> dict[Key, list[SketchedCall]]:
    grouped = defaultdict(list)
    for call in calls:
        grouped[call.key].append(call)
    return dict(grouped)


def _is_sound(rounding: Rounding) -> bool:
    return all(0 <= size < _LARGEST_ROUNDING for size in (*rounding.fine, *rounding.coarse))


def _key(function: SketchedFunction, site: Site) -> Key:
    """A name that says little gives way to that by which the line calls it, or else gets the code of that line."""
    if site.callee and not function.is_of_jax and _ANONYMOUS.fullmatch(function.name):
        return site.callee, ""
    frames: Sequence[Frame] = ()
    if function.is_of_jax or _ANONYMOUS.fullmatch(function.name):
        frames = site.frames[:1]
    return function.name, code_of(frames)


def code_of(frames: Sequence[Frame]) -> str:
    """The code of these lines, without comments and spaces."""
    return "\n".join(_NOT_CODE.sub("", frame.code) for frame in frames)


def _added_up(rows: np.ndarray) -> Arrays:
    """Add one copy of each part. `rows` has an axis for the ranks, and one for the arrays."""
    own, shares = rows[..., : sketches.LENGTH], rows[..., sketches.SHARE]
    if len(rows) == 1:
        return Arrays(own[0], own[0], _is_one(shares[0]))
    ranks, arrays = np.arange(len(rows))[:, np.newaxis], np.arange(rows.shape[1])
    first_holder = _first_holders(rows[..., sketches.PART].tobytes(), len(rows))
    is_first = first_holder == ranks
    whole = (own * is_first[..., np.newaxis]).sum(axis=0)
    departures = own - own[first_holder, arrays]
    oddest = np.abs(departures[..., sketches.SIGNED]).sum(axis=-1).argmax(axis=0)
    return Arrays(whole, whole + departures[oddest, arrays], _is_one((shares * is_first).sum(axis=0)))


def _is_one(shares: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(shares - 1) < 1e-5)


@functools.lru_cache(maxsize=256)
def _first_holders(parts: bytes, ranks: int) -> np.ndarray:
    """For each rank and array: the first rank that holds the same part. That is the same at each call."""
    by_rank = np.frombuffer(parts).reshape(ranks, len(parts) // 8 // ranks)
    holders = np.empty(by_rank.shape, int)
    for array, own in enumerate(by_rank.T):
        _, firsts, which = np.unique(own, return_index=True, return_inverse=True)
        holders[:, array] = firsts[which]
    return holders
