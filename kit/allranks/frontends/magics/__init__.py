"""`%%allranks`, `%ranks` and `%%local`."""

from __future__ import annotations

import atexit
from typing import Any

from IPython.core.magic import no_var_expand

from allranks.errors import AllranksError
from allranks.frontends.magics import commands, completion, grammar
from allranks.frontends.magics.notebook import NotebookState


def register(shell: Any) -> None:
    """Add the magics to an IPython shell, with their help and their completion."""
    if "allranks" in shell.meta:  # under %reload_ext, the ranks stay
        return
    notebook = shell.meta.allranks = NotebookState(shell)
    atexit.register(notebook.shut_down)

    def allranks(line: str, cell: str) -> None:
        notebook.run_cell(line, cell)

    def ranks(line: str) -> object:
        return commands.run_line(notebook, line)

    def local(line: str, cell: str) -> None:
        """Under `%ranks auto on`, run this cell in the notebook's own kernel."""
        if line:
            raise AllranksError("%%local takes no arguments. Put the code on the lines below it.")
        shell.run_cell(f"%%local\n{cell}")  # only a program comes here: `AutoMode` takes the line out of a typed cell

    allranks.__doc__ = grammar.CELL.format_help()
    ranks.__doc__ = commands.help_text()
    shell.register_magic_function(allranks, "cell")
    shell.register_magic_function(no_var_expand(ranks), "line")
    shell.register_magic_function(local, "cell")
    completion.install(shell, notebook)
