"""Run a script again and again, each time with another seed, until there is a finding."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import msgspec

from allranks.cluster.session import Job
from allranks.cluster.start.options import Options
from allranks.frontends.cli.run.held import HeldTerminal
from allranks.frontends.cli.run.once import Outcome, run_once
from allranks.rank.probes.delays import schedule
from allranks.rank.supervised.hash_seed import SEED_VARIABLE
from allranks.report import evidence_of
from allranks.trace.entries import at_line
from allranks.views.text import counted, printable

# Added to the timeout. A rank may be late on both sides of a launch that has yet to end.
_ALLOWANCE_SECONDS = 2 * schedule.MOST_SECONDS_BEHIND


class Hunt:
    """Up to `runs` runs on fresh ranks. Without a seed it draws one."""

    def __init__(self, options: Options, job: Job, runs: int, seed: int | None) -> None:
        self._options, self._runs = options, runs
        assert job.checks.timeout is not None
        checks = msgspec.structs.replace(job.checks, timeout=job.checks.timeout + _ALLOWANCE_SECONDS)
        self._job = dataclasses.replace(job, checks=checks)
        self._first_seed = secrets.randbelow(1_000_000) if seed is None else seed
        given = os.environ.get("PYTHONHASHSEED", "")
        self._fixed_hash_seed = "" if given == "random" else given
        self._clean = 0
        self.outcome: Outcome | None = None  # of the run at which it stopped; None after Ctrl-C between two
        self.interrupted = False

    @property
    def _seed(self) -> int:
        return schedule.seed_of_run(self._first_seed, self._clean)

    @property
    def _late_rank(self) -> int:
        return schedule.late_rank(self._seed, self._options.n)

    def run(self, stdout: TextIO, out: Path | None) -> None:
        """Only the output and the trace of the run at which it stops are kept."""
        print(self._introduction(), file=sys.stderr)
        try:
            while self._clean < self._runs:
                self.outcome = None
                self.outcome = self._run_next(stdout, out)
                if self.outcome.report.findings or self.outcome.interrupted:
                    self.interrupted = self.outcome.interrupted and not _is_certain(self.outcome)
                    return
                self._clean += 1
        except KeyboardInterrupt:
            self.interrupted = True

    def _introduction(self) -> str:
        text = f"In each run one rank is late, by at most {schedule.TOTAL_SECONDS:.0f} s in all"
        if self._fixed_hash_seed:
            return f"{text}. The hash seed does not vary, since PYTHONHASHSEED is set."
        return f"{text}, and each rank has another hash seed."

    def _run_next(self, stdout: TextIO, out: Path | None) -> Outcome:
        seed, number = self._seed, self._clean + 1
        print(f"run {number} of {self._runs}: seed {seed}, rank {self._late_rank} is late", file=sys.stderr)
        env = {} if self._fixed_hash_seed else {SEED_VARIABLE: str(seed)}
        options, job = msgspec.structs.replace(self._options, env=env), dataclasses.replace(self._job, seed=seed)
        with tempfile.TemporaryFile(buffering=0) as store:
            screen = HeldTerminal(stdout, store)
            if number == self._runs:
                screen.release()
            is_clean = False
            try:
                outcome = run_once(options, job, screen, out, is_last=number == self._runs)
                is_clean = not (outcome.report.findings or outcome.interrupted)
            finally:
                if not is_clean:
                    screen.release()
        return outcome

    def conclusion(self, command: Callable[[int], str]) -> str:
        """What follows the verdict. `command` spells the call of `allranks run` with a seed."""
        runs, clean = self._runs, self._clean
        if clean == runs:
            return f"All {runs} runs were clean." if runs > 1 else "1 run was clean."
        before = f", after {counted(clean, 'clean run')}" if clean else ""
        if self.interrupted:
            lines = [f"Interrupted in run {clean + 1} of {runs}{before}."]
        else:
            lines = [f"Run {clean + 1} of {runs} failed{before}.", *self._delays()]
            if not clean and runs > 1:
                lines.append("It was the first, so the script may fail in every run. Try it without --repeat too.")
        setting = f"PYTHONHASHSEED={shlex.quote(self._fixed_hash_seed)} " if self._fixed_hash_seed else ""
        return "\n".join([*lines, "To repeat this run:", f"  {setting}{command(self._seed)}"])

    def _delays(self) -> Iterator[str]:
        delays = self.outcome.delays if self.outcome else None
        if delays:
            yield f"Rank {self._late_rank} was made late:"
            yield from (printable(f"  {each.seconds:.2f} s {each.moment}{at_line(each.frame)}") for each in delays)
        elif delays is not None:
            yield "No rank had been made late yet."


def _is_certain(outcome: Outcome) -> bool:
    """After Ctrl-C even a short wait is a finding, and one of our delays may be part of it."""
    _, verdict = evidence_of(outcome.report)
    return any(finding.waited is None for finding in verdict.findings)
