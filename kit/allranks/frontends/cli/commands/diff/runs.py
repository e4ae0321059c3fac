"""Run a script on one device and on many, and again for whatever their comparison leaves open."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from typing import Any, TextIO

from allranks.cluster.job import Job
from allranks.cluster.start.options import Options
from allranks.diagnosis.numbers.coverage import own_launches
from allranks.diagnosis.numbers.outcome import RunComparison
from allranks.frontends.cli.commands.diff import remarks
from allranks.frontends.cli.commands.diff.files import SharedFiles
from allranks.frontends.cli.commands.diff.reproducer import demonstrate
from allranks.frontends.cli.commands.diff.runner import Interrupted, Runner, spelled
from allranks.protocol.checks import Rerun
from allranks.report import Report, compared, evidence_of, with_note
from allranks.trace.cause import Cause
from allranks.trace.cell import Cell, Pair

_MOST_RERUNS = 3  # a look inside, a nudged run, and a look inside the launch at which that points


def diff_script(job: Job, one: Options, many: Options, timeout: float | None, stdout: TextIO) -> Report:
    """The verdict on two runs of a script. If one fails and no number explains that, it is the verdict on that run."""
    assert job.script
    with (
        tempfile.TemporaryDirectory(prefix="allranks-diff-") as scratch,
        contextlib.closing(Runner(job, timeout, stdout)) as runner,
    ):
        runs = _Runs(runner, SharedFiles(scratch, job.script.argv[1:]), one, many)
        try:
            return runs.report()
        except Interrupted as interrupted:
            ending = f"That is run {runner.number}, so the comparison was not finished."
            raise Interrupted(runs.with_remarks(interrupted.report, ending)) from None


class _Runs:
    """They take turns, in the same folder."""

    def __init__(self, runner: Runner, files: SharedFiles, one: Options, many: Options) -> None:
        self._runner, self._files, self._one, self._many = runner, files, one, many
        self._is_afresh = False  # further runs find the files as the first did
        self._remarks: list[str] = []

    def report(self) -> Report:
        runner, files = self._runner, self._files
        with files.first_run() as watch:
            first = runner.run(self._one, Rerun(measures_rounding=True), watch, then=self._many)
        with files.second_run() as watch:
            second = runner.run(self._many, Rerun(), watch, then=self._one)
        if first.findings:
            return self.with_remarks(first, self._on_failed_first(second))

        second, report = self._compared(_cell(first), second)
        if not second.findings:
            return self._concluded(report)
        if report.findings:
            return with_note(self._concluded(report), f"The second run ended early: {second.summary}.")
        agreement = "Nothing was compared."
        if _comparison(report).calls:
            agreement = "Up to there, no number was found to differ."
        where = f"That is the run on {spelled(self._many)}. On {spelled(self._one)} the script has no such fault."
        return self.with_remarks(second, f"{where} {agreement}")

    def _compared(self, first: Cell, second: Report) -> tuple[Report, Report]:
        """Return the second run, or the one that has taken its place, and its comparison with the first."""
        files = self._files
        report = compared(_cell(second), Pair(first, is_of_script=True))
        if not self._may_stem_from_files(second, report):
            report = self._investigated(report)
            if not (files.second.read and _is_repeated(report) is False):
                return second, report
        second, report = self._without_files_of_first(second, report)
        report = self._investigated(report)

        has_read_on = files.second.read - files.resettable()
        if has_read_on and (_is_shorter(report) or (report.findings and not _is_repeated(report))):
            self._remarks = [remarks.on_unlike_start()]
            report = _amended(report, unlike_start=remarks.unlike_start(files))
        return second, report

    # The first run's files

    def _may_stem_from_files(self, second: Report, report: Report) -> bool:
        """Whether the second run went another way, as it would if it resumed the first."""
        files = self._files
        left = (files.first.written | files.first.new_folders) & files.own
        if not left:
            return False
        if second.cause == Cause.ERROR or _is_shorter(report):
            return True
        difference = _comparison(report).difference
        has_odd_input = difference is not None and any(each.gap > each.allowance for each in difference.inputs)
        return has_odd_input and bool(files.second.read or left - files.first.certain)

    def _without_files_of_first(self, second: Report, report: Report) -> tuple[Report, Report]:
        """Repeat the second run with the files as the first found them. Only that shows whether they mattered."""
        files = self._files
        if not self._may_run_again() or not (files.resettable() or files.new_folders & files.own):
            return second, report
        with files.further_run(afresh=True) as watch:
            purpose = " again, without the files that the others wrote"
            again = self._runner.run(self._many, Rerun(), watch, purpose=purpose, then=self._one)
        pair = Pair(_pair(report).first, is_of_script=True)
        before, after = compared(_cell(second), pair), compared(_cell(again), pair)
        if _outline(second, before) == _outline(again, after):
            return second, report
        self._is_afresh = True
        self._remarks.append(remarks.on_starting_afresh(files, self._runner.number))
        return again, after

    def _may_run_again(self) -> bool:
        at_risk = self._files.keep()
        if at_risk:
            self._remarks.append(remarks.on_no_further_run(self._files, at_risk))
        return not at_risk

    # Further runs

    def _investigated(self, report: Report) -> Report:
        """Make the runs for which a comparison asks."""
        looked_at = []
        for _ in range(_MOST_RERUNS):
            comparison = _comparison(report)
            reruns = comparison.reruns if comparison.reruns not in looked_at else None
            if not (reruns or comparison.nudged_run) or not self._may_run_again():
                break
            if reruns:
                looked_at.append(reruns)
                report = _amended(report, again=self._again(*reruns, _cell(report)))
            elif comparison.nudged_run:
                nudged = self._rerun(self._one, comparison.nudged_run, " again, rounded otherwise")
                report = _amended(report, nudged=nudged)
        return report

    def _again(self, of_first: Rerun, of_second: Rerun | None, second: Cell) -> tuple[Cell, Cell]:
        purpose = " again, up to the first difference"
        if of_first.result is not None:
            purpose = " again, to look inside the launch that differs"
        if of_second is None:
            return self._rerun(self._one, of_first, purpose), second
        first = self._rerun(self._one, of_first, purpose, then=self._many)
        return first, self._rerun(self._many, of_second, purpose)

    def _rerun(self, options: Options, rerun: Rerun, purpose: str, then: Options | None = None) -> Cell:
        with self._files.further_run(afresh=self._is_afresh) as watch:
            report = self._runner.run(options, rerun, watch, purpose=purpose, is_shown=False, then=then)
        cell = _cell(report)
        if report.findings and not _has_reached(cell, rerun):
            number = self._runner.number
            self._remarks.append(f"Run {number}, which was to tell more, did not get that far: {report.summary}.")
        return cell

    # The verdict

    def _concluded(self, report: Report) -> Report:
        difference, demonstration = _comparison(report).difference, None
        if difference and difference.miscomputed:
            demonstration = demonstrate(difference.miscomputed)
        all_remarks = self._all_remarks()
        if not (all_remarks or demonstration):
            return report
        return _amended(report, remarks=all_remarks, demonstration=demonstration)

    def with_remarks(self, report: Report, which_run: str) -> Report:
        """For the verdict on a single run."""
        for note in reversed((which_run, *self._all_remarks())):
            report = with_note(report, note)
        return report

    def _all_remarks(self) -> tuple[str, ...]:
        found = list(dict.fromkeys(self._remarks))
        if not self._is_afresh:
            found += remarks.on_reading(self._files)
        return (*found, *remarks.on_what_remains(self._files))

    def _on_failed_first(self, second: Report) -> str:
        which = f"That is the run on {spelled(self._one)}, so nothing was compared."
        if second.findings:
            return f"{which} The run on {spelled(self._many)} fails too: {second.summary}."
        return (
            f"{which} On {spelled(self._many)} the script works. To have it work on both, take the mesh's shape and "
            "each share of the data from the number of devices or ranks."
        )


def _cell(report: Report) -> Cell:
    return evidence_of(report)[0]


def _pair(report: Report) -> Pair:
    pair = _cell(report).pair
    assert pair
    return pair


def _comparison(report: Report) -> RunComparison:
    return evidence_of(report)[1].evidence.comparison


def _amended(report: Report, **learnt: Any) -> Report:
    """Compare the same two runs, with other values for some fields of their `Pair`."""
    return compared(_cell(report), dataclasses.replace(_pair(report), **learnt))


def _is_shorter(report: Report) -> bool:
    return own_launches(_cell(report)) < own_launches(_pair(report).first)


def _is_repeated(report: Report) -> bool | None:
    """Whether the first run has given the same numbers when it was made again. None if it was not."""
    pair = _pair(report)
    if pair.again is None:
        return None
    return not compared(pair.again[0], Pair(pair.first, is_of_script=True)).findings


def _outline(run: Report, comparison: Report) -> tuple[object, ...]:
    """What is the same for two runs that went the same way."""
    return run.cause, run.site, own_launches(_cell(run)), comparison.summary


def _has_reached(cell: Cell, rerun: Rerun) -> bool:
    for rank, call in rerun.last_calls.items():
        numbers = cell.ranks[rank].numbers if rank in cell.ranks else None
        if numbers is None or len(numbers.calls) <= call:
            return False
    return True
