"""Follow every program's launches, also on one device: have their arrays sketched, and their twins run."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import numpy as np

from allranks.protocol.checks import Rerun
from allranks.rank.probes.callsite.sites import Sites
from allranks.rank.probes.jax.numbers import shards, twins, votes
from allranks.rank.probes.jax.numbers.functions import FollowedFunction, describe
from allranks.rank.probes.jax.numbers.writing import Launch, LaunchWriter
from allranks.rank.probes.jax.observers import Follower, JaxObserver
from allranks.rank.probes.jax.private import dispatching, functions
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values.host_data import hook_builders
from allranks.rank.probes.patching import Patches
from allranks.rank.probes.recorder import Recorder
from allranks.rank.probes.sketchbook import sketchbook_of
from allranks.trace.entries.cells import Problem
from allranks.trace.entries.numbers import STOPPED, Rounding
from allranks.verbose import tolerate

_FAILED = STOPPED + " at a launch of {name}, which it could not read. Later ones are not compared."


class NumberWatch(JaxObserver):
    """Is among the `observers` only during cells with --numbers.

    A rank that has stopped sketching still counts its launches, since its peers will ask whether to run a twin.
    """

    def __init__(self, recorder: Recorder, sites: Sites, observers: list[JaxObserver], patches: Patches) -> None:
        self._recorder, self._sites, self._observers = recorder, sites, observers
        self._book = sketchbook_of(recorder)
        self._current_stack = dispatching.stack_reader()
        self._hooks = Patches()
        patches.on_undo(self._hooks.undo)
        self._functions: dict[int, FollowedFunction | None] = {}  # by `Executable.key`
        self._rerun = Rerun()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._writer = LaunchWriter(self._recorder)
        self._launches: Counter[int] = Counter()  # by `FollowedFunction.signature`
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
        functions.keep_jaxprs_ahead_of_time(self._hooks)
        if self._rerun.is_nudged:
            functions.replace_jaxprs(self._hooks, self._nudged)

    def end_cell(self) -> None:
        if self not in self._observers:
            return
        with self._guarded("the cell's last function"):
            self._writer.write(waits=True)
        self._hooks.undo()
        dispatching.forget_dispatch()

    def _switch_off(self) -> None:
        self._observers.remove(self)
        self._functions.clear()
        self._start_afresh()
        shards.forget()
        votes.forget()

    def python_launch(self, executable: Executable, program: Program | None, arguments: Sequence[object]) -> None:
        if executable.key in self._functions or not self._is_users_launch():
            return
        function = None
        with self._guarded(executable.name):
            function = describe(executable, program, arguments)
            # Now, since a long compilation after the launch has its record would look like a hang.
            if function and function.wants_twin(self._rerun) and not self._has_stopped:
                function.twin.prepare(executable.kept(arguments)[function.constants :])
        self._functions[executable.key] = function
        weakref.finalize(executable.owner, self._functions.pop, executable.key, None).atexit = False

    def needs_python(self, key: int) -> bool:
        return key not in self._functions  # as when another thread has launched it first

    def follower(self, key: int) -> Follower | None:
        if function := self._functions.get(key):
            return _Follower(self, function)
        return None

    def _is_users_launch(self) -> bool:
        """Whether a launch from here is one of the cell's own. That must not depend on what other threads are at."""
        recorder, thread = self._recorder, get_ident()
        if thread != recorder.thread or thread in recorder.tracing:
            return False
        return not (self._is_paused or recorder.replaying or recorder.looking)

    @property
    def _has_stopped(self) -> bool:
        return self._has_failed or self._book.is_full

    def _note_built(self, array: Any) -> None:
        if self._is_users_launch() and not self._has_stopped:
            self._writer.note_built(array, self._site())

    def _site(self) -> int:
        return self._sites.here((), self._current_stack())[0]

    def _nudged(self, jaxpr: Any) -> Any:
        with tolerate("nudge a program", Exception), self._unrecorded():
            return twins.nudged_for_good(jaxpr)
        return jaxpr

    # One launch

    def before_launch(self, function: FollowedFunction, inputs: Sequence[Any]) -> Launch | None:
        """Sketch the inputs, which the launch may donate, and run the twin if it is due."""
        if not self._is_users_launch():
            return None
        inputs = inputs[function.constants :]
        function.launches += 1
        launch = None
        if not self._has_stopped:
            site = self._site()
            with self._guarded(function.entry.name):
                launch = self._writer.take_inputs(function, site, inputs)
        if launch and launch.is_last and self._rerun.result is not None:
            with self._guarded(function.entry.name):
                self._recorder.note(function.twin.inside(inputs, self._rerun.result, self._rerun.drifts))
        elif function.wants_twin(self._rerun) and _is_due(self._count(function)):
            with self._guarded(function.entry.name):
                rounding = self._measure_rounding(function, inputs)
                if launch:
                    launch.rounding = rounding
        return launch

    def after_launch(self, launch: Launch, results: Sequence[Any]) -> None:
        if self._has_stopped:
            return
        is_last = self._writer.is_at_last_call
        with self._guarded(launch.function.entry.name):
            self._writer.take_results(launch, results, self._rerun.result if is_last else None)
            self._writer.write(waits=is_last)
        if is_last:
            sys.exit()

    def around_launch(
        self, function: FollowedFunction, inputs: Sequence[Any], proceed: Callable[[], Sequence[object]]
    ) -> Sequence[object]:
        """Do both, and pass over the launches that JAX makes in between."""
        if not self._is_users_launch():
            return proceed()
        launch = self.before_launch(function, inputs)
        self._is_paused = True
        try:
            results = proceed()
        finally:
            self._is_paused = False
        if launch:
            self.after_launch(launch, results)
        return results

    def _count(self, function: FollowedFunction) -> int:
        """Count a launch. Ranks that meet count by program, since one of them may have compiled it twice."""
        if not function.signature:
            return function.launches
        self._launches[function.signature] += 1
        return self._launches[function.signature]

    def _measure_rounding(self, function: FollowedFunction, inputs: Sequence[Any]) -> Rounding:
        """Run the twin if all ranks that meet in it can."""
        twin = function.twin
        is_able = not (twin.obstacle or self._has_stopped)
        if function.meeting:
            is_able = votes.is_unanimous(function.meeting, is_able)
        if is_able:
            return twin.rounding(inputs)
        return Rounding(0, obstacle=twin.obstacle or "another rank could not run it twice")

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        """Keep what the cell's thread compiles meanwhile out of the trace."""
        recorder = self._recorder
        if recorder.looking or get_ident() != recorder.thread:
            yield
            return
        recorder.looking = True
        try:
            yield
        finally:
            recorder.looking = False

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Keep our errors from the program. Those of a failed launch reach it when it reads the results itself."""
        with tolerate(f"sketch a launch of {name}", RuntimeError, Exception):
            with self._unrecorded(), np.errstate(all="ignore"):
                yield
            return
        if not self._has_failed:
            self._has_failed = True
            self._recorder.note(Problem(_FAILED.format(name=name), self._recorder.cell))


@dataclass
class _Follower:
    watch: NumberWatch
    function: FollowedFunction
    launch: Launch | None = None  # of the cell's thread, between `before` and `after`
    thread: int = 0

    def before(self, inputs: Sequence[object]) -> None:
        if launch := self.watch.before_launch(self.function, inputs):
            self.launch, self.thread = launch, get_ident()

    def after(self, results: Sequence[object]) -> None:
        if self.launch and self.thread == get_ident():
            launch, self.launch = self.launch, None
            self.watch.after_launch(launch, results)

    def around(self, inputs: Sequence[object], launch: Callable[[], Sequence[object]]) -> Sequence[object]:
        return self.watch.around_launch(self.function, inputs, launch)


def _is_due(launch: int) -> bool:
    """Whether to measure the rounding at this launch: the 1st, 2nd, 4th, 16th, 64th and so on."""
    is_power_of_four = launch.bit_count() == 1 and launch.bit_length() % 2 == 1
    return is_power_of_four or launch == 2
