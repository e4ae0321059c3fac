"""A verdict with its evidence: what `Cluster.run` and `load` return."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from allranks.diagnosis import findings as diagnosed
from allranks.diagnosis.evidence import Evidence
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.trace.cell import Cell
from allranks.trace.entries import Frame
from allranks.trace.layout import MANIFEST
from allranks.trace.reading.load import load_run
from allranks.views.text import finding_text, quiet_line, verdict_text

if TYPE_CHECKING:
    import pandas as pd

# Whoever asks about a running job suspects a hang, and need not sit out the job's own timeout.
PATIENCE = 5.0
_BYTES_PER_ROW = 600  # at the peak of building a table


class Site(NamedTuple):
    file: str
    line: int


@dataclasses.dataclass(frozen=True)
class Finding:
    cause: str
    culprits: list[int]
    site: Site | None
    summary: str
    position: int | None
    text: str


class Report:
    """The verdict on one cell or one recorded job. Print it, or show it in a notebook, to read it whole."""

    def __init__(self, cell: Cell, verdict: diagnosed.Verdict) -> None:
        self._cell, self._verdict = cell, verdict

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """The root first, then any that involve other ranks only. Empty where nothing was found."""
        return [
            Finding(str(f.cause), list(f.culprits), _site(f.site), f.summary, f.position, finding_text(f))
            for f in self._verdict.findings
        ]

    @property
    def cause(self) -> str:
        return str(self._verdict.cause)

    @property
    def culprits(self) -> list[int]:
        return self.findings[0].culprits if self.findings else []

    @property
    def site(self) -> Site | None:
        return self.findings[0].site if self.findings else None

    @property
    def summary(self) -> str:
        return self.findings[0].summary if self.findings else quiet_line(self._cell, self._verdict)

    @property
    def notes(self) -> list[str]:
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

        return shapes_frame(Evidence(self._whole_cell()) if self._cell.read_whole else self._verdict.evidence)

    @functools.cached_property
    def comms(self) -> pd.DataFrame:
        """A pandas DataFrame of what was communicated: one row per collective or message, largest total first."""
        from allranks.views.tables import comms_frame

        return comms_frame(self._whole_cell())

    def _whole_cell(self) -> Cell:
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
        from allranks.views.dashboard import dashboard

        number = self._cell.number
        return dashboard(dict, lambda _: (self._cell, self._verdict), lambda _: False, number)

    def __str__(self) -> str:
        return verdict_text(self._cell, self._verdict)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from allranks.views.html import verdict_html

        return verdict_html(self._cell, self._verdict)


def _site(frame: Frame | None) -> Site | None:
    return Site(frame.file, frame.line) if frame else None


def as_json(report: Report) -> dict[str, object]:
    def site(site: Site | None) -> dict[str, object] | None:
        return site._asdict() if site else None

    return {
        "cause": report.cause,
        "culprits": report.culprits,
        "site": site(report.site),
        "summary": report.summary,
        "findings": [{**vars(finding), "site": site(finding.site)} for finding in report.findings],
        "notes": report.notes,
    }


def evidence_of(report: Report) -> tuple[Cell, diagnosed.Verdict]:
    return report._cell, report._verdict


def load(path: str | os.PathLike[str]) -> Report:
    """Read a trace folder, of a job that has ended or still runs, or a log file.

    Of a notebook's trace this is the last cell with a finding, or else the last cell.
    """
    return load_all([Path(path)])


def load_all(paths: list[Path]) -> Report:
    if len(paths) == 1 and paths[0].name == MANIFEST:
        paths = [paths[0].parent]
    if len(paths) == 1 and _may_be_trace(paths[0]):
        run = load_run(paths[0])
        cell = run.cell(run.most_telling_cell())
        return Report(cell, diagnose(cell, PATIENCE))
    if folders := [path for path in paths if path.is_dir()]:
        raise AllranksError(f"{folders[0]} is a folder. Give one trace folder, or only log files.")
    from allranks.readers.logs.reader import read_logs

    cell = read_logs(paths)
    return Report(cell, diagnose(cell))


def _may_be_trace(path: Path) -> bool:
    """A pipe holds a log, and so does `-`, which is standard input."""
    return str(path) != "-" and (path.is_dir() or not path.exists())
