"""One run of a script, from the start of its ranks to their end."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

from allranks.cluster.output.screens import Terminal
from allranks.cluster.session import Job, Session
from allranks.cluster.start.options import Options
from allranks.errors import AllranksError
from allranks.protocol.engine import Delay
from allranks.report import Report


class Outcome(NamedTuple):
    report: Report
    interrupted: bool
    delays: list[Delay] | None  # as `Session.delays`


def run_once(options: Options, job: Job, screen: Terminal, out: Path | None, *, is_last: bool = True) -> Outcome:
    """The trace goes to `out`, unless the run is clean and another follows."""
    session = Session(options)
    try:
        session.start_cell(job, screen)
        report = session.finish()
        if out and (is_last or report.findings or session.interrupted):
            try:
                session.save(out)
            except AllranksError as error:  # the verdict is still worth having
                print(f"allranks: {error}", file=sys.stderr)
    finally:
        session.stop()
    return Outcome(report, session.interrupted, session.delays)
