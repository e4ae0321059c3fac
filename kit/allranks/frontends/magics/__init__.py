"""`%%allranks`, `%ranks` and `%%local`."""

from __future__ import annotations

import atexit
from typing import Any

from IPython.core.magic import no_var_expand

from allranks.errors import AllranksError
from allranks.frontends.magics import completion
from allranks.frontends.magics.commands import Commands
from allranks.frontends.magics.grammar import CELL, COMMANDS, START

# These take Python, which the ranks evaluate, so its braces and dollars are not the notebook's to expand.
_TAKE_CODE = (["shapes"], ["compare"], ["pull"], ["debug"])


def register(shell: Any) -> None:
    if "allranks" in shell.meta:  # under %reload_ext, the ranks stay
        return
    notebook = shell.meta.allranks = Commands(shell)
    atexit.register(notebook.shut_down)

    def allranks(line: str, cell: str) -> None:
        notebook.run_cell(line, cell)

    def ranks(line: str) -> object:
        return notebook.command(line if line.split()[:1] in _TAKE_CODE else shell.var_expand(line))

    def local(line: str, cell: str) -> None:
        """Under `%ranks auto on`, run this cell in the notebook's own kernel."""
        if line:
            raise AllranksError("%%local takes no arguments. Put the code on the lines below it.")
        shell.run_cell(f"%%local\n{cell}")  # only a program comes here: `AutoMode` takes the line out of a typed cell

    commands = "\n".join(f"%ranks {name} {usage}".replace(" :", ":") for name, usage in COMMANDS.items())
    allranks.__doc__ = CELL.format_help()
    ranks.__doc__ = f"Manage and inspect the ranks.\n\n{commands}\n\n{START.format_help()}"
    shell.register_magic_function(allranks, "cell")
    shell.register_magic_function(no_var_expand(ranks), "line")
    shell.register_magic_function(local, "cell")
    completion.install(shell, notebook)
