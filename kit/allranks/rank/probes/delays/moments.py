"""Count the moments at which this rank could be late, and sleep at those that the schedule has chosen."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections import Counter

from allranks.protocol.engine import Delay
from allranks.rank.probes import frames
from allranks.rank.probes.delays.schedule import MOST_SECONDS_BEHIND, DelaySchedule, Moment, MomentSeries
from allranks.rank.probes.recorder import Recorder
from allranks.trace.entries.base import Frame

Lines = tuple[tuple[str, int], ...]  # the user's files and lines behind a call, innermost first

_NEGLIGIBLE_SECONDS = 0.05


class Delayer:
    """Only the late rank has one. `made` lists its delays so far."""

    def __init__(self, recorder: Recorder, seed: int, size: int) -> None:
        self.made: list[Delay] = []
        self._recorder, self._schedule = recorder, DelaySchedule(seed, size)
        self._pid, self._sleep = os.getpid(), time.sleep  # a script may fork, or replace time.sleep
        self._visited: set[tuple[Moment, Lines]] = set()
        self._counts: Counter[MomentSeries] = Counter()
        self._seconds_behind = 0.0
        self._lock = threading.RLock()  # a finalizer that removes a file may run while it is held

    def communicated(self) -> None:
        """Let the rank fall behind again, since the peers' timeouts start anew."""
        self._seconds_behind = 0.0

    def here(self, moment: Moment) -> None:
        """Like `at`, for the calling thread's lines. One that runs none of the user's code is left alone."""
        lines = []
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            file = frame.f_code.co_filename
            if file == frames.BOUNDARY:
                break
            if frames.is_users(file):
                lines.append((file, line or 0))
        if lines:
            self.at(moment, tuple(lines))

    def at(self, moment: Moment, lines: Lines) -> None:
        """Count a moment at these lines, and sleep if the schedule has chosen it."""
        if os.getpid() != self._pid or self._recorder.looking:
            return
        with self._lock:
            series = MomentSeries(moment, (moment, lines) not in self._visited)
            self._visited.add((moment, lines))
            line = next(iter(lines), None)
            planned = self._schedule.seconds(series, self._counts[series], line)
            self._counts[series] += 1
            seconds = min(planned, MOST_SECONDS_BEHIND - self._seconds_behind)
            if seconds < _NEGLIGIBLE_SECONDS:
                return
            self._seconds_behind += seconds
            self.made.append(Delay(seconds, moment.value, Frame(*line) if line else None))
        self._sleep(seconds)
