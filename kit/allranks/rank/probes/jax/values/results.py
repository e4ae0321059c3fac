"""Watch small replicated results, such as the loss, for the launch from which they stay NaN.

A launch only adds its few results to a queue. Another thread reads some of them once they are ready. So the host
never waits, and may run as far ahead as it likes. Only on CPUs, where reading waits for nothing, does a loop of very
fast launches read some itself.
"""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any

import jax
import numpy as np

from allranks.arrays.leaves import is_jax_array, is_sharded
from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private.executables import Executable
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values.host_data import HostData
from allranks.rank.probes.jax.values.reader import shards_of
from allranks.rank.probes.jax.values.series import LaunchSeries, QueuedLaunch, result_path
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.values import DigestRole
from allranks.trace.records import stack_of
from allranks.verbose import tolerate

_LARGEST_RESULT = 16  # elements
_MOST_RESULTS = 8  # of one program
_MOST_WEIGHTS = 2  # among those; each result costs a microsecond a launch, and weights turn NaN together
_MOST_INPUTS = 3
_INPUT_BYTES = 256 << 10  # of one launch, on this rank
_QUEUED_INPUT_BYTES = 32 << 20
_BATCH = 128  # launches; thousands of queued arrays would leave the processor's cache, and be slow to free


class ResultWatch(JaxObserver):
    """Queues the launches of the cell's thread, and has them followed in the thread of `Completions`."""

    def __init__(self, recorder: Recorder, completions: Completions, host_data: HostData) -> None:
        self._recorder, self._remind, self._host_data = recorder, completions.remind, host_data
        completions.add_routine(self._work_off)
        self._enabled = False
        self._series: dict[tuple[int, int], LaunchSeries] = {}  # by function and stack
        # Launches that have been followed. A new launch lets go of one, since that is far slower in another thread.
        self._spent: deque[QueuedLaunch] = deque()
        self._lock = threading.RLock()
        self._site = 0  # of the launch in progress
        self._inputs: Sequence[Any] = ()
        self._order = 0
        self._queued_bytes = 0

    def begin_cell(self) -> None:
        checks = self._recorder.checks
        with self._lock:
            self._enabled = checks.values and not checks.nans
            self._series, self._site, self._inputs = {}, 0, ()

    def end_cell(self) -> None:
        """Say how long each streak has lasted, and let go of all arrays. Call it once all launches have finished."""
        with self._lock:
            self._work_off(is_last=True)
            self._series = {}
            self._spent.clear()

    def python_launch(self, executable: Executable, program: Program | None, arguments: Sequence[object]) -> None:
        """Choose the inputs that may tell whose data brought a NaN in. A batch usually comes after the weights."""
        if not self._enabled or program is None or program.followed is not None:
            return
        shown: list[int] = []
        program.shown_bytes = 0
        for index, value in reversed(list(enumerate(executable.kept(arguments)))):
            if len(shown) == _MOST_INPUTS or not self._is_own_data(value):
                continue
            size = sum(shard.data.nbytes for shard in shards_of(value, index, DigestRole.SHARD))
            if program.shown_bytes + size <= _INPUT_BYTES:
                shown.append(index)
                program.shown_bytes += size
        program.shown = tuple(sorted(shown))

    def before(self, program: Program, inputs: Mapping[int, object], position: int, site: int) -> None:
        if not self._enabled:
            return
        self._site, self._inputs = site, ()
        if program.shown and self._queued_bytes < _QUEUED_INPUT_BYTES:
            self._queued_bytes += program.shown_bytes
            self._inputs = [inputs.get(index) for index in program.shown]

    def after(self, program: Program, results: Sequence[object]) -> None:
        site, inputs = self._site, self._inputs
        if not site or get_ident() != self._recorder.thread:
            return
        self._site, self._inputs = 0, ()
        if program.followed is None:
            program.followed = _choose_results(program, results)
        if not program.followed:
            program.shown = ()
            return
        key = program.function, stack_of(site)
        series = self._series.get(key)
        if series is None:
            series = self._series[key] = LaunchSeries(self._recorder, self._host_data)
        self._order += 1
        followed = [results[position] for position in program.followed]
        series.queue.append(QueuedLaunch(program, site, program.number, self._order, followed, inputs))
        length = len(series.queue)
        if length <= 1:  # from then on the routine goes on until the queue is empty
            self._remind()
        elif length % _BATCH == 0 and program.over_gloo:
            self._follow(series)
        try:  # noqa: SIM105
            self._spent.popleft()
        except IndexError:  # not `suppress`, which costs a microsecond
            pass

    def _is_own_data(self, value: Any) -> bool:
        return value in self._host_data and is_sharded(value) and not value.is_deleted() and _has_floats(value)

    def _work_off(self, *, is_last: bool = False) -> bool:
        """Follow the launches that have finished, and return whether that was all."""
        with self._lock:
            everything = list(self._series.values())
            self._spent.clear()
            for series in everything:
                if series.queue or is_last:
                    self._follow(series, is_last=is_last)
            self._queued_bytes = sum(_kept_bytes(list(series.queue)) for series in everything)
            return not self._spent and not any(series.queue for series in everything)

    def _follow(self, series: LaunchSeries, *, is_last: bool = False) -> None:
        with self._lock, jax.transfer_guard_device_to_host("allow"), tolerate("follow a launch's results", Exception):
            finished = series.follow(is_last=is_last)
            self._queued_bytes -= _kept_bytes(finished)
            self._spent += finished


def _kept_bytes(launches: list[QueuedLaunch]) -> int:
    return sum(launch.program.shown_bytes for launch in launches if launch.inputs)


def _has_floats(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, np.inexact))


def _is_small_and_replicated(result: Any) -> bool:
    return is_jax_array(result) and 0 < result.size <= _LARGEST_RESULT and result.sharding.is_fully_replicated


def _choose_results(program: Program, results: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the results to follow. Metrics stand in a branch of their own, and weights in a large one."""
    paths = [result_path(program, position) for position in range(len(results))]
    branches = [path.partition("]")[0] for path in paths]
    leaves = Counter(branches)
    candidates, model_branches = [], set()
    for position, result in enumerate(results):
        if _is_small_and_replicated(result) and _has_floats(result):
            candidates.append(position)
        elif is_jax_array(result) and result.size > _LARGEST_RESULT:
            model_branches.add(branches[position])

    def unlikeliness(position: int) -> tuple[bool, int, int, int]:
        return "loss" not in paths[position], leaves[branches[position]], results[position].size, -position

    metrics, weights = [], []
    for position in sorted(candidates, key=unlikeliness):
        if branches[position] in model_branches and results[position].ndim:
            weights.append(position)
        else:
            metrics.append(position)
    chosen = metrics + weights[:_MOST_WEIGHTS]
    return tuple(chosen[:_MOST_RESULTS])
