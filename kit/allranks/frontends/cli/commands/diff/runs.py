"""Run a script on one device and on many, and again for whatever their comparison leaves open."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from typing import TextIO

from allranks.cluster.job import Job
from allranks.cluster.output.screens import Terminal
from allranks.cluster.start.options import Options
from allranks.diagnosis.numbers.outcome import RunComparison
from allranks.english import counted
from allranks.errors import AllranksError
from allranks.frontends.cli.commands.run.once import run_once
from allranks.protocol.checks import Checks, Rerun
from allranks.report import Report, compared, evidence_of, with_note
from allranks.trace.cell import Cell, Pair

_MOST_RERUNS = 3  # a look inside, a nudged run, and a look inside the launch at which that points


class ScriptDiff:
    """The runs of one `allranks diff SCRIPT`. They take turns, in the same folder."""

    def __init__(self, job: Job, runtime: str, arguments: argparse.Namespace, stdout: TextIO) -> None:
        self._job, self._timeout, self._stdout = job, arguments.timeout, stdout
        self._one = Options(1, runtime, 1, for_script=True)
        self._many = Options(arguments.n, runtime, arguments.devices, for_script=True)
        if arguments.n == 1 and arguments.devices == 1:
            raise AllranksError("That would compare one device with itself. Give -n 2 or more, or --devices 2 or more.")
        self._runs = 0

    def report(self) -> Report:
        """The verdict on the two runs. If one fails and no number explains that, it is the verdict on that run."""
        first = self._run(self._one, Rerun(measures_rounding=True))
        if first.findings:
            return with_note(first, _first_run_failed(self._one))
        second = self._run(self._many, Rerun())
        report = self._compared(_cell(first), _cell(second))
        if second.findings and not report.findings:
            return with_note(second, f"That is the run on {_spelled(self._many)}. Its numbers agree up to there.")
        if second.findings:
            return with_note(report, f"The second run ended early: {second.summary}.")
        return report

    def _compared(self, first: Cell, second: Cell) -> Report:
        pair = Pair(first, is_of_script=True)
        report = compared(second, pair)
        looked_at = []
        for _ in range(_MOST_RERUNS):
            comparison = _comparison(report)
            if comparison.reruns and comparison.reruns not in looked_at:
                looked_at.append(comparison.reruns)
                pair = dataclasses.replace(pair, again=self._again(*comparison.reruns, second))
            elif comparison.nudged_run:
                nudged = self._run(self._one, comparison.nudged_run, "again, rounded otherwise")
                pair = dataclasses.replace(pair, nudged=_cell(nudged))
            else:
                break
            report = compared(second, pair)
        return report

    def _again(self, of_first: Rerun, of_second: Rerun | None, second: Cell) -> tuple[Cell, Cell]:
        purpose = "again, up to the first difference"
        if of_first.result is not None:
            purpose = "again, to look inside the launch that differs"
        first = _cell(self._run(self._one, of_first, purpose))
        if of_second is None:
            return first, second
        return first, _cell(self._run(self._many, of_second, purpose))

    def _run(self, options: Options, rerun: Rerun, purpose: str = "") -> Report:
        """Run the script. Its output is shown, unless the run only repeats another for this `purpose`."""
        self._runs += 1
        print(f"allranks: run {self._runs}, on {_spelled(options)} {purpose}".rstrip(), file=sys.stderr, flush=True)
        # The check of values would stop a run at the echo of a difference, before that has been sketched.
        checks = Checks(values=False, numbers=True, timeout=self._timeout, rerun=rerun)
        with open(os.devnull, "w") as nowhere:
            screen = Terminal(nowhere if purpose else self._stdout)
            run = run_once(options, dataclasses.replace(self._job, checks=checks), screen, out=None)
        if run.interrupted:
            raise KeyboardInterrupt
        return run.report


def _cell(report: Report) -> Cell:
    return evidence_of(report)[0]


def _comparison(report: Report) -> RunComparison:
    return evidence_of(report)[1].evidence.comparison


def _spelled(options: Options) -> str:
    if options.runtime == "mpi" or (options.n > 1 and options.devices is None):
        return counted(options.n, "rank")
    if options.n == 1:
        return counted(options.devices or 1, "device")
    return f"{counted(options.n, 'rank')} with {counted(options.devices or 1, 'device')} each"


def _first_run_failed(options: Options) -> str:
    return (
        f"That is the run on {_spelled(options)}, so nothing was compared. The script must also work there: take the "
        "mesh's shape and each share of the data from the number of devices or ranks."
    )
