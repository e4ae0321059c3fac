"""Sketch the arrays of each launch, and write it to the sketchbook once the devices have sent their sketches.

A launch and its sketches get their numbers only with its results, so one that raises leaves no gap.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from msgspec.structs import replace

from allranks.arrays.leaves import plain_array
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.numbers import shards
from allranks.rank.probes.jax.numbers.functions import FollowedFunction
from allranks.rank.probes.jax.private.keys import has_key_type
from allranks.rank.probes.recorder import Recorder
from allranks.rank.probes.sketchbook import sketchbook_of
from allranks.trace.entries.numbers import Profile, Rounding

_PROFILED_LAUNCHES = 2  # of each function. A fault in its data mostly shows by then.
_MOST_PROFILES = 32  # of a launch's inputs, and of its results


@dataclass
class Launch:
    """One that is yet to be written. It keeps no array alive."""

    function: FollowedFunction
    site: int
    is_last: bool  # that `diff` wants of this run
    inputs: list[Any]  # the number of each one's sketch; for a new one None, until the results are there
    rows: shards.Rows = field(default_factory=shards.Rows)  # of the new inputs, and then of the results
    new_arrays: dict[int, weakref.ref[Any]] = field(default_factory=dict)  # JAX's among the new inputs, by row
    built_at: list[tuple[int, int]] = field(default_factory=list)  # as in `Sketches`
    profiles: list[Profile] = field(default_factory=list)  # their `sketch` is a row
    rounding: Rounding | None = None

    @property
    def is_profiled(self) -> bool:
        return self.is_last or (self.function.launches <= _PROFILED_LAUNCHES and not self.function.entry.is_of_jax)

    def add_profiles(self, by_row: Mapping[int, Any]) -> None:
        """Of many, take the last: data comes after the weights, and a loss after the state."""
        rows = [row for row, data in by_row.items() if not has_key_type(data)]
        for row in rows[-_MOST_PROFILES:]:
            if profile := shards.profile(by_row[row], row):
                self.profiles.append(profile)


class LaunchWriter:
    """Serves one cell."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._book = recorder, sketchbook_of(recorder)
        self._sketched: ByArray[int] = ByArray()  # the number of each array's sketch
        self._built_at: ByArray[int] = ByArray()
        self._unwritten: deque[Launch] = deque()

    def note_built(self, array: Any, site: int) -> None:
        self._built_at[plain_array(array)] = site

    @property
    def _next_call(self) -> int:
        return self._book.calls + len(self._unwritten)

    @property
    def is_at_last_call(self) -> bool:
        return self._book.is_last(self._next_call)

    def take_inputs(self, function: FollowedFunction, site: int, inputs: Sequence[Any]) -> Launch:
        """Sketch the new ones. Most are results of earlier launches, and have their sketches."""
        launch = Launch(function, site, self.is_at_last_call, list(map(self._sketched.get, inputs)))
        positions = [position for position, number in enumerate(launch.inputs) if number is None]
        new = [inputs[position] for position in positions]
        launch.rows.add(shards.Plan(new, [function.entry.inputs[position].is_key for position in positions]), new)
        for row, (position, data) in enumerate(zip(positions, new)):
            if isinstance(data, jax.Array):  # any other may change
                launch.new_arrays[row] = weakref.ref(data)
            if built_at := self._built_at.get(plain_array(data)):
                launch.built_at.append((position, built_at))
        if launch.is_profiled:
            launch.add_profiles(dict(enumerate(new)))
        return launch

    def take_results(self, launch: Launch, results: Sequence[Any], only_profiled: int | None) -> None:
        function, first_row = launch.function, launch.rows.count
        if function.plan is None:
            function.plan = shards.Plan(results, [result.is_key for result in function.entry.results])
        launch.rows.add(function.plan, results)
        if only_profiled is not None:
            launch.add_profiles({first_row + only_profiled: results[only_profiled]})
        elif launch.is_profiled:
            launch.add_profiles(dict(enumerate(results, first_row)))
        self._enqueue(launch, results)

    def _enqueue(self, launch: Launch, results: Sequence[Any]) -> None:
        """Give the launch and its sketches their numbers."""
        first = self._book.sketches + sum(each.rows.count for each in self._unwritten)
        numbers = itertools.count(first)
        launch.inputs = [next(numbers) if number is None else number for number in launch.inputs]
        for row, reference in launch.new_arrays.items():
            if (array := reference()) is not None:
                self._sketched[array] = first + row
        for result, number in zip(results, numbers):
            if isinstance(result, jax.Array):
                self._sketched[result] = number
        for profile in launch.profiles:
            self._recorder.note(replace(profile, sketch=first + profile.sketch))
        if launch.rounding:
            self._recorder.note(replace(launch.rounding, call=self._next_call))
        self._unwritten.append(launch)

    def write(self, *, waits: bool) -> None:
        """Write the launches whose devices have sent their sketches."""
        while self._unwritten and (waits or self._unwritten[0].rows.is_ready):
            launch = self._unwritten[0]
            function, rows = launch.function, launch.rows.read()  # if this fails, no later launch takes its place
            function.id = function.id or self._book.function(function.entry)
            self._book.add(function.id, launch.site, rows, launch.inputs, launch.built_at)
            self._unwritten.popleft()
