"""Follow the results of the launches from one place, and keep the trace up to date on their NaNs."""

from __future__ import annotations

import functools
import sys
import traceback
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from allranks.arrays.leaves import portable
from allranks.rank.probes import frames
from allranks.rank.probes.jax.completions import readiness
from allranks.rank.probes.jax.programs import Program
from allranks.rank.probes.jax.values.host_data import HostData
from allranks.rank.probes.jax.values.reader import shards_of
from allranks.rank.probes.jax.values.streaks import Streak, flaw_of
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.nans import HostInput, NanResult
from allranks.trace.entries.values import DigestRole
from allranks.trace.privacy import public_path
from allranks.verbose import tolerate

_MOST_SHOWN = 4  # elements of a last finite value


class QueuedLaunch(msgspec.Struct):
    program: Program
    site: int
    number: int
    order: int
    results: Sequence[Any]  # those that are `program.followed`
    inputs: Sequence[Any]  # those that are `program.shown`; empty if there was no room for them


class LaunchSeries:
    """The launches of one function from one stack. Elsewhere the same function may compute quite another number."""

    def __init__(self, recorder: Recorder, host_data: HostData) -> None:
        self._recorder, self._host_data = recorder, host_data
        self._is_direct = _is_called_by_user()
        self.queue: deque[QueuedLaunch] = deque()
        self._streaks: dict[str, Streak[QueuedLaunch]] = {}  # by the result's path
        self._written: dict[str, NanResult] = {}

    def follow(self, *, is_last: bool) -> list[QueuedLaunch]:
        """Take the launches that have finished from the queue, and return them."""
        launches = self._take_finished()
        for program in {id(launch.program): launch.program for launch in launches}.values():
            for path in _followed_paths(program):
                if path not in self._streaks:
                    self._streaks[path] = Streak(functools.partial(_read_result, path))
        for path, streak in self._streaks.items():
            streak.follow(launches)
            self._write(path, streak, is_last)
        return launches

    def _take_finished(self) -> list[QueuedLaunch]:
        """Empty the queue but for the launches that are still in flight. One series finishes in order."""
        queued = list(self.queue)
        while queued and any(readiness(array) is False for array in queued[-1].results):
            queued.pop()
        return [self.queue.popleft() for _ in queued]

    def _write(self, path: str, streak: Streak[QueuedLaunch], is_last: bool) -> None:
        """Keep the trace up to date until a streak is known to stay, and at the end."""
        written = self._written.get(path)
        first, latest = streak.first, streak.latest
        if written and (first is None or first.launch.number != written.first):
            self._recorder.note(replace(written, has_recovered=True))
            del self._written[path]
            written = None
        if not streak.is_notable or (written and written.stays and not is_last):
            return
        assert latest
        entry = replace(written or self._describe(path, streak), last=latest.launch.number, stays=streak.stays)
        if entry != written:
            self._written[path] = entry
            self._recorder.note(entry)

    def _describe(self, path: str, streak: Streak[QueuedLaunch]) -> NanResult:
        first, finite = streak.first, streak.last_finite
        assert first and finite
        return NanResult(
            cell=self._recorder.cell,
            operation=first.launch.program.operation,
            site=first.launch.site,
            path=public_path(path),
            order=first.launch.order,
            kind=first.flaw,
            first=first.launch.number,
            last_finite=finite.launch.number,
            finite_value=_spell(finite.data),
            has_gap=first.follows_gap,
            is_direct=self._is_direct,
            inputs=self._compare_inputs(first.launch, finite.launch),
        )

    def _compare_inputs(self, launch: QueuedLaunch, earlier: QueuedLaunch) -> tuple[HostInput, ...]:
        before = self._input_flaws(earlier)
        flaws = self._input_flaws(launch)
        return tuple(HostInput(index, flaw, bool(before.get(index))) for index, flaw in flaws.items())

    def _input_flaws(self, launch: QueuedLaunch) -> dict[int, str]:
        """By index, the flaw of each input that came from this rank's own data, and can still be read."""
        flaws = {}
        for index, array in zip(launch.program.shown, launch.inputs):
            if array in self._host_data and readiness(array):
                with tolerate("read an input of a launch", RuntimeError):  # it may be donated just now
                    parts = [np.array(shard.data).ravel() for shard in shards_of(array, index, DigestRole.SHARD)]
                    flaws[index] = flaw_of(portable(np.concatenate(parts)))
        return flaws


def result_path(program: Program, position: int) -> str:
    if position < len(program.result_paths) and program.result_paths[position]:
        return program.result_paths[position]
    return f"number {position}"


def _followed_paths(program: Program) -> list[str]:
    return [result_path(program, position) for position in program.followed or ()]


def _read_result(path: str, launch: QueuedLaunch) -> np.ndarray | None:
    """None if the result was donated, or if this launch's program has none with this path."""
    array = dict(zip(_followed_paths(launch.program), launch.results)).get(path)
    if array is not None and readiness(array):
        with tolerate("read a result of a launch", RuntimeError, ValueError):  # its computation may have failed
            return portable(np.array(array.addressable_data(0)))
    return None


def _spell(data: np.ndarray) -> str:
    words = [f"{element:.6g}" for element in data.flat]
    if not data.ndim:
        return words[0]
    if len(words) > _MOST_SHOWN:
        words[_MOST_SHOWN:] = ["..."]
    return f"[{', '.join(words)}]"


def _is_called_by_user() -> bool:
    """Whether no library stands between the user's line and JAX. One may pack the results anew."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("allranks", "jax"):
            return frames.is_users(frame.f_code.co_filename)
    return False
