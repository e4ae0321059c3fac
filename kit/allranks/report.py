"""A verdict with its evidence: what `Cluster.run` and `load` return."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from allranks.diagnosis.delays.table import DelayRow
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.findings import Finding, Verdict
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.trace.cell import Cell, Pair
from allranks.trace.layout import MANIFEST
from allranks.trace.reading.load import load_run
from allranks.trace.storage import urls
from allranks.trace.storage.downloads import downloaded, names_files
from allranks.views.text import finding_text, quiet_line, verdict_text

if TYPE_CHECKING:
    import pandas as pd

# Whoever asks about a running job suspects a hang, and need not sit out the job's own timeout.
PATIENCE = 5.0
_BYTES_PER_ROW = 600  # at the peak of building a table


class ReportedSite(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


@dataclasses.dataclass(frozen=True)
class ReportedFinding:
    """One fault, as `Report.findings` lists it."""

    cause: str  # such as "absent" or "mismatch"
    culprits: list[int]  # empty where the evidence does not decide whose fault it is
    site: ReportedSite | None  # the line to look at
    summary: str  # its first line
    position: int | None  # the number of the collective at which the ranks diverge, from 1
    text: str  # all of it, as it is printed
    hosts: dict[int, str]  # the host's name, for each rank that it shows


class Report:
    """The verdict on one cell, job or log. Print it, or show it in a notebook, to read it whole.

    `cause`, `culprits`, `site` and `summary` are those of the first of its `findings`. `events`, `shapes`, `comms`
    and `delays` give the evidence as tables. Get one from `load` or `Cluster.run`.
    """

    def __init__(self, cell: Cell, verdict: Verdict) -> None:
        self._cell, self._verdict = cell, verdict

    @functools.cached_property
    def findings(self) -> list[ReportedFinding]:
        """The root cause first, then any faults that involve other ranks only. Empty where nothing was found."""
        return [_reported(finding) for finding in self._verdict.findings]

    @property
    def cause(self) -> str:
        """The name of the root cause, such as "absent" or "mismatch". It is "none" where nothing was found."""
        return str(self._verdict.cause)

    @property
    def culprits(self) -> list[int]:
        """The ranks at fault. Empty where nothing was found, or where the evidence does not decide between them."""
        if not self.findings:
            return []
        return self.findings[0].culprits

    @property
    def site(self) -> ReportedSite | None:
        """The file and line to look at, if the evidence names any."""
        if not self.findings:
            return None
        return self.findings[0].site

    @property
    def summary(self) -> str:
        """The verdict in one line. Where nothing was found, it says what was checked or is left open."""
        if not self.findings:
            return quiet_line(self._cell, self._verdict)
        return self.findings[0].summary

    @property
    def notes(self) -> list[str]:
        """What is worth a word though it is no finding, such as a check that was skipped or evidence that was lost."""
        return list(self._verdict.notes)

    @functools.cached_property
    def events(self) -> pd.DataFrame:
        """A pandas DataFrame with one row per record. Of a large trace, the records are read now."""
        from allranks.views.tables import events_frame

        return events_frame(self._whole_cell())

    @functools.cached_property
    def shapes(self) -> pd.DataFrame:
        """A pandas DataFrame with one row per collective and one column per group of ranks."""
        from allranks.views.tables import shapes_frame

        if self._cell.read_whole:
            return shapes_frame(Evidence(self._whole_cell()))
        return shapes_frame(self._verdict.evidence)

    @functools.cached_property
    def comms(self) -> pd.DataFrame:
        """A pandas DataFrame of what was communicated: one row per collective or message, largest total first."""
        from allranks.views.tables import comms_frame

        return comms_frame(self._whole_cell())

    @functools.cached_property
    def delays(self) -> pd.DataFrame:
        """A pandas DataFrame of who held the job up: one row per rank and line, largest first.

        `seconds` is the time that the job would gain, and `share` its part of the steady run.
        """
        from allranks.views.tables import delays_frame

        return delays_frame(self._verdict.evidence.delays)

    def _whole_cell(self) -> Cell:
        """Return the cell with all of its records. For the verdict on a large trace, only the last were read."""
        import psutil

        cell = self._cell
        if cell.read_whole is None:
            return cell
        count = sum(len(seen.events) + seen.unread for seen in cell.ranks.values())
        needed, free = count * _BYTES_PER_ROW, psutil.virtual_memory().available
        if needed > free:
            raise AllranksError(
                f"A table of all {count:,} records needs about {needed / 1e9:,.0f} GB, and {free / 1e9:,.0f} GB are "
                f"free. Copy {MANIFEST} and the ranks that matter to a folder of their own, and load that."
            )
        return cell.read_whole()

    def dashboard(self) -> object:
        """Return the dashboard of this report, with its timeline, tables and stacks, to display in a notebook."""
        from allranks.views.dashboard import dashboard

        number = self._cell.number
        return dashboard(dict, lambda _: (self._cell, self._verdict), lambda _: False, number)

    def __str__(self) -> str:
        return verdict_text(self._cell, self._verdict)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from allranks.views.html import verdict_html

        return verdict_html(self._cell, self._verdict)


def _reported(finding: Finding) -> ReportedFinding:
    site = None
    if finding.site:
        site = ReportedSite(finding.site.file, finding.site.line)
    return ReportedFinding(
        cause=str(finding.cause),
        culprits=list(finding.culprits),
        site=site,
        summary=finding.summary,
        position=finding.position,
        text=finding_text(finding),
        hosts=dict(finding.hosts),
    )


def as_json(report: Report) -> dict[str, object]:
    """Return what `--json` writes."""
    delays = report._verdict.evidence.delays
    findings = []
    for reported in report.findings:
        hosts = {str(rank): host for rank, host in reported.hosts.items()}
        findings.append({**vars(reported), "site": _site_as_json(reported.site), "hosts": hosts})
    return {
        "cause": report.cause,
        "culprits": report.culprits,
        "site": _site_as_json(report.site),
        "summary": report.summary,
        "findings": findings,
        "notes": report.notes,
        "delays": [_delay_as_json(row) for row in delays.rows()],
        "unmeasured": list(delays.unmeasured),
    }


def _delay_as_json(row: DelayRow) -> dict[str, object]:
    site = None
    if row.frame:
        site = ReportedSite(row.frame.file, row.frame.line)
    seconds, share = round(row.seconds, 6), round(row.share, 6)
    return {
        "rank": row.rank,
        "seconds": seconds,
        "share": share,
        "reason": str(row.reason),
        "site": _site_as_json(site),
    }


def _site_as_json(site: ReportedSite | None) -> dict[str, object] | None:
    if site is None:
        return None
    return site._asdict()


def evidence_of(report: Report) -> tuple[Cell, Verdict]:
    """Return what a report was made from, for the views. It is no method, to keep it out of the public interface."""
    return report._cell, report._verdict


def with_note(report: Report, note: str) -> Report:
    cell, verdict = evidence_of(report)
    return Report(cell, dataclasses.replace(verdict, notes=(note, *verdict.notes)))


def diff(first: Report, second: Report) -> Report:
    """Compare the numbers of two runs, and return the verdict. Its cause is "differs" or "none".

    Args:
        first: The report on a cell or a job that ran with `numbers=True` or `--numbers`.
        second: That on another: with other devices, other code, or resumed from a checkpoint of the first.

    Raises:
        AllranksError: If a run has no numbers, or if the two have nothing in common.
    """
    for report in (first, second):
        if not isinstance(report, Report):
            raise AllranksError(f"diff takes two reports, not {type(report).__name__}. `allranks.load` opens a trace.")
    remarks = []
    for report, which in ((first, "first"), (second, "second")):
        if report._cell.pair:
            raise AllranksError(f"The {which} report is a comparison itself. Give the reports on two runs.")
        if not any(seen.numbers for seen in report._cell.ranks.values()):
            raise AllranksError(f"The {which} run has no numbers. Run it again with --numbers, or numbers=True.")
        if not any(seen.numbers and seen.numbers.calls for seen in report._cell.ranks.values()):
            raise AllranksError(f"The {which} run has no numbers of any launch or reduction: {report.summary}.")
        if report.findings:
            remarks.append(f"The {which} run has a finding of its own: {report.summary}.")
    report = compared(second._cell, Pair(first._cell, remarks=tuple(remarks)))
    if report._verdict.evidence.comparison.are_unrelated:
        raise AllranksError(
            "The two runs seem to be of unrelated programs: they have no MPI reduction in common, and no jitted "
            "function with like shapes. Give two runs of the same one."
        )
    return report


def load_for_diff(address: str) -> Report:
    """Like `load`, but of a notebook's trace it takes the last cell that has numbers."""
    folder = trace_folder(address)
    if folder is None:
        raise AllranksError(f"{address} is no trace folder. Give two of those, or one script.")
    run = load_run(folder)
    cell = run.cell(run.last_cell_with_numbers())
    return Report(cell, diagnose(cell, PATIENCE))


