"""What the magics do: each command of `%ranks` is the method of `Commands` with that name."""

from __future__ import annotations

import re
from typing import Any

from IPython.display import display

from allranks.cluster import post_mortem, status
from allranks.cluster.output.screens import default_screen
from allranks.cluster.session import Session
from allranks.cluster.start.options import Options
from allranks.cluster.variables import tables, transfer
from allranks.cluster.variables.push import push
from allranks.cluster.variables.sync import sync, sync_skew
from allranks.errors import AllranksError
from allranks.frontends.magics import autoreload
from allranks.frontends.magics.auto import AutoMode
from allranks.frontends.magics.cells import Cells
from allranks.frontends.magics.grammar import (
    ATTACH,
    AUTO,
    CELL,
    COMMANDS,
    DEBUG,
    DOCTOR,
    PUSH,
    SAVE,
    SHOW,
    START,
    SYNC,
    Parser,
)
from allranks.report import PATIENCE, load
from allranks.trace import folder
from allranks.verbose import tolerate
from allranks.views import text
from allranks.views.comms import comms_table
from allranks.views.html import table_html

_MOST_ROWS = 200


class Commands:
    """The notebook's cluster, and the commands that act on it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.session: Session | None = None
        self._options: Options | None = None
        self._cells = Cells(shell)
        self.auto_mode = AutoMode(shell)
        shell.events.register("post_run_cell", self._share_autoreload)

    def _share_autoreload(self, result: object = None) -> None:
        """At once, since autoreload misses the edits that are made before it is loaded."""
        if self.session:
            with tolerate("pass %autoreload on to the ranks", AllranksError):
                self.session.share_magics(autoreload.magics_for_the_ranks(self._shell))

    def run_cell(self, line: str, source: str) -> None:
        flags = CELL.read(line)
        if flags.out and not flags.out.isidentifier():
            CELL.error(f"--out needs a variable name, not {flags.out!r}")
        if self.session is None:
            print("No ranks are running, so two local ones are started. `%ranks start N` chooses otherwise.")
            self._start(Options())
        self._share_autoreload()
        self._cells.run(self._live(), flags, source)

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
        if self.session and options == self._options and not self.session.trouble():
            print("These ranks are running already, and keep their variables. `%ranks restart` gives fresh ones.")
            return
        self._start(options)

    def attach(self, rest: str) -> None:
        flags = ATTACH.read(rest)
        self._start(Options(runtime=flags.runtime, attach=flags.target))

    def _start(self, options: Options) -> None:
        if self.session:
            raise AllranksError("Ranks are running already. Use `%ranks restart`, or `%ranks stop` first.")
        with default_screen().progress() as progress:
            self.session, self._options = Session(options, progress), options
        devices = " or ".join(sorted(set(self.session.ranks.devices.values())))
        kind = "MPI" if options.runtime == "mpi" else f"jax.distributed, {devices} each"
        print(f"{text.counted(self.session.ranks.size, 'rank')} ready ({kind})")

    def stop(self, rest: str = "") -> None:
        self.shut_down()
        if self._options and self._options.attach is not None:
            print("detached; the engines keep running")
        else:
            print("ranks stopped")

    def shut_down(self) -> None:
        self._cells.end_background(self.session)
        session, self.session = self.session, None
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
        session = self._live()
        if self._cells.end_background(session):
            print("The background cell was ended, and has its verdict so far.")
            if not session.trouble():
                print("No rank is stuck, and all keep their variables.")
                return
        print(text.printable(session.recover()))

    def auto(self, rest: str) -> None:
        if mode := AUTO.read(rest).mode:
            self.auto_mode.is_on = mode == "on"
        if self.auto_mode.is_on:
            print("Plain cells run on the ranks. Begin one with %%local to run it in the notebook's own kernel.")
        else:
            print("Plain cells run in the notebook's own kernel.")

    def status(self, rest: str) -> None:
        if self.session is None:
            print("No ranks are running. Run `%ranks start N`.")
            return
        _show(status.status(self.session))
        if self._cells.background_report:  # its own cell cannot show it after the page has been reloaded
            print("The last cell ran in the background, and ended with this verdict:")
            display(self._cells.background_report)

    def debug(self, rest: str) -> None:
        post_mortem.debug(self._live(), default_screen(), DEBUG.read(rest).commands)

    def stacks(self, rest: str) -> None:
        print(status.stacks(self._live()))

    def show(self, rest: str) -> None:
        from allranks.views.dashboard import dashboard, dashboard_of_run

        if trace := SHOW.read(rest).folder:
            path = trace.expanduser()
            display(dashboard_of_run(folder.load(path), PATIENCE) if path.is_dir() else load(path).dashboard())
            return
        session = self._after_a_cell()
        display(dashboard(session.ranks.agents.run.cell_names, session.look_afresh, session.is_running, session.number))

    def comms(self, rest: str) -> None:
        session = self._after_a_cell()
        table = comms_table(session.look_afresh(session.number)[0])
        _show(tables.RankTable(table.header, table.rows, table.marked, table.caption), "`Report.comms` has them all")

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
        names = PUSH.read(rest.replace(",", " ")).names
        print(push(self._live().ranks, names, self._shell.user_ns, self._cell_name))

    def _cell_name(self, file: str) -> str | None:
        label = self._shell.compile.format_code_name(file)
        return str(label[1]) if label else None

    def sync(self, rest: str) -> None:
        flags, session = SYNC.read(rest), self._live()
        if flags.names:
            print(text.printable(sync(session.ranks, flags.names, flags.source)))
        else:
            print(text.printable(sync_skew(session.ranks, session.skew, flags.source)))

    def save(self, rest: str) -> None:
        print(f"trace saved in {self._live().save(SAVE.read(rest).folder.expanduser())}")

    def doctor(self, rest: str) -> None:
        from allranks.cluster.doctor import examine

        print(examine(self._live(), DOCTOR.read(rest).timeout).text)

    def _live(self) -> Session:
        if self.session is None:
            raise AllranksError("No ranks are running. Run `%ranks start N`.")
        return self.session

    def _after_a_cell(self) -> Session:
        if not self._live().number:
            raise AllranksError("There is nothing to show yet. Run an %%allranks cell first.")
        return self._live()


def _show(table: tables.RankTable, for_more: str = "name a part to see them") -> None:
    rows = table.rows[:_MOST_ROWS]
    if rows:
        marks = ["!" if index in table.marked else "?" if index in table.unknown else "" for index in range(len(rows))]
        plain = text.table([["", *table.header], *([mark, *row] for mark, row in zip(marks, rows))])
        rows = [[f"? {row[0]}", *row[1:]] if mark == "?" else row for mark, row in zip(marks, rows)]
        display({"text/plain": plain, "text/html": table_html(table.header, rows, table.marked)}, raw=True)
    if len(rows) < len(table.rows):
        print(f"{len(table.rows) - len(rows):,} more rows are left out; {for_more}.")
    if table.caption:
        print(text.printable(table.caption))
