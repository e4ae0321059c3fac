"""`%%allranks` and `%ranks`."""

from __future__ import annotations

import atexit
from typing import Any

from IPython.core.magic import no_var_expand

from allranks.magics.commands import Commands
from allranks.magics.grammar import CELL, COMMANDS, START


def register(shell: Any) -> None:
    notebook = Commands(shell)
    atexit.register(notebook.shut_down)

    def allranks(line: str, cell: str) -> None:
        notebook.run_cell(line, cell)

    def ranks(line: str) -> object:
        # Expressions are evaluated on the ranks, so their braces and dollars are not the notebook's to expand.
        is_expression = line.split()[:1] in (["shapes"], ["compare"], ["pull"])
        return notebook.command(line if is_expression else shell.var_expand(line))

    commands = "\n".join(f"%ranks {name} {usage}".replace(" :", ":") for name, usage in COMMANDS.items())
    allranks.__doc__ = CELL.format_help()
    ranks.__doc__ = f"Manage and inspect the ranks.\n\n{commands}\n\n{START.format_help()}"
    shell.register_magic_function(allranks, "cell")
    shell.register_magic_function(no_var_expand(ranks), "line")