def compared(second: Cell, pair: Pair) -> Report:
    """The verdict on a pair of runs. Its tables and its timeline are those of the second."""
    cell = dataclasses.replace(second, pair=pair, aftermath="")
    return Report(cell, diagnose(cell))


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Report:
    """Diagnose a stored trace or a log, and return the verdict.

    Args:
        path: A trace folder, of a job that has ended or still runs, or a log file, which may be packed. Either may be
            a URL, such as s3://bucket/traces. Of a folder with several runs, the newest is read. Of a notebook's
            trace, the verdict is that on the last cell with a finding, or else on the last cell.
        more: The folders of the job's other hosts, or its other logs.

    Raises:
        AllranksError: If `path` cannot be read, or is neither a trace nor a log with any line that allranks knows.
    """
    return load_all([path, *more])


def load_all(addresses: Sequence[str | os.PathLike[str]]) -> Report:
    """Diagnose the trace folders, or the log files, of one job. Each is a path or a URL, and `-` is standard input."""
    texts = [urls.as_text(address) for address in addresses]
    folders = [folder for text in texts if (folder := trace_folder(text))]
    if len(folders) < len(texts):
        return _report_on_logs(_read_logs(texts))
    run = load_run(*folders)
    cell = run.cell(run.most_telling_cell())
    return Report(cell, diagnose(cell, PATIENCE))


