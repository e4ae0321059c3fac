"""The lines of one file which show that a job has started, or started again. `attempts` decides what they mean."""

from __future__ import annotations

import enum
import re
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from allranks.readers.logs.lines import Piece
from allranks.readers.logs.steps import step_of
from allranks.trace.logged import LoggedFailure, LoggedLine

_SUBMITIT = re.compile(r"submitit [A-Z]+ \(([0-9-]{10} [0-9:,]{12})\) - (.*)")
_TASK = re.compile(r"Starting with JobEnvironment.*?(global_rank=[0-9]+|$)")
_COUNT = re.compile(r"SLURM_RESTART_COUNT ?[=:] ?([0-9]{1,9})")
_RESTART = "attempts left; will restart worker group"
_RUNTIME = re.compile(r"(Starting|Connecting to) JAX distributed service|\[Gloo\] Rank [0-9]+ is connected")
_RESUMING = re.compile(r"(?<!be )\b(resum|restor)(ing|ed)\b.*\b(from|checkpoint|step|epoch)\b", re.IGNORECASE)
_ANYWHERE = ("submitit ", "_RESTART_COUNT", "will restart worker")
_AFTER_AN_END = ("JAX distributed service", "[Gloo] Rank", "esum", "estor")
_HEAD_LINES = 500
_MOST_OPENINGS = 3  # each is searched for in the whole file
_SHORTEST_OPENING = 8
_MOST_REPEATS = 100
_MOST_KEPT = 4096


class StartSign(enum.Enum):
    RESTART = enum.auto()  # says in so many words that the job starts again
    START = enum.auto()  # a job writes it as it starts
    RESUMING = enum.auto()  # likewise, but it may come late, from the buffer of a process that is ended


class Dated(NamedTuple):
    """A line of submitit's. Those of one task have one clock, in both of its files."""

    time: str
    line: LoggedLine


class Starts:
    """Collects the signs of a start in one file."""

    def __init__(self) -> None:
        self.signs: deque[tuple[LoggedLine, StartSign]] = deque(maxlen=_MOST_KEPT)
        self.dated: deque[Dated] = deque(maxlen=_MOST_KEPT)
        self.began_at = ""  # when submitit last started a task
        self.completed = False  # and whether it then saw that end well
        self._tasks: set[str] = set()  # those that it has started in the latest attempt
        self._count: int | None = None  # of Slurm's restarts, as last printed
        self._first_step = 0  # the number of its line
        self._openings: Counter[tuple[str, str]] = Counter()  # the labels and texts of the program's first lines
        self._repeats: Counter[tuple[str, str]] = Counter()  # how often each came again, before any end of the job
        self._end: LoggedLine | None = None  # the first

    def repeats_of_opening(self) -> set[float]:
        """Count how often each of its first lines came again. stdout may show no other sign of a restart."""
        return {self._repeats[key] / count for key, count in self._openings.items()}

    def read(self, piece: Piece, failures: Sequence[LoggedFailure]) -> None:
        """Look for the signs in one piece. `failures` are those that the formats found in it."""
        if piece.first_number == 1:
            self._read_opening(piece, min((failure.line.number for failure in failures), default=_HEAD_LINES))
        if self._end is None:
            self._end = min((failure.line for failure in failures if failure.ends_attempt), default=None)
        keywords = {text for _, text in self._openings}
        keywords.update(_ANYWHERE)
        if self._end:
            keywords.update(_AFTER_AN_END)
        for line in piece.lines_with(keywords):
            if submitit := _SUBMITIT.search(line.text):
                self._read_submitit(line, submitit[1], submitit[2])
            elif count := _COUNT.search(line.text):
                self._read_count(line, int(count[1]))
            elif _RESTART in line.text:
                self.signs.append((line, StartSign.RESTART))
            elif self._end and line > self._end:
                self._read_after_an_end(line)
            elif line.number > self._first_step and (line.label, line.text) in self._openings:
                self._count_repeat((line.label, line.text))

    def _count_repeat(self, key: tuple[str, str]) -> None:
        self._repeats[key] += 1
        if self._repeats[key] > _MOST_REPEATS * self._openings[key]:  # it is routine, and not worth the search
            del self._openings[key]

    def _read_opening(self, piece: Piece, first_failure: int) -> None:
        """Remember the first lines, up to a step. Only those before any failure are surely no part of an error."""
        head: list[LoggedLine] = []
        for line in piece.first_lines(min(first_failure - 1, _HEAD_LINES)):
            if step_of(line):
                texts = list(dict.fromkeys(each.text for each in head))[:_MOST_OPENINGS]
                self._openings.update((each.label, each.text) for each in head if each.text in texts)
                self._first_step = line.number
                return
            if len(line.text) >= _SHORTEST_OPENING:
                head.append(line)

    def _read_count(self, line: LoggedLine, count: int) -> None:
        """Note a new count of restarts. If the file begins with it, the earlier attempts were written over."""
        is_opening = self._count is None and line.number < self._first_step
        is_new = count not in (0, self._count)
        if is_new and not is_opening:
            self.signs.append((line, StartSign.RESTART))
        self._count = count

    def _read_submitit(self, line: LoggedLine, time: str, message: str) -> None:
        self.dated.append(Dated(time, line))
        self.completed |= message.startswith("Job completed successfully")
        if task := _TASK.match(message):
            if task[1] in self._tasks:
                self._tasks.clear()
                self.signs.append((line, StartSign.RESTART))
            else:
                self.signs.append((line, StartSign.START))
            if not self._tasks:
                self.began_at, self.completed = time, False
            self._tasks.add(task[1])

    def _read_after_an_end(self, line: LoggedLine) -> None:
        key = line.label, line.text
        is_opening = key in self._openings and not self._repeats[key]
        if is_opening or _RUNTIME.search(line.text):
            self.signs.append((line, StartSign.START))
        elif _RESUMING.search(line.text):
            self.signs.append((line, StartSign.RESUMING))
