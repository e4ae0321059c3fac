"""Run a script again and again, each time with another seed, until there is a finding."""

from __future__ import annotations

import dataclasses
import os
import secrets
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

import msgspec

from allranks.cluster.job import Job
from allranks.cluster.start.options import Options
from allranks.english import counted
from allranks.frontends.cli.commands.run.held import HeldTerminal
from allranks.frontends.cli.commands.run.once import FinishedRun, run_once
from allranks.rank.probes.delays import schedule
from allranks.rank.supervised.hash_seed import SEED_VARIABLE
from allranks.report import evidence_of
from allranks.trace.entries.base import at_line
from allranks.views.text import printable

# Added to the timeout. A rank may be late on both sides of a launch that has yet to end.
_ALLOWANCE_SECONDS = 2 * schedule.MOST_SECONDS_BEHIND
# Left out of the command for a rerun. That may be clean, and must not take the place of the failed run's results.
_NOT_REPEATED = ("--repeat", "--seed", "--out", "--json", "--html", "--perfetto")


class Hunt:
    """Up to `runs` runs on fresh ranks. Without a seed it draws one."""

    def __init__(self, options: Options, job: Job, runs: int, seed: int | None) -> None:
        self._options, self._runs = options, runs
        assert job.checks.timeout is not None
        checks = msgspec.structs.replace(job.checks, timeout=job.checks.timeout + _ALLOWANCE_SECONDS)
        self._job = dataclasses.replace(job, checks=checks)
        if seed is None:
            seed = secrets.randbelow(1_000_000)
        self._first_seed = seed
        self._fixed_hash_seed = os.environ.get("PYTHONHASHSEED", "")
        if self._fixed_hash_seed == "random":
            self._fixed_hash_seed = ""
        self._clean = 0
        self.last_run: FinishedRun | None = None  # None after Ctrl-C between two runs
        self.interrupted = False

    @property
    def _seed(self) -> int:
        return schedule.seed_of_run(self._first_seed, self._clean)

    @property
    def _late_rank(self) -> int:
        return schedule.late_rank(self._seed, self._options.n)

    def run(self, stdout: TextIO, out: str | None) -> None:
        """Hunt. Only the run at which it stops prints its output to `stdout`, and stores its trace in `out`."""
        print(self._introduction(), file=sys.stderr)
        try:
            while self._clean < self._runs:
                self.last_run = None
                self.last_run = self._run_next(stdout, out)
                if not self.last_run.is_clean:
                    self.interrupted = self.last_run.interrupted and not _is_certain(self.last_run)
                    return
                self._clean += 1
        except KeyboardInterrupt:
            self.interrupted = True

    def _introduction(self) -> str:
        text = f"In each run one rank is late, by at most {schedule.TOTAL_SECONDS:.0f} s in all"
        if self._fixed_hash_seed:
            return f"{text}. The hash seed does not vary, since PYTHONHASHSEED is set."
        return f"{text}, and each rank has another hash seed."

    def _run_next(self, stdout: TextIO, out: str | None) -> FinishedRun:
        seed, number = self._seed, self._clean + 1
        print(f"run {number} of {self._runs}: seed {seed}, rank {self._late_rank} is late", file=sys.stderr)
        env = {}
        if not self._fixed_hash_seed:
            env[SEED_VARIABLE] = str(seed)
        options = msgspec.structs.replace(self._options, env=env)
        job = dataclasses.replace(self._job, seed=seed)
        is_last = number == self._runs
        with tempfile.TemporaryFile(buffering=0) as store:
            screen = HeldTerminal(stdout, store)
            if is_last:
                screen.release()
            try:
                run = run_once(options, job, screen, out, is_last=is_last)
            except BaseException:
                screen.release()
                raise
            if not run.is_clean:
                screen.release()
        return run

    def conclusion(self, command: Callable[[int], str]) -> str:
        """Return the text that follows the verdict. `command` spells the call of `allranks run` with a seed."""
        runs, clean = self._runs, self._clean
        if clean == runs == 1:
            return "1 run was clean."
        if clean == runs:
            return f"All {runs} runs were clean."
        before = ""
        if clean:
            before = f", after {counted(clean, 'clean run')}"
        if self.interrupted:
            lines = [f"Interrupted in run {clean + 1} of {runs}{before}."]
        else:
            lines = [f"Run {clean + 1} of {runs} failed{before}.", *self._delays()]
            if not clean and runs > 1:
                lines.append("It was the first, so the script may fail in every run. Try it without --repeat too.")
        repetition = command(self._seed)
        if self._fixed_hash_seed:
            repetition = f"PYTHONHASHSEED={shlex.quote(self._fixed_hash_seed)} {repetition}"
        return "\n".join([*lines, "To repeat this run:", f"  {repetition}"])

    def _delays(self) -> list[str]:
        """Return lines that say where the last run's late rank was delayed, if it could still tell."""
        if self.last_run is None or self.last_run.delays is None:
            return []
        if not self.last_run.delays:
            return ["No rank had been made late yet."]
        lines = [f"Rank {self._late_rank} was made late:"]
        for delay in self.last_run.delays:
            lines.append(printable(f"  {delay.seconds:.2f} s {delay.moment}{at_line(delay.frame)}"))
        return lines


def _is_certain(run: FinishedRun) -> bool:
    """Whether a finding rests on no wait. After Ctrl-C even a short one counts, and our delays may be part of it."""
    _, verdict = evidence_of(run.report)
    return any(finding.waited is None for finding in verdict.findings)


def with_seed(words: Sequence[str], script_arguments: Sequence[str], seed: int) -> str:
    """Spell the command that repeats one run. `words` are the user's arguments of `allranks`, up to any `--`."""
    command = _program()
    remaining = iter(words)
    for word in remaining:
        flag, has_value, value = word.partition("=")
        if flag not in _NOT_REPEATED:
            command.append(word)
            continue
        if not has_value:
            value = next(remaining)
        if (flag, value) == ("--json", "-"):  # this writes no file
            command += [flag, value]
    command += ["--seed", str(seed)]
    if script_arguments:
        command += ["--", *script_arguments]
    return shlex.join(command)


def _program() -> list[str]:
    """Spell `allranks` as the user called it. The bare name may not be on PATH, or belong to another environment."""
    called = Path(sys.argv[0])
    if called.parts[-2:] == ("allranks", "__main__.py"):
        return [sys.orig_argv[0], "-m", "allranks"]
    if called.name != "allranks":
        return ["allranks"]
    on_path = shutil.which("allranks")
    if on_path and os.path.realpath(on_path) == os.path.realpath(called):
        return ["allranks"]
    return [sys.argv[0]]
