"""Make the runs of a script one after another, each on ranks that were started during the one before."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TextIO

from msgspec.structs import replace

from allranks.cluster.job import Job
from allranks.cluster.output.folding import Folded
from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Session
from allranks.cluster.start.options import Options
from allranks.english import counted
from allranks.protocol.checks import Checks, Rerun
from allranks.protocol.file_uses import FileWatch
from allranks.report import Report
from allranks.trace.entries.numbers import Sketches

_FIRST_PROGRESS_SECONDS = 10.0
_MOST_PROGRESS_SECONDS = 60.0  # between two lines


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or `quit` at the prompt. It has the verdict on that run so far."""

    def __init__(self, report: Report) -> None:
        self.report = report


def say(progress: str) -> None:
    print(f"allranks: {progress}", file=sys.stderr, flush=True)


def spelled(options: Options) -> str:
    """What a run is on."""
    if options.devices is None or (options.runtime == "mpi" and options.devices == 1):
        return counted(options.n, "rank")
    if options.n == 1:
        return counted(options.devices, "device")
    return f"{counted(options.n, 'rank')} with {counted(options.devices, 'device')} each"


class Runner:
    """Close it at the end. `stdout` gets the script's output."""

    def __init__(self, job: Job, timeout: float | None, stdout: TextIO) -> None:
        self._job, self._timeout, self._stdout = job, timeout, stdout
        self._starter = ThreadPoolExecutor(1, "allranks start")
        self._ahead: list[tuple[Options, Future[Session]]] = []
        self.number = 0  # of the latest run

    def run(
        self,
        options: Options,
        rerun: Rerun,
        watch: FileWatch,
        *,
        purpose: str = "",
        is_shown: bool = True,
        then: Options | None = None,
    ) -> Report:
        """Run the script once. `then` are the options of the run that is likely to follow."""
        self.number += 1
        title = f"run {self.number}, on {spelled(options)}"
        say(f"{title}{purpose}")
        assert self._job.script
        # The check of values would stop a run at the echo of a difference, before that has been sketched.
        checks = Checks(values=False, numbers=True, timeout=self._timeout, rerun=rerun)
        job = dataclasses.replace(self._job, checks=checks, script=replace(self._job.script, files=watch))
        session = self._take(options)
        try:
            if then and not os.environ.get("JAX_COORDINATOR_PORT"):  # on which only one hub can listen
                self._start(then)
            screen = _RunScreen if is_shown else _HiddenScreen
            session.start_cell(job, screen(self._stdout, self.number, title, session))
            report = session.finish()
        finally:
            session.stop()
        if session.interrupted:
            raise Interrupted(report)
        return report

    def _start(self, options: Options) -> None:
        if not any(each == options for each, _ in self._ahead):
            self._ahead.append((options, self._starter.submit(Session, options)))

    def _take(self, options: Options) -> Session:
        self._start(options)
        [started] = [session for each, session in self._ahead if each == options]
        session = started.result()
        self._ahead.remove((options, started))
        return session

    def close(self) -> None:
        """End the ranks that were started in vain."""
        self._starter.shutdown()
        for _, started in self._ahead:
            if started.exception() is None:
                started.result().stop()
        self._ahead.clear()


class _RunScreen(Terminal):
    """Puts the run's number before each line, and says now and then how far the run has come."""

    def __init__(self, stdout: TextIO, number: int, title: str, session: Session) -> None:
        super().__init__(stdout, prefix=f"run {number} ")
        self._title, self._agents = title, session.ranks.agents
        self._began = time.monotonic()
        self._due = _FIRST_PROGRESS_SECONDS
        self._calls = -1  # at the last line

    def update(self, notice: str) -> None:
        super().update(notice)
        seconds = time.monotonic() - self._began
        if seconds < self._due:
            return
        self._due = seconds + min(seconds, _MOST_PROGRESS_SECONDS)
        with self._agents.changed:
            calls = max(len(seen.all(Sketches)) for seen in self._agents.run.ranks.values())
        progress = f"{self._title}: {counted(calls, 'call')} in {seconds:,.0f} s"
        if calls == self._calls:
            progress += ", and none lately. If it hangs, Ctrl-C shows where."
        self._calls = calls
        say(progress)


class _HiddenScreen(_RunScreen):
    """For a run that only repeats another. It goes on past its breakpoints."""

    def say(self, text: str) -> None:
        pass

    def ask(self, prompt: str) -> str:
        raise EOFError

    def _print(self, batch: list[Folded]) -> None:
        pass
