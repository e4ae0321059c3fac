"""Follow every program's launches, also on one device, and have their inputs and results sketched."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

import jax

from allranks.arrays.leaves import plain_array
from allranks.protocol.checks import Rerun
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.jax.identity import ByArray
from allranks.rank.probes.jax.numbers import shards, twins
from allranks.rank.probes.jax.numbers.functions import FollowedFunction, describe
from allranks.rank.probes.jax.numbers.twins import NoTwin
from allranks.rank.probes.jax.observers import Follower, JaxObserver
from allranks.rank.probes.jax.private import dispatching, functions
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.private.keys import has_key_type
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values.host_data import hook_builders
from allranks.rank.probes.jax.walk import first_line
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.rank.probes.sketchbook import sketchbook_of
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.numbers import STOPPED, Inside, Rounding
from allranks.verbose import tolerate

_PROFILED_LAUNCHES = 2  # of each function. A fault in its data mostly shows by then.
_MOST_PROFILES = 32  # of one launch
_FAILED = STOPPED + " at a launch of {name}, which it could not read. Later ones are not compared."


@dataclass
class _Launch:
    """One whose sketches are yet to be written."""

    function: FollowedFunction
    site: int
    call: int  # its number in the sketchbook
    rows: shards.Rows = field(default_factory=shards.Rows)
    inputs: list[int] = field(default_factory=list)
    built_at: list[tuple[int, int]] = field(default_factory=list)
    to_profile: dict[int, Any] = field(default_factory=dict)  # arrays, by the number of their sketch


class NumberWatch(JaxObserver):
    """Is among the `observers` only during cells with --numbers."""

    def __init__(self, recorder: Recorder, sites: Sites, observers: list[JaxObserver], patches: Patches) -> None:
        self._recorder, self._sites, self._observers = recorder, sites, observers
        self._book = sketchbook_of(recorder)
        self._current_stack = dispatching.stack_reader()
        self._hooks = Patches()
        patches.on_undo(self._hooks.undo)
        self._functions: dict[int, FollowedFunction | None] = {}  # by `Executable.key`
        self._rerun = Rerun()
        self._forget_arrays()

    def _forget_arrays(self) -> None:
        self._sketched: ByArray[int] = ByArray()  # the number of each array's sketch
        self._built_at: ByArray[int] = ByArray()
        self._launch: _Launch | None = None  # between `before` and `after`
        self._unwritten: deque[_Launch] = deque()
        self._has_failed = False
        self._is_paused = False

    def begin_cell(self) -> None:
        was_on, checks = self in self._observers, self._recorder.checks
        self._hooks.undo()
        if was_on or checks.numbers:
            dispatching.forget_dispatch()
        if not checks.numbers:
            return
        self._book.begin_cell()
        self._rerun = checks.rerun or Rerun(measures_rounding=True)
        self._observers.append(self)
        self._hooks.on_undo(self._switch_off)
        hook_builders(self._hooks, self._note_built, "device_put")
        if self._rerun.is_nudged:
            functions.replace_jaxprs(self._hooks, self._nudged)

    def end_cell(self) -> None:
        if self not in self._observers:
            return
        with self._guarded("the cell's last function"):
            self._write(waits=True)
        self._hooks.undo()
        dispatching.forget_dispatch()

    def _switch_off(self) -> None:
        self._observers.remove(self)
        self._functions.clear()
        self._forget_arrays()
        shards.forget()

    def python_launch(self, executable: Executable, program: Program | None, arguments: Sequence[object]) -> None:
        if executable.key in self._functions or not self._is_wanted():
            return
        self._functions[executable.key] = None
        weakref.finalize(executable.owner, self._functions.pop, executable.key, None).atexit = False
        with self._guarded(executable.name):
            function = self._functions[executable.key] = describe(executable, arguments)
            # Now, since a long compilation after the launch has its record would look like a hang.
            if function and function.wants_twin(self._rerun):
                with self._measuring(function, self._next_call):
                    function.twin.prepare(executable.kept(arguments)[function.constants :])
                    function.has_twin = True

    def needs_python(self, key: int) -> bool:
        return key not in self._functions  # as when another thread has launched it first

    def follower(self, key: int) -> Follower | None:
        if function := self._functions.get(key):
            return _Follower(self, function)
        return None

    def _is_wanted(self) -> bool:
        """Whether a launch from here is the program's own."""
        recorder = self._recorder
        if self._has_failed or self._is_paused or self._book.is_full or get_ident() != recorder.thread:
            return False
        return not (recorder.replaying or recorder.looking or recorder.tracing)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pass over the launches that this thread makes meanwhile."""
        was_paused = self._is_paused
        if get_ident() == self._recorder.thread:
            self._is_paused = True
        try:
            yield
        finally:
            if get_ident() == self._recorder.thread:
                self._is_paused = was_paused

    def _note_built(self, array: Any) -> None:
        if self._is_wanted():
            self._built_at[plain_array(array)] = self._sites.here((), self._current_stack())[0]

    def _nudged(self, jaxpr: Any) -> Any:
        with tolerate("nudge a program", Exception), self._unrecorded():
            return twins.nudged_for_good(jaxpr)
        return jaxpr

    # One launch

    def take_inputs(self, function: FollowedFunction, inputs: Sequence[Any]) -> None:
        if not self._is_wanted():
            return
        inputs = inputs[function.constants :]
        site, _ = self._sites.here((), self._current_stack())
        with self._guarded(function.entry.name):
            self._write(waits=False)
            function.launches += 1
            launch = self._launch = _Launch(function, site, self._next_call)
            self._sketch_new_inputs(launch, inputs)
            self._write_profiles(launch)
            self._run_twin(launch, inputs)

    def take_results(self, results: Sequence[Any]) -> None:
        launch = self._launch
        if launch is None or not self._is_wanted():
            return
        with self._guarded(launch.function.entry.name):
            function = launch.function
            if function.plan is None:
                are_keys = [described.is_key for described in function.entry.results]
                function.plan = shards.Plan(results, are_keys)
            first = self._sketch(launch, function.plan, results)
            if self._book.is_last(launch.call) and self._rerun.result is not None:
                launch.to_profile = {first + self._rerun.result: results[self._rerun.result]}
            self._write_profiles(launch)
            self._launch = None
            self._unwritten.append(launch)
            self._write(waits=self._book.is_last(launch.call))
        if self._book.is_last(launch.call):
            sys.exit()

    @property
    def _next_call(self) -> int:
        return self._book.calls + len(self._unwritten)

    def _next_sketch(self, launch: _Launch) -> int:
        return self._book.sketches + sum(each.rows.count for each in self._unwritten) + launch.rows.count

    def _sketch_new_inputs(self, launch: _Launch, inputs: Sequence[Any]) -> None:
        """Most inputs are results of earlier launches, and have their sketches."""
        known = list(map(self._sketched.get, inputs))
        new = [position for position, number in enumerate(known) if number is None]
        values = [inputs[position] for position in new]
        plan = shards.Plan(values, [launch.function.entry.inputs[position].is_key for position in new])
        numbers = itertools.count(self._sketch(launch, plan, values))
        launch.inputs = [next(numbers) if number is None else number for number in known]
        for position, data in zip(new, values):
            if built_at := self._built_at.get(plain_array(data)):
                launch.built_at.append((position, built_at))

    def _sketch(self, launch: _Launch, plan: shards.Plan, values: Sequence[Any]) -> int:
        """Add the sketches of some arrays to a launch, and return the number of the first."""
        first = self._next_sketch(launch)
        with self._unrecorded():  # a device's program may have to be lowered
            launch.rows.add(plan, values)
        for number, data in enumerate(values, first):
            if isinstance(data, jax.Array):  # any other may change
                self._sketched[data] = number
        if self._is_profiled(launch):
            launch.to_profile = {number: data for number, data in enumerate(values, first) if not has_key_type(data)}
        return first

    def _is_profiled(self, launch: _Launch) -> bool:
        if self._book.is_last(launch.call):
            return True
        return launch.function.launches <= _PROFILED_LAUNCHES and not launch.function.entry.is_of_jax

    def _write_profiles(self, launch: _Launch) -> None:
        """Of many, take the last: data comes after the weights, and a loss after the state."""
        for number, data in list(launch.to_profile.items())[-_MOST_PROFILES:]:
            if profile := shards.profile(data, number):
                self._recorder.note(profile)
        launch.to_profile.clear()

    def _run_twin(self, launch: _Launch, inputs: Sequence[Any]) -> None:
        function, rerun = launch.function, self._rerun
        if self._book.is_last(launch.call) and rerun.result is not None:
            try:
                with self._unrecorded():
                    self._recorder.note(function.twin.inside(inputs, rerun.result, rerun.drifts))
            except Exception as error:  # all ranks fail alike
                self._recorder.note(Inside(obstacle=_obstacle(error)))
        elif function.is_due_for_rounding:
            with self._measuring(function, launch.call):
                self._recorder.note(function.twin.rounding(launch.call, inputs))

    @contextlib.contextmanager
    def _measuring(self, function: FollowedFunction, call: int) -> Iterator[None]:
        """If a twin fails, say why and do without it."""
        try:
            with self._unrecorded():
                yield
        except Exception as error:  # all ranks fail alike
            function.has_twin = False
            self._recorder.note(Rounding(call, obstacle=_obstacle(error)))

    def _write(self, *, waits: bool) -> None:
        """Write the launches whose devices have sent their sketches."""
        while self._unwritten and (waits or self._unwritten[0].rows.is_ready):
            launch = self._unwritten.popleft()
            function = launch.function
            function.id = function.id or self._book.function(function.entry)
            self._book.add(function.id, launch.site, launch.rows.read(), launch.inputs, launch.built_at)

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        self._recorder.looking = True
        try:
            yield
        finally:
            self._recorder.looking = False

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Keep our errors from the program. Those of a failed launch reach it when it reads the results itself."""
        with tolerate(f"sketch a launch of {name}", RuntimeError, Exception):
            yield
            return
        self._has_failed = True
        self._recorder.note(Problem(_FAILED.format(name=name), self._recorder.cell))


@dataclass(frozen=True)
class _Follower:
    watch: NumberWatch
    function: FollowedFunction

    def before(self, inputs: Sequence[object]) -> None:
        self.watch.take_inputs(self.function, inputs)

    def after(self, results: Sequence[object]) -> None:
        self.watch.take_results(results)

    def around(self, inputs: Sequence[object], launch: Callable[[], Sequence[object]]) -> Sequence[object]:
        self.before(inputs)
        with self.watch.paused():
            results = launch()
        self.after(results)
        return results


def _obstacle(error: Exception) -> str:
    if isinstance(error, NoTwin):
        return str(error)
    with tolerate("run a program's twin", jax.errors.JaxRuntimeError, Exception):
        raise error
    return f"JAX would not run it so ({first_line(error)})"
