"""`%ranks auto` and `%%local`: choose whether a cell without `%%allranks` runs on the ranks."""

from __future__ import annotations

import re
from typing import Any

_USES_RANKS_MAGIC = re.compile(r"^\s*(?:[\w, ]+=\s*)?%ranks\b", re.M)
# A line that needs no rank: empty, a comment, a magic, a shell command, or the way out of IPython.
_NOTEBOOKS_OWN = re.compile(r"\s*(?:|[#%!].*|(?:exit|quit)(?:\(\))?)\s*")


class AutoMode:
    """One of IPython's input transformers. It also sees the code under `%time` and the like, when they run it."""

    has_side_effects = True  # so that IPython leaves it out when it only tests whether input is complete

    def __init__(self, shell: Any) -> None:
        self.is_on = False
        self._shell = shell
        self._is_in_local_cell = False
        shell.input_transformers_cleanup.append(self)
        shell.events.register("post_run_cell", self._end_of_cell)

    def __call__(self, lines: list[str]) -> list[str]:
        if lines and lines[0].partition("#")[0].strip() == "%%local":
            self._is_in_local_cell = True
            rest = lines[1:]
            return rest if rest and rest[0].startswith("%%") else ["\n", *rest]  # line numbers stay the editor's
        if self.would_send("".join(lines)) and not (self._is_in_local_cell or self._comes_from_a_tool()):
            return ["%%allranks\n", *lines]
        return lines

    def would_send(self, cell: str) -> bool:
        if not self.is_on or cell.lstrip().startswith("%%") or _USES_RANKS_MAGIC.search(cell):
            return False
        return not all(map(_NOTEBOOKS_OWN.fullmatch, cell.replace("\\\n", " ").splitlines()))

    def _comes_from_a_tool(self) -> bool:
        """Variable explorers and editors run code of their own in the kernel, and keep it out of the history."""
        kernel = getattr(self._shell, "kernel", None)
        request = kernel.get_parent().get("content", {}) if kernel else {}
        return bool(request.get("silent")) or not request.get("store_history", True)

    def _end_of_cell(self, result: object) -> None:
        self._is_in_local_cell = False
