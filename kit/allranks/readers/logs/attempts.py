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
from dataclasses import dataclass, field
from datetime import datetime

from allranks.diagnosis.faults import Cause
from allranks.readers.logs.contents import LogContents
from allranks.readers.logs.failures import Failure
from allranks.readers.logs.precedence import STRAY_STEPS
from allranks.readers.logs.progress import Progress
from allranks.readers.logs.starts import Sign, Starts
from allranks.runtimes.messages import Role

_CANCELLED_AT = re.compile(r"CANCELLED AT ([0-9-]{10}T[0-9:]{8})")
_SAME_END_SECONDS = 60  # Slurm tells of one end for the job and for each step, and starts no job again so soon


@dataclass
class Earlier:
    """What was set aside."""

    exists: bool = False
    failures: list[Failure] = field(default_factory=list)
    doubtful: list[Failure] = field(default_factory=list)  # those among them that may be the last attempt's


class _File:
    """Finds `begin`, the number of the line before which all belongs to earlier attempts."""

    def __init__(self, failures: Sequence[Failure], starts: Starts, progress: Progress) -> None:
        self.failures, self.starts = sorted(failures, key=lambda failure: failure.line.number), starts
        self.ends = [failure for failure in self.failures if failure.ends_attempt]
        self.begin: float = 0
        self.restarts = 0
        self.doubtful: list[Failure] = []
        self._follow_signs()
        self._follow_steps(progress)
        self._follow_ends()

    @property
    def open_ends(self) -> list[Failure]:
        """Those after which this file shows no new attempt."""
        return [end for end in self.ends if end.line.number >= self.begin]

    def _restart(self, number: float) -> None:
        self.begin = number
        self.restarts += 1

    def _follow_signs(self) -> None:
        for line, sign in self.starts.signs:
            ends = [end for end in self.open_ends if end.line.number < line.number]
            if sign is Sign.RESUMING:
                ends = [end for end in ends if end.may_requeue]
            if ends or sign is Sign.RESTART:
                self._restart(line.number)

    def _follow_steps(self, progress: Progress) -> None:
        def is_outlived(failure: Failure) -> bool:
            return progress.steps_after(failure.line, of_any_writer=True) > STRAY_STEPS

        if ends := [end for end in self.open_ends if end.may_requeue and is_outlived(end)]:
            effects = filter(is_outlived, self._effects(ends[-1].line.number))
            self._restart(max(failure.line.number for failure in [ends[-1], *effects]) + 1)

    def _follow_ends(self) -> None:
        dated = [(time, end) for end in self.open_ends if (time := _time_of(end))]
        earlier = [end for time, end in dated if (dated[-1][0] - time).total_seconds() > _SAME_END_SECONDS]
        if earlier:
            _, following = dated[len(earlier)]
            self.restart_after(earlier[-1].line.number, latest=following.line.number)

    def _effects(self, number: int, *, with_exceptions: bool = False) -> Iterator[Failure]:
        """The failures after an end, up to the first that ending a job does not explain."""
        for failure in self.failures:
            if failure.line.number <= number:
                continue
            is_excused = failure.ends_attempt or (failure.is_exception and (with_exceptions or failure.caught))
            if (failure.role is Role.ORIGIN or failure.own_doing) and not is_excused:
                return
            yield failure

    def restart_after(self, number: int, *, latest: float = math.inf, with_exceptions: bool = False) -> None:
        """Where nothing marks the start of the attempt that followed an end."""
        effects = [each for each in self._effects(number, with_exceptions=with_exceptions) if each.line.number < latest]
        self.doubtful = [each for each in effects if each.role in (Role.LOSS, Role.ECHO) and not each.ends_attempt]
        self._restart(max([number, *(each.line.number for each in effects)]) + 1)

    def catch_up_with(self, others: _Witnesses) -> None:
        """stdout may show a start, while stderr shows only the end before it."""
        if others.began_at and not self.starts.began_at:
            if others.completed:
                self._restart(math.inf)
                return
            if self._catch_up_with_submitit(others.began_at):
                return
        ends, needed = self.open_ends, self.restarts + 1
        if ends and (others.restarts >= needed or needed in others.repeats):
            self.restart_after(ends[-1].line.number)

    def _catch_up_with_submitit(self, began_at: str) -> bool:
        """It announces each exception that ends a task, so one that it has not announced anew is old."""
        before = [each.line.number for each in self.starts.dated if each.time < began_at]
        since = [each.line.number for each in self.starts.dated if each.time >= began_at]
        since += [end.line.number for end in self.ends if (time := _time_of(end)) and str(time) >= began_at]
        if before and before[-1] >= self.begin:
            self.restart_after(before[-1], latest=min(since, default=math.inf), with_exceptions=True)
        return bool(before)


class _Witnesses:
    """What the files show, each by itself, of the job as a whole."""

    def __init__(self, files: Sequence[_File]) -> None:
        self.restarts = max((file.restarts for file in files), default=0)
        self.repeats = {times for file in files if not file.ends for times in file.starts.repeats_of_opening()}
        tasks = [file.starts for file in files if file.restarts and file.starts.began_at]
        self.began_at = min((task.began_at for task in tasks), default="")
        self.completed = all(task.completed for task in tasks)


def _time_of(end: Failure) -> datetime | None:
    if written := _CANCELLED_AT.search(end.line.text):
        with suppress(ValueError):
            return datetime.fromisoformat(written[1])
    return None


def keep_last_attempt(contents: LogContents) -> Earlier:
    by_file = defaultdict(list)
    for failure in contents.failures:
        by_file[failure.line.file].append(failure)
    files = {index: _File(by_file[index], starts, contents.progress) for index, starts in contents.starts.items()}
    witnesses = _Witnesses(list(files.values()))
    for file in files.values():
        file.catch_up_with(witnesses)
    begins = {index: file.begin for index, file in files.items()}
    if not any(begins.values()):
        return Earlier()
    doubtful = [failure for file in files.values() for failure in file.doubtful if failure.cause is not Cause.NONE]
    return Earlier(True, contents.forget_before(begins), doubtful)
