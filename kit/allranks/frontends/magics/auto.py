"""`%ranks auto` and `%%local`: choose whether a cell without `%%allranks` runs on the ranks."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

# A line that needs no rank: empty, a comment, a magic, a shell command, or the way out of IPython.
_NOTEBOOKS_OWN = re.compile(r"\s*(?:|[#%!].*|(?:exit|quit)(?:\(\))?)\s*")
# These measure the code after them. In the notebook they would measure the trip to the ranks.
_TIMING = re.compile(r"(?m)^([ \t]*)(?:%%(?:time|timeit|prun)\b.*|%(?:time|timeit|prun)[ \t]+(?:-\w\s*\d*\s+)*)")
# Line magics about the user's variables, and those that change what the ranks and the notebook each have their own of.
_FOR_THE_RANKS = re.compile(r"%(?:run|who|whos|who_ls|xdel|pwd)(?:\s.*)?")
_FOR_BOTH = re.compile(r"%(?:cd|pushd|popd|env|set_env)(?:\s.*)?")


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
        index, first = _first_code(lines)
        if first == "%%local":
            self._is_in_local_cell = True
            rest = lines[index + 1 :]
            if rest and rest[0].startswith("%%"):  # IPython knows a cell magic only on the first line
                return rest
            return ["\n"] * (index + 1) + rest  # line numbers stay the editor's
        if not self.is_on or self._is_in_local_cell or self._comes_from_a_tool():
            return lines
        cell = "".join(lines)
        if self.would_send(cell):
            return ["%%allranks\n", *lines]
        if _has_no_python(cell) and not first.startswith("%%"):
            return _with_magics_sent(cell)
        return lines

    def would_send(self, cell: str) -> bool:
        """Whether a cell with this text would run on the ranks without saying so."""
        if not self.is_on:
            return False
        cell = _TIMING.sub(r"\1", cell)
        _, first = _first_code(cell.splitlines())
        if first.startswith("%%") or _uses_ranks_magic(cell):
            return False
        return not _has_no_python(cell)

    def _comes_from_a_tool(self) -> bool:
        """Whether a variable explorer or an editor sent the code. They keep theirs out of the history."""
        kernel = getattr(self._shell, "kernel", None)
        if not kernel:
            return False
        request = kernel.get_parent().get("content", {})
        return bool(request.get("silent")) or not request.get("store_history", True)

    def _end_of_cell(self, result: object) -> None:
        self._is_in_local_cell = False


def _logical_lines(cell: str) -> list[str]:
    return cell.replace("\\\n", " ").splitlines()


def _has_no_python(cell: str) -> bool:
    return all(map(_NOTEBOOKS_OWN.fullmatch, _logical_lines(cell)))


def _with_magics_sent(cell: str) -> list[str]:
    """Send single lines to the ranks. Their neighbours, such as `!git clone` above `%cd`, must run only once."""
    lines = []
    for line in map(str.strip, _logical_lines(cell)):
        if _FOR_THE_RANKS.fullmatch(line) or _FOR_BOTH.fullmatch(line):
            lines.append(f"get_ipython().run_cell_magic('allranks', '', {line!r})\n")
        if not _FOR_THE_RANKS.fullmatch(line):  # second, since ranks that start now take the notebook's folder
            lines.append(f"{line}\n")
    return lines


def _first_code(lines: list[str]) -> tuple[int, str]:
    """Return the index and the code of the first line that is neither blank nor a comment."""
    for index, line in enumerate(lines):
        if code := line.partition("#")[0].strip():
            return index, code
    return 0, ""


def _uses_ranks_magic(cell: str) -> bool:
    """Whether the cell calls `%ranks`. IPython's own translation tells a magic from a line of a string."""
    if "%ranks" not in cell:
        return False
    try:
        return "get_ipython().run_line_magic('ranks'," in TransformerManager().transform_cell(cell)
    except SyntaxError:  # the notebook will say what is wrong
        return True
