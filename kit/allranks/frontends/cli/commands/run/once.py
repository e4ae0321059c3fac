"""One run of a script, from the start of its ranks to their end."""

from __future__ import annotations

import sys
from typing import NamedTuple

from allranks.cluster.job import Job
from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Session
from allranks.cluster.start.options import Options
from allranks.errors import AllranksError
from allranks.protocol.engine import Delay
from allranks.report import Report


class FinishedRun(NamedTuple):
    report: Report
    interrupted: bool
    delays: list[Delay] | None  # as `Session.delays`

    @property
    def is_clean(self) -> bool:
        return not (self.report.findings or self.interrupted)


def run_once(options: Options, job: Job, screen: Terminal, out: str | None, *, is_last: bool = True) -> FinishedRun:
    """Start ranks, run the script on them, and end them.

    Args:
        options: how to start the ranks.
        job: the script and its checks.
        screen: shows the script's output.
        out: the folder or URL for the trace, if it is to be stored.
        is_last: whether no other run follows. If one does, the trace of a clean run is not stored.
    """
    session = Session(options)
    try:
        session.start_cell(job, screen)
        report = session.finish()
        run = FinishedRun(report, session.interrupted, session.delays)
        is_worth_storing = is_last or not run.is_clean
        if out and is_worth_storing:
            try:
                session.save(out)
            except AllranksError as error:  # the verdict is still worth having
                print(f"allranks: {error}", file=sys.stderr)
    finally:
        session.stop()
    return run
