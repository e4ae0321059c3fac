"""The state of the magics in one notebook: its ranks, and the cells that run on them."""

from __future__ import annotations

from typing import Any

from allranks.cluster.output.screens import default_screen
from allranks.cluster.session import Session
from allranks.cluster.start.options import Options
from allranks.english import counted, label
from allranks.errors import AllranksError
from allranks.frontends.magics.auto import AutoMode
from allranks.frontends.magics.cells import Cells
from allranks.frontends.magics.grammar import CELL
from allranks.report import Report
from allranks.verbose import tolerate
from allranks.views.text import printable


class NotebookState:
    """Holds at most one session, which `%%allranks` and the commands of `%ranks` share."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.session: Session | None = None
        self.options: Options | None = None  # of the last ranks, also after they were stopped
        self._stopped: Session | None = None  # its trace can still be looked at
        self.comparison: Report | None = None  # of the last `%ranks diff`, until the next cell runs on the ranks
        self.cells = Cells(shell)
        self.auto_mode = AutoMode(shell)
        shell.events.register("post_run_cell", self._after_cell)

    def start(self, options: Options) -> None:
        if self.session:
            raise AllranksError("Ranks are running already. Use `%ranks restart`, or `%ranks stop` first.")
        try:
            with default_screen().progress() as progress:
                self.session = Session(options, progress)
                self.options, self._stopped = options, None
        except KeyboardInterrupt:
            self.shut_down()
            raise AllranksError("The start was interrupted, so no ranks are running.") from None
        ranks = self.session.ranks
        if options.runtime == "mpi":
            kind = "MPI"
        else:
            devices = " or ".join(sorted(set(ranks.devices.values())))
            kind = f"jax.distributed, {devices} each"
        print(f"{counted(ranks.size, 'rank')} ready ({kind})")

    def shut_down(self) -> None:
        self.cells.end_background(self.session)
        session, self.session = self.session, None
        if session:
            self._stopped = session
            session.stop()

    def live_session(self) -> Session:
        """Return the session, or raise if no ranks are running."""
        if self.session is None:
            raise AllranksError("No ranks are running. Run `%ranks start N`.")
        return self.session

    def session_with_cells(self) -> Session:
        """Return the session whose trace is to be shown, also after its ranks were stopped. Raises if it is empty."""
        session = self.session or self._stopped
        if session is None or not session.number:
            raise AllranksError("There is nothing to show or save yet. Run an %%allranks cell first.")
        return session

    def run_cell(self, line: str, source: str) -> None:
        """Do what `%%allranks` does. `line` holds its flags."""
        flags = CELL.read(line)
        if flags.out and not flags.out.isidentifier():
            CELL.error(f"--out needs a variable name, not {flags.out!r}")
        if self.session is None:
            print("No ranks are running, so two local ones are started. `%ranks start N` chooses otherwise.")
            self.start(Options())
        self._share_autoreload()
        self._share_surroundings(is_last=False)
        self.comparison = None
        self.cells.run(self.live_session(), flags, source)

    def cell_name(self, file: str) -> str | None:
        """Return the name, such as In[3], of the cell that Python knows as this file."""
        label = self.shell.compile.format_code_name(file)
        if not label:
            return None
        return str(label[1])

    def _after_cell(self, result: object) -> None:
        self._share_autoreload()
        self._share_surroundings(is_last=True)

    def _share_surroundings(self, *, is_last: bool) -> None:
        """Pass on what `%cd` and `%env` have done in auto mode. Ranks that start later get that from the kernel."""
        changes = self.auto_mode.take_changes(is_last=is_last)
        if changes is None or self.session is None or not (changes.folder or changes.variables):
            return
        ranks = self.session.ranks
        free = ranks.free
        if others := set(ranks.everyone).difference(free):
            print(f"This change does not reach {label(others)}, since only a free rank can take it.")
        try:
            ranks.call(changes, free)
        except AllranksError as error:
            print(f"Not all ranks could follow this change: {printable(str(error))}")

    def _share_autoreload(self) -> None:
        """Pass `%autoreload` on to the ranks. This must not wait, since it misses edits made before it is loaded."""
        if self.session:
            with tolerate("pass %autoreload on to the ranks", AllranksError):
                self.session.share_magics(_autoreload_magics(self.shell))


def _autoreload_magics(shell: Any) -> tuple[str, ...]:
    """List the line magics that give another shell the autoreload settings of this one."""
    extension = shell.magics_manager.registry.get("AutoreloadMagics")
    if extension is None:
        return ()
    reloader = extension._reloader
    if not reloader.enabled:
        mode = "off"
    elif not reloader.check_all:
        mode = "explicit"
    elif reloader.autoload_obj:
        mode = "complete"
    else:
        mode = "all"
    magics = ["load_ext autoreload", f"autoreload {mode}"]
    for name in reloader.modules:
        magics.append(f"aimport {name}")
    for name in reloader.skip_modules:
        magics.append(f"aimport -{name}")
    return tuple(magics)
