"""The commands of `%ranks`: a function for each, and at the end the table that gives it a parser and a help text."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

from IPython.display import display

from allranks.cluster import post_mortem, status
from allranks.cluster.output.screens import default_screen
from allranks.cluster.start.options import Options
from allranks.cluster.variables import tables, transfer
from allranks.cluster.variables.push import push
from allranks.cluster.variables.sync import sync, sync_skew
from allranks.errors import AllranksError, Divergence
from allranks.frontends.cli.destinations import Destinations
from allranks.frontends.magics import grammar
from allranks.frontends.magics.notebook import NotebookState
from allranks.frontends.magics.reports import named_report
from allranks.report import PATIENCE, Report, diff, evidence_of, load, trace_folder
from allranks.trace.reading.load import load_run
from allranks.views import text
from allranks.views.comms import comms_table
from allranks.views.delays import delays_table
from allranks.views.html import table_html

_MOST_ROWS = 200
_PAGE_SUFFIXES = (".html", ".htm")

Action = Callable[[NotebookState, Namespace], object]  # what it returns is the magic's value


@dataclass(frozen=True)
class MagicCommand:
    name: str
    summary: str
    action: Action
    parser: grammar.LineParser = grammar.NO_ARGUMENTS
    arguments: str = ""  # as the help shows them
    needs_arguments: bool = False
    takes_code: bool = False  # for the ranks, so its braces and dollars are not the notebook's to expand

    @property
    def usage(self) -> str:
        return f"%ranks {self.name} {self.arguments}".strip()


def run_line(notebook: NotebookState, line: str) -> object:
    """Do what `%ranks` does. Returns the command's value, if it has one."""
    line = grammar.without_comment(line)
    name, rest = _split(line)
    if not (name in COMMANDS and COMMANDS[name].takes_code):
        name, rest = _split(notebook.shell.var_expand(line))
    command = COMMANDS.get(name or "status")
    if command is None:
        raise AllranksError(f"There is no `%ranks {name}`. Choose one of: {', '.join(COMMANDS)}.")
    if command.needs_arguments and not rest:
        raise AllranksError(f"Use it as `{command.usage}`.")
    try:
        return command.action(notebook, command.parser.read(rest))
    except KeyboardInterrupt:  # its traceback would only show our own code
        raise AllranksError(f"`%ranks {command.name}` was interrupted.") from None


def help_text() -> str:
    lines = "\n".join(f"{command.usage}: {command.summary}" for command in COMMANDS.values())
    return f"Manage and inspect the ranks.\n\n{lines}\n\n{grammar.START.format_help()}"


def _split(line: str) -> tuple[str, str]:
    """Return the first word and the rest. Either may be empty."""
    words = [*line.strip().split(maxsplit=1), "", ""]
    return words[0], words[1]


# The ranks


def _start(notebook: NotebookState, flags: Namespace) -> None:
    options = Options(
        n=flags.n,
        runtime=flags.runtime,
        devices=flags.devices,
        env=dict(flags.env),
        launcher=flags.launcher,
        profile=flags.profile,
        settings=dict(flags.set),
    )
    session = notebook.session
    if session and options == notebook.options and not session.trouble():
        print("These ranks are running already, and keep their variables. `%ranks restart` gives fresh ones.")
        return
    notebook.start(options)


def _attach(notebook: NotebookState, flags: Namespace) -> None:
    notebook.start(Options(runtime=flags.runtime, attach=flags.target))


def _stop(notebook: NotebookState, flags: Namespace) -> None:
    notebook.shut_down()
    if notebook.options and notebook.options.attach is not None:
        print("detached; the engines keep running")
    else:
        print("ranks stopped")


def _restart(notebook: NotebookState, flags: Namespace) -> None:
    if notebook.options is None:
        raise AllranksError("There are no ranks to restart. Run `%ranks start N`.")
    if notebook.options.attach is not None:
        raise AllranksError(
            "Attached engines are not ours to restart. Run `%ranks stop`, restart them, and attach again."
        )
    notebook.shut_down()
    notebook.start(notebook.options)


def _recover(notebook: NotebookState, flags: Namespace) -> None:
    session = notebook.live_session()
    if notebook.cells.end_background(session):
        print("The background cell was ended, and has its verdict so far.")
        if not session.trouble():
            print("No rank is stuck, and all keep their variables.")
            return
    print(text.printable(session.recover()))


