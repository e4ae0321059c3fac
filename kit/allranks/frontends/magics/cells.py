"""`%%allranks`: run one cell, in the foreground or the background, and say how it ended."""

from __future__ import annotations

import argparse
import threading
from typing import Any

from IPython.display import display

from allranks.cluster.job import Job
from allranks.cluster.output.screens import Background, default_screen
from allranks.cluster.session import Session
from allranks.english import joined
from allranks.errors import AllranksError, CellError, Divergence
from allranks.frontends.flags import checks_of
from allranks.report import Report, evidence_of
from allranks.views.text import printable

_INTERRUPTED = "The cell was interrupted."


class Cells:
    """The notebook's side of a cell: its name and line numbers, and the thread that waits for a background one."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._typed = ""  # the whole of the cell that the notebook is running
        self._background: threading.Thread | None = None
        self.background_report: Report | None = None  # if the last cell ran in the background, and has ended
        shell.events.register("pre_run_cell", self._note_cell)

    def _note_cell(self, cell: Any) -> None:
        self._typed = cell.raw_cell or ""

    def run(self, session: Session, flags: argparse.Namespace, source: str) -> None:
        """Run a cell with the flags of `%%allranks`. Unless it runs in the background, raise if it fails."""
        job = Job(
            source="\n" * self._lines_above(source) + source,
            name=f"In[{len(self._shell.history_manager.input_hist_raw) - 1}]",
            ranks=flags.ranks,
            checks=checks_of(flags),
        )
        screen = Background() if flags.background else default_screen()
        session.start_cell(job, screen)
        self.background_report = None
        if isinstance(screen, Background):
            self._background = threading.Thread(target=self._finish_later, args=(session, flags, screen), daemon=True)
            self._background.start()
            return
        report = self._finish(session, flags)
        is_interrupted = session.interrupted and not session.was_quit  # to leave the prompt is no error
        failure = _failure(report, flags.expect, interrupted=is_interrupted)
        if not isinstance(failure, CellError):
            display(report)
        if failure:
            raise failure

    def _lines_above(self, source: str) -> int:
        """Count the lines above the code in the editor: this magic and perhaps others, or in auto mode none."""
        above, found, _ = self._typed.rpartition(source.rstrip() or source)
        if not found:
            return 1
        return above.count("\n")

    def _finish(self, session: Session, flags: argparse.Namespace) -> Report:
        report = session.finish()
        if flags.out:
            self._shell.user_ns[flags.out] = report
        return report

    def _finish_later(self, session: Session, flags: argparse.Namespace, screen: Background) -> None:
        try:
            report = self.background_report = self._finish(session, flags)
            remark = ""
            if session.interrupted:
                remark = _INTERRUPTED
            elif flags.expect:
                remark = str(_failure(report, flags.expect, interrupted=False) or "")
            screen.conclude(report, remark)
        except AllranksError as error:
            screen.conclude(None, str(error))

    def end_background(self, session: Session | None) -> bool:
        """Interrupt a background cell, and wait for its verdict. Returns whether one was still running."""
        if self._background is None or session is None:
            return False
        if not session.interrupt():
            return False
        self._background.join()
        return True


def _failure(report: Report, expected: str | None, *, interrupted: bool) -> AllranksError | None:
    """Return the error with which the cell fails in the notebook, if any."""
    summary = printable(report.summary)
    if interrupted and not report.findings:
        return AllranksError(_INTERRUPTED)
    if expected and report.cause != expected:
        return Divergence(f"expected {expected}, but found {report.cause}: {summary}", report)
    if not report.findings:
        return None
    if expected and not interrupted:
        return None
    _, verdict = evidence_of(report)
    first, *others = verdict.findings
    all_raised_alike = report.cause == "error" and not first.sides and not others
    if all_raised_alike:
        parts = [*first.details, first.advice]
        for note in report.notes:
            parts.append(f"note: {note}")
        return CellError(summary, report, printable(joined("\n", parts)))
    return Divergence(f"{summary} ({report.cause})", report)
