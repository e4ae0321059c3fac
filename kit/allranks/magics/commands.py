"""What the magics do: each command of `%ranks` is the method of `Commands` with that name."""

from __future__ import annotations

import argparse
import re
import threading
from typing import Any

from IPython.display import display

from allranks.cluster import status
from allranks.cluster.launch.options import Options
from allranks.cluster.output.screens import Background, default_screen
from allranks.cluster.session import Job, Session
from allranks.cluster.variables import tables, transfer
from allranks.cluster.variables.sync import sync
from allranks.errors import AllranksError, Divergence
from allranks.magics.grammar import ATTACH, CELL, COMMANDS, DOCTOR, SAVE, START, SYNC, Parser
from allranks.report import Report
from allranks.views import text
from allranks.views.html import table_html

_MOST_ROWS = 200


class Commands:
    """The notebook's cluster, and the commands that act on it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._session: Session | None = None
        self._options: Options | None = None
        self._background: threading.Thread | None = None

    def run_cell(self, line: str, source: str) -> None:
        flags = CELL.read(line)
        if flags.out and not flags.out.isidentifier():
            CELL.error(f"--out needs a variable name, not {flags.out!r}")
        if self._session is None:
            print("No ranks are running, so two local ones are started. `%ranks start N` chooses otherwise.")
            self._start(Options())
        session = self._live()
        name = f"In[{len(self._shell.history_manager.input_hist_raw) - 1}]"
        # The magic's own line counts, so that line numbers are those of the editor.
        checks = {"guard": not flags.no_guard, "deep": flags.deep, "values": not flags.no_values, "nans": flags.nans}
        job = Job("\n" + source, name, flags.ranks, flags.timeout, **checks)
        if flags.background:
            screen = Background()
            session.start_cell(job, screen)
            self._background = threading.Thread(target=self._finish_later, args=(session, flags, screen), daemon=True)
            self._background.start()
            return
        session.start_cell(job, default_screen())
        report = self._finish(session, flags)
        display(report)
        failure = _failure(report, flags.expect, session.interrupted)
        if failure:
            raise failure

    def _finish(self, session: Session, flags: argparse.Namespace) -> Report:
        report = session.finish()
        if flags.out:
            self._shell.user_ns[flags.out] = report
        return report

    def _finish_later(self, session: Session, flags: argparse.Namespace, screen: Background) -> None:
        try:
            report = self._finish(session, flags)
            failure = _failure(report, flags.expect, False) if flags.expect else None
            screen.conclude(report, str(failure or ""))
        except AllranksError as error:
            screen.conclude(None, str(error))

    def command(self, line: str) -> object:
        name, rest = (*line.strip().split(None, 1), "", "")[:2]
        if name and name not in COMMANDS:
            raise AllranksError(f"There is no `%ranks {name}`. Choose one of: {', '.join(COMMANDS)}.")
        if name and COMMANDS[name].startswith(":"):
            Parser(prog="%ranks").read(rest)
        elif name in ("compare", "pull", "push") and not rest:
            raise AllranksError(f"Use it as `%ranks {name} {COMMANDS[name].partition(':')[0]}`.")
        return getattr(self, name or "status")(rest)

    def start(self, rest: str) -> None:
        flags = START.read(rest)
        options = Options(
            flags.n, flags.runtime, flags.devices, dict(flags.env), flags.launcher, flags.profile, dict(flags.set)
        )
        if self._session and options == self._options and not self._session.trouble():
            print("These ranks are running already, and keep their variables. `%ranks restart` gives fresh ones.")
            return
        self._start(options)

    def attach(self, rest: str) -> None:
        flags = ATTACH.read(rest)
        self._start(Options(runtime=flags.runtime, attach=flags.target))

    def _start(self, options: Options) -> None:
        if self._session:
            raise AllranksError("Ranks are running already. Use `%ranks restart`, or `%ranks stop` first.")
        with default_screen().progress() as progress:
            self._session, self._options = Session(options, progress), options
        devices = ", ".join(sorted(set(self._session.ranks.devices.values())))
        kind = "MPI" if options.runtime == "mpi" else f"jax.distributed, {devices} each"
        print(f"{text.counted(self._session.ranks.size, 'rank')} ready ({kind})")

    def stop(self, rest: str = "") -> None:
        self.shut_down()
        if self._options and self._options.attach is not None:
            print("detached; the engines keep running")
        else:
            print("ranks stopped")

    def shut_down(self) -> None:
        self._end_background()
        session, self._session = self._session, None
        if session:
            session.stop()

    def restart(self, rest: str) -> None:
        if self._options is None:
            raise AllranksError("There are no ranks to restart. Run `%ranks start N`.")
        if self._options.attach is not None:
            raise AllranksError(
                "Attached engines are not ours to restart. Run `%ranks stop`, restart them, and attach again."
            )
        self.shut_down()
        self._start(self._options)

    def recover(self, rest: str) -> None:
        self._end_background()
        print(text.printable(self._live().recover()))

    def _end_background(self) -> None:
        supervisor = self._session.supervisor if self._session else None
        if self._background and supervisor:
            supervisor.interrupted = True
            self._background.join()

    def status(self, rest: str) -> None:
        if self._session:
            _show(status.status(self._session))
        else:
            print("No ranks are running. Run `%ranks start N`.")

    def stacks(self, rest: str) -> None:
        print(status.stacks(self._live()))

    def show(self, rest: str) -> None:
        from allranks.views.dashboard import dashboard

        session = self._live()
        if not session.number:
            raise AllranksError("There is nothing to show yet. Run an %%allranks cell first.")
        display(
            dashboard(lambda: range(1, session.number + 1), session.look_afresh, session.is_running, session.number)
        )

    def shapes(self, rest: str) -> None:
        _show(tables.shapes(self._live().ranks, rest))

    def compare(self, rest: str) -> None:
        # The expression is Python, so it must not go through a shell's quoting.
        pattern = r"(?:^|\s)--(rtol|atol)[=\s]+(\S+)"
        try:
            tolerances = {"rtol": 0.0, "atol": 0.0} | {name: float(value) for name, value in re.findall(pattern, rest)}
        except ValueError:
            raise AllranksError("--rtol and --atol take a number, such as 1e-6.") from None
        _show(tables.compare(self._live().ranks, re.sub(pattern, "", rest).strip(), **tolerances))

    def pull(self, rest: str) -> object:
        return transfer.pull(self._live().ranks, rest, lambda remark: print(text.printable(remark)))

    def push(self, rest: str) -> None:
        if rest not in self._shell.user_ns:
            raise AllranksError(f"The notebook has no variable {rest!r}. Give one name, defined in an ordinary cell.")
        print(transfer.push(self._live().ranks, rest, self._shell.user_ns[rest]))

    def sync(self, rest: str) -> None:
        flags, session = SYNC.read(rest), self._live()
        names = flags.names or session.out_of_step
        if not names:
            raise AllranksError("The last cell's verdict listed no variables. Name them: `%ranks sync step seen`.")
        print(text.printable(sync(session.ranks, names, flags.source)))

    def save(self, rest: str) -> None:
        print(f"trace saved in {self._live().save(SAVE.read(rest).folder.expanduser())}")

    def doctor(self, rest: str) -> None:
        from allranks.doctor.examination import examine

        print(examine(self._live(), DOCTOR.read(rest).timeout).text)

    def _live(self) -> Session:
        if self._session is None:
            raise AllranksError("No ranks are running. Run `%ranks start N`.")
        return self._session


def _failure(report: Report, expected: str | None, interrupted: bool) -> AllranksError | None:
    if interrupted and not report.findings:
        return AllranksError("The cell was interrupted.")
    if expected and report.cause != expected:
        return Divergence(f"expected {expected}, but found {report.cause}: {text.printable(report.summary)}", report)
    if report.findings and (interrupted or not expected):
        return Divergence(f"{text.printable(report.summary)} ({report.cause})", report)
    return None


def _show(table: tables.RankTable) -> None:
    rows = table.rows[:_MOST_ROWS]
    if rows:
        marks = ["!" if index in table.marked else "?" if index in table.unknown else "" for index in range(len(rows))]
        plain = text.table([["", *table.header], *([mark, *row] for mark, row in zip(marks, rows))])
        rows = [[f"? {row[0]}", *row[1:]] if mark == "?" else row for mark, row in zip(marks, rows)]
        display({"text/plain": plain, "text/html": table_html(table.header, rows, table.marked)}, raw=True)
    if len(rows) < len(table.rows):
        print(f"{len(table.rows) - len(rows):,} more rows are left out; name a part to see them.")
    if table.caption:
        print(text.printable(table.caption))