def _report_on_logs(cell: Cell) -> Report:
    """Go by the last states that `record` has written there. Only if those leave it open may the other lines decide."""
    by_lines = Report(cell, diagnose(cell))
    job = cell.log.recorded if cell.log else None
    if job is None:
        return by_lines
    by_states = Report(job, diagnose(job, PATIENCE))
    if by_lines.findings and not by_states.findings and not job.cut:  # after a cut, the errors are its echoes
        return by_lines
    return by_states


def trace_folder(address: str | os.PathLike[str]) -> str | None:
    """Return the trace folder that a path or URL stands for. None for a log: a file, a pipe or standard input."""
    text = urls.as_text(address)
    if urls.is_url(text):
        text = text.removesuffix(f"/{MANIFEST}")
        return None if names_files(text) else text
    path = Path(text)
    if path.name == MANIFEST:
        path = path.parent
    if str(path) == "-":
        return None
    if path.is_dir() or not path.exists():
        return os.path.join(os.curdir, path)  # or one that begins like a URL would now pass for one
    return None


def _read_logs(addresses: list[str]) -> Cell:
    from allranks.readers.logs.reader import read_logs

    paths = [Path(text) for text in addresses if not urls.is_url(text)]
    for path in paths:
        if path.is_dir():
            raise AllranksError(f"{path} is a folder. Give only trace folders, or only log files.")
    with downloaded([text for text in addresses if urls.is_url(text)]) as copies:
        return read_logs([*paths, *copies], copies)