def _auto(notebook: NotebookState, flags: Namespace) -> None:
    if flags.mode:
        notebook.auto_mode.is_on = flags.mode == "on"
    if notebook.auto_mode.is_on:
        print("Plain cells run on the ranks. Begin one with %%local to run it in the notebook's own kernel.")
    else:
        print("Plain cells run in the notebook's own kernel.")


def _doctor(notebook: NotebookState, flags: Namespace) -> None:
    from allranks.cluster.doctor import examine

    print(examine(notebook.live_session(), flags.timeout).text)


# What they do, and did


def _status(notebook: NotebookState, flags: Namespace) -> None:
    if notebook.session is None:
        print("No ranks are running. Run `%ranks start N`.")
        return
    _display_table(status.status(notebook.session))
    if report := notebook.cells.background_report:  # its own cell cannot show it after the page has been reloaded
        print("The last cell ran in the background, and ended with this verdict:")
        display(report)


def _debug(notebook: NotebookState, flags: Namespace) -> None:
    post_mortem.debug(notebook.live_session(), default_screen(), flags.commands)


def _stacks(notebook: NotebookState, flags: Namespace) -> None:
    print(status.stacks(notebook.live_session()))


def _show(notebook: NotebookState, flags: Namespace) -> None:
    from allranks.views.dashboard import dashboard, dashboard_of_run

    if notebook.comparison and not flags.folder:
        display(notebook.comparison.dashboard())
        return
    if not flags.folder:
        session = notebook.session_with_cells()
        names = session.ranks.agents.run.cell_names
        display(dashboard(names, session.look_afresh, session.is_running, session.number))
        return
    if folder := trace_folder(flags.folder):
        display(dashboard_of_run(load_run(folder), PATIENCE))
    else:
        display(load(flags.folder).dashboard())


def _comms(notebook: NotebookState, flags: Namespace) -> None:
    cell, _ = evidence_of(_report_on(notebook, flags.folder))
    comms = comms_table(cell)
    table = tables.RankTable(comms.header, comms.rows, comms.marked, comms.caption)
    _display_table(table, for_more="`Report.comms` has them all")


def _delays(notebook: NotebookState, flags: Namespace) -> None:
    _, verdict = evidence_of(_report_on(notebook, flags.folder))
    delays = delays_table(verdict.evidence)
    table = tables.RankTable(delays.header, delays.rows, delays.marked, delays.caption)
    _display_table(table, for_more="`Report.delays` has them all")


def _diff(notebook: NotebookState, flags: Namespace) -> None:
    notebook.comparison = None
    first, second = (named_report(notebook.shell.user_ns, name) for name in flags.reports)
    report = notebook.comparison = diff(first, second)
    display(report)
    if report.findings:
        raise Divergence(f"{text.printable(report.summary)} ({report.cause})", report)


def _save(notebook: NotebookState, flags: Namespace) -> None:
    if not flags.path.lower().endswith(_PAGE_SUFFIXES):
        print(f"trace saved in {notebook.session_with_cells().save(flags.path)}")
    elif notebook.comparison:
        Destinations(html=flags.path).write_files(notebook.comparison)
        print(f"comparison saved in {flags.path}")
    else:
        Destinations(html=flags.path).write_files(_report_on(notebook, folder=None))
        print(f"report on the last cell saved in {flags.path}")


def _report_on(notebook: NotebookState, folder: str | None) -> Report:
    """Diagnose a stored trace or a log, or else the notebook's last cell."""
    if folder:
        return load(folder)
    session = notebook.session_with_cells()
    return Report(*session.look_afresh(session.number))


# Their variables


def _shapes(notebook: NotebookState, flags: Namespace) -> None:
    _display_table(tables.shapes(notebook.live_session().ranks, flags.expression))


def _compare(notebook: NotebookState, flags: Namespace) -> None:
    ranks = notebook.live_session().ranks
    _display_table(tables.compare(ranks, flags.expression, rtol=flags.rtol, atol=flags.atol))


def _pull(notebook: NotebookState, flags: Namespace) -> object:
    ranks = notebook.live_session().ranks
    return transfer.pull(ranks, flags.expression, lambda remark: print(text.printable(remark)))


def _push(notebook: NotebookState, flags: Namespace) -> None:
    print(push(notebook.live_session().ranks, flags.names, notebook.shell.user_ns, notebook.cell_name))


def _sync(notebook: NotebookState, flags: Namespace) -> None:
    session = notebook.live_session()
    if flags.names:
        print(text.printable(sync(session.ranks, flags.names, flags.source)))
    else:
        print(text.printable(sync_skew(session.ranks, session.skew, flags.source)))


