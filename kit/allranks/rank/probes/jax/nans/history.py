"""What is known of the arrays that enter a launch: whether their NaNs were meant, are yet to be judged, or are old."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from allranks.arrays.leaves import is_host_data, is_jax_array
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.nans.origins import Value
from allranks.rank.probes.jax.nans.replay import CannotRun, Replay
from allranks.rank.probes.jax.private import backends
from allranks.rank.probes.jax.private.jaxprs import JaxprCall
from allranks.rank.probes.jax.walk import Context, is_jax_function
from allranks.trace.entries.nans import Nan


class Step(NamedTuple):
    """A launch whose results are not finite."""

    launch: JaxprCall
    entry: Nan
    sources: Mapping[int, StepOutput]  # by argument, for those that are yet to be judged
    function: str = ""  # the function of JAX's that made this launch, outside `jit`

    @property
    def arguments(self) -> tuple[Any, ...]:
        """As they went in."""
        return tuple(self.launch.overwritten.get(id(data), data) for data in self.launch.arguments)


class StepOutput(NamedTuple):
    """Where an array that is yet to be judged came from."""

    step: Step
    output: int


class ArrayHistory:
    """`from_hosts` has the arrays that were built from each host's own data."""

    def __init__(self, from_hosts: Container[object]) -> None:
        self._from_hosts = from_hosts
        self._meant: ByArray[bool] = ByArray()
        self._unjudged: ByArray[StepOutput | None] = ByArray()
        self._old: ByArray[bool] = ByArray()

    def begin_cell(self, *, is_on: bool) -> None:
        self._unjudged, self._old = ByArray(), ByArray()
        if is_on and backends.backend_is_up():
            for array in jax.live_arrays():
                self._old[array] = True

    def is_leftover(self, array: object) -> bool:
        """Whether an earlier cell has computed it."""
        return bool(self._old.get(array)) and array not in self._from_hosts

    def mark_as_meant(self, arrays: Sequence[Any]) -> None:
        for array in filter(is_jax_array, arrays):
            self._meant[array], self._unjudged[array] = True, None

    def note_copy(self, original: object, copy: object) -> None:
        if self._meant.get(original):
            self.mark_as_meant([copy])

    def leave_unjudged(self, step: Step, results: Sequence[Any]) -> None:
        for array, output in zip(results, step.launch.outputs):
            if is_jax_array(array):
                self._unjudged[array] = StepOutput(step, output)

    def source(self, array: object) -> StepOutput | None:
        return self._unjudged.get(array)

    def sources(self, launch: JaxprCall) -> dict[int, StepOutput]:
        """By argument, for those that are yet to be judged."""
        sources = {}
        for index, data in enumerate(launch.arguments):
            if source := self.source(data):
                sources[index] = source
        return sources

    def replay(self, last: Step, replay: Replay) -> list[Value]:
        """Run a launch again, after the unjudged ones that led to it. Returns the outputs of its jaxpr."""
        known: dict[int, list[Value]] = {}

        def run(step: Step) -> list[Value]:
            if id(step) not in known:
                earlier = {}
                for index, source in step.sources.items():
                    earlier[index] = run(source.step)[source.output]
                arguments = self._arguments(step, earlier, replay)
                known[id(step)] = replay.run(step.launch.jaxpr, arguments, _context(step, is_last=step is last))
            return known[id(step)]

        return run(last)

    def _arguments(self, step: Step, earlier: Mapping[int, Value], replay: Replay) -> list[Value]:
        launch = step.launch
        for data in launch.arguments:
            if not is_jax_array(data) and not is_host_data(data):
                raise CannotRun("the launch may have changed its own arguments", [])
        is_of_jax = is_jax_function(launch.jaxpr)
        names = dict(enumerate(launch.argument_names))
        values = []
        for index, (given, data) in enumerate(zip(launch.arguments, step.arguments)):
            if index in earlier:
                values.append(earlier[index])
                continue
            is_meant = bool(self._meant.get(given))
            if is_of_jax and _is_number(data):  # as in jnp.where(ok, x, jnp.nan)
                is_meant = True
            # Ranks that replay together cannot go into what only some have left unjudged. Those do that afterwards.
            if self.source(given):
                is_meant = True
            values.append(replay.argument(names.get(index) or f"argument {index}", data, is_meant=is_meant))
        return values


def _is_number(data: Any) -> bool:
    return not is_jax_array(data) and not np.ndim(data)


def _context(step: Step, *, is_last: bool) -> Context:
    if is_last and not step.sources:
        return Context().inside(step.launch.jaxpr)
    places = tuple((frame.file, frame.line, frame.function, 0) for frame in step.entry.frames)
    return Context(places, function=step.function).inside(step.launch.jaxpr)
