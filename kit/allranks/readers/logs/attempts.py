"""Keep only the last attempt of a job that was requeued, and that appended to its log.

An attempt is earlier only if the log shows a later one: by a line with which a job starts, by steps, or by another end.
Any of the job's files may show that for the others.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime

from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.starts import Starts, StartSign
from allranks.runtimes.messages import Role
from allranks.trace.logged import EarlierAttempts, LoggedFailure, LoggedSteps

_CANCELLED_AT = re.compile(r"CANCELLED AT ([0-9-]{10}T[0-9:]{8})")
_SAME_END_SECONDS = 60  # Slurm tells of one end for the job and for each step, and starts no job again so soon


class _File:
    """Finds `begin`, the number of the line before which all belongs to earlier attempts."""

    def __init__(self, failures: Sequence[LoggedFailure], starts: Starts, steps: LoggedSteps) -> None:
        self.failures, self.starts = sorted(failures, key=lambda failure: failure.line.number), starts
        self.ends = [failure for failure in self.failures if failure.ends_attempt]
        self.begin: float = 0
        self.restarts = 0
        self.doubtful: list[LoggedFailure] = []
        self._follow_signs()
        self._follow_steps(steps)
        self._follow_ends()

    @property
    def open_ends(self) -> list[LoggedFailure]:
        """The ends after which this file shows no new attempt."""
        return [end for end in self.ends if end.line.number >= self.begin]

    def _restart(self, number: float) -> None:
        self.begin = number
        self.restarts += 1

    def _follow_signs(self) -> None:
        for line, sign in self.starts.signs:
            ends = [end for end in self.open_ends if end.line.number < line.number]
            if sign is StartSign.RESUMING:
                ends = [end for end in ends if end.may_requeue]
            if ends or sign is StartSign.RESTART:
                self._restart(line.number)

    def _follow_steps(self, steps: LoggedSteps) -> None:
        def is_outlived(failure: LoggedFailure) -> bool:
            return steps.went_on_after(failure.line)

        for end in reversed(self.open_ends):
            if end.may_requeue and is_outlived(end):
                effects = [effect for effect in self._effects(end.line.number) if is_outlived(effect)]
                self._restart_past(end.line.number, effects)
                return

    def _follow_ends(self) -> None:
        """Take an end for that of an earlier attempt, if the last one came much later."""
        dated = [(time, end) for end in self.open_ends if (time := _time_of(end))]
        if not dated:
            return
        last_time, _ = dated[-1]
        earlier = [end for time, end in dated if (last_time - time).total_seconds() > _SAME_END_SECONDS]
        if earlier:
            _, following = dated[len(earlier)]
            self.restart_after(earlier[-1].line.number, latest=following.line.number)

    def _effects(self, number: int, *, with_exceptions: bool = False) -> Iterator[LoggedFailure]:
        """Yield the failures after an end, up to the first that ending a job does not explain."""
        for failure in self.failures:
            if failure.line.number <= number:
                continue
            is_excused = failure.ends_attempt
            if failure.is_exception:
                is_excused |= with_exceptions or failure.caught
            is_spontaneous = failure.role is Role.ORIGIN or failure.own_doing
            if is_spontaneous and not is_excused:
                return
            yield failure

    def restart_after(self, number: int, *, latest: float = math.inf, with_exceptions: bool = False) -> None:
        """Begin after the end in this line and its effects, where nothing marks the start of the next attempt."""
        effects, self.doubtful = [], []
        for effect in self._effects(number, with_exceptions=with_exceptions):
            if effect.line.number >= latest:
                break
            effects.append(effect)
            if effect.role in (Role.LOSS, Role.ECHO) and not effect.ends_attempt:
                self.doubtful.append(effect)
        self._restart_past(number, effects)

    def _restart_past(self, number: int, effects: Sequence[LoggedFailure]) -> None:
        last = effects[-1].line.number if effects else number
        self._restart(last + 1)

    def catch_up_with(self, others: _Witnesses) -> None:
        """Follow the restarts that only other files show: stdout may show a start, and stderr only the end."""
        if others.began_at and not self.starts.began_at:
            if others.completed:
                self._restart(math.inf)
                return
            if self._catch_up_with_submitit(others.began_at):
                return
        ends, needed = self.open_ends, self.restarts + 1
        is_behind = others.restarts >= needed or needed in others.repeats
        if ends and is_behind:
            self.restart_after(ends[-1].line.number)

    def _catch_up_with_submitit(self, began_at: str) -> bool:
        """Set aside what came before submitit last started a task, and return whether there was anything.

        It announces each exception that ends a task, so one that it has not announced anew is old.
        """
        before, since = [], []  # the numbers of lines
        for time, line in self.starts.dated:
            if time < began_at:
                before.append(line.number)
            else:
                since.append(line.number)
        for end in self.ends:
            ended_at = _time_of(end)
            if ended_at and str(ended_at) >= began_at:
                since.append(end.line.number)
        if not before:
            return False
        if before[-1] >= self.begin:
            self.restart_after(before[-1], latest=min(since, default=math.inf), with_exceptions=True)
        return True


class _Witnesses:
    """What the files show, each by itself, of the job as a whole."""

    def __init__(self, files: Sequence[_File]) -> None:
        self.restarts = 0
        self.repeats: set[float] = set()
        tasks = []  # those that submitit has started again
        for file in files:
            self.restarts = max(self.restarts, file.restarts)
            if not file.ends:
                self.repeats |= file.starts.repeats_of_opening()
            if file.restarts and file.starts.began_at:
                tasks.append(file.starts)
        self.began_at = min((task.began_at for task in tasks), default="")
        self.completed = all(task.completed for task in tasks)


def _time_of(end: LoggedFailure) -> datetime | None:
    if written := _CANCELLED_AT.search(end.line.text):
        with suppress(ValueError):
            return datetime.fromisoformat(written[1])
    return None


def keep_last_attempt(contents: LogContents) -> EarlierAttempts | None:
    """Take what earlier attempts wrote out of `contents`, and return it. None if the job ran only once."""
    by_file = defaultdict(list)
    for failure in contents.failures:
        by_file[failure.line.file].append(failure)
    files = {index: _File(by_file[index], starts, contents.steps) for index, starts in contents.starts.items()}
    witnesses = _Witnesses(list(files.values()))
    doubtful = []
    for file in files.values():
        file.catch_up_with(witnesses)
        doubtful += [failure for failure in file.doubtful if failure.may_be_finding]
    begins = {index: file.begin for index, file in files.items()}
    if not any(begins.values()):
        return None
    return EarlierAttempts(contents.forget_before(begins), doubtful)