def _display_table(table: tables.RankTable, for_more: str = "name a part to see them") -> None:
    """Display the first rows as text and as HTML. A row that differs gets a `!`, and one that is unknown a `?`."""
    rows = table.rows[:_MOST_ROWS]
    text_rows = [["", *table.header]]
    html_rows = []
    for index, row in enumerate(rows):
        if index in table.marked:
            text_rows.append(["!", *row])
            html_rows.append(row)  # there it gets a colour
        elif index in table.unknown:
            text_rows.append(["?", *row])
            html_rows.append([f"? {row[0]}", *row[1:]])
        else:
            text_rows.append(["", *row])
            html_rows.append(row)
    if rows:
        html = table_html(table.header, html_rows, table.marked)
        display({"text/plain": text.table(text_rows), "text/html": html}, raw=True)
    if len(rows) < len(table.rows):
        print(f"{len(table.rows) - len(rows):,} more rows are left out; {for_more}.")
    if table.caption:
        print(text.printable(table.caption))


_TABLE = (
    MagicCommand("start", "start N ranks; the options are listed below", _start, grammar.START, "[N] [options]"),
    MagicCommand(
        "attach", "use ipyparallel engines that already run", _attach, grammar.ATTACH, "[PROFILE or FILE] [--runtime R]"
    ),
    MagicCommand("auto", "run every plain cell on the ranks, except under %%local", _auto, grammar.AUTO, "on|off"),
    MagicCommand("status", "what each rank is doing", _status),
    MagicCommand(
        "show",
        "the dashboard of all cells, of the diff that was just made, or of a saved or recorded trace",
        _show,
        grammar.FOLDER,
        "[DIR]",
    ),
    MagicCommand("comms", "what the last cell or a trace communicated, largest first", _comms, grammar.FOLDER, "[DIR]"),
    MagicCommand("delays", "who held the last cell or a trace up, where and why", _delays, grammar.FOLDER, "[DIR]"),
    MagicCommand(
        "diff",
        "the first number that differs between two runs with --numbers: names from --out, or trace folders",
        _diff,
        grammar.DIFF,
        "REPORT REPORT",
        needs_arguments=True,
    ),
    MagicCommand(
        "debug",
        "a prompt where the last cell failed or was refused; with -c, only those commands",
        _debug,
        grammar.DEBUG,
        "[-c CMD]...",
        takes_code=True,
    ),
    MagicCommand("stacks", "the Python stacks of busy ranks, merged", _stacks),
    MagicCommand(
        "shapes",
        "shape, dtype and sharding of each leaf, or of all arrays",
        _shapes,
        grammar.EXPRESSION,
        "[EXPR]",
        takes_code=True,
    ),
    MagicCommand(
        "compare",
        "the ranks grouped by value, leaf by leaf",
        _compare,
        grammar.COMPARE,
        "EXPR [--rtol R] [--atol A]",
        needs_arguments=True,
        takes_code=True,
    ),
    MagicCommand(
        "pull",
        "a value from the ranks, with global arrays assembled as NumPy",
        _pull,
        grammar.EXPRESSION,
        "EXPR",
        needs_arguments=True,
        takes_code=True,
    ),
    MagicCommand(
        "push",
        "send the notebook's variables, functions or classes to the ranks",
        _push,
        grammar.PUSH,
        "NAME...",
        needs_arguments=True,
    ),
    MagicCommand(
        "sync",
        "give all ranks one rank's host values, by default those that were equal before",
        _sync,
        grammar.SYNC,
        "[NAME...] [--from RANK]",
    ),
    MagicCommand(
        "save",
        "store the trace, for `allranks report` and `allranks.load`; or the last cell or diff, as one page",
        _save,
        grammar.SAVE,
        "DIR or FILE.html",
        needs_arguments=True,
    ),
    MagicCommand(
        "doctor",
        "check that collectives work on these ranks (JAX ranks only)",
        _doctor,
        grammar.DOCTOR,
        "[--timeout S]",
    ),
    MagicCommand("recover", "end a background cell, and free ranks that are stuck, keeping their variables", _recover),
    MagicCommand("restart", "new ranks with the same options; variables are lost", _restart),
    MagicCommand("stop", "end the ranks, or leave attached ones running", _stop),
)
COMMANDS = {command.name: command for command in _TABLE}
