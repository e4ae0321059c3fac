"""`%ranks auto` and `%%local`: choose whether a cell without `%%allranks` runs on the ranks."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from allranks.protocol.engine import SetSurroundings

# A line that needs no rank: empty, a comment, a magic, a shell command, or the way out of IPython.
_NOTEBOOKS_OWN = re.compile(r"\s*(?:|[#%!].*|(?:exit|quit)(?:\(\))?)\s*")
# These measure the code after them. In the notebook they would measure the trip to the ranks.
_TIMING = re.compile(r"(?m)^([ \t]*)(?:%%(?:time|timeit|prun)\b.*|%(?:time|timeit|prun)[ \t]+(?:-\w\s*\d*\s+)*)")
_ON_VARIABLES = re.compile(r"%(?:run|who|whos|who_ls|xdel)(?:\s.*)?")  # which the ranks have
_ON_SURROUNDINGS = re.compile(r"(?m)^\s*%(?:cd|pushd|popd|env|set_env)(?:\s|$)")


class AutoMode:
    """One of IPython's input transformers. It also sees the code under `%time` and the like, when they run it."""

    has_side_effects = True  # so that IPython leaves it out when it only tests whether input is complete

    def __init__(self, shell: Any) -> None:
        self.is_on = False
        self._shell = shell
        self._is_in_local_cell = False
        self._known: SetSurroundings | None = None  # the kernel's, before magics whose changes the ranks lack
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
        if first.startswith("%%") or not _has_no_python(cell):
            return lines
        if self._known is None and _ON_SURROUNDINGS.search(cell):
            self._known = _surroundings()
        return list(map(_sent_if_on_variables, _logical_lines(cell)))

    def take_changes(self, *, is_last: bool) -> SetSurroundings | None:
        """Return what `%cd` and `%env` have changed in the kernel. Unless `is_last`, their cell may change more.

        They run only there, since as a cell of the ranks they would start some, and put a secret into the trace.
        """
        known = self._known
        if known is None:
            return None
        now = _surroundings()
        self._known = None if is_last else now
        variables = dict(now.variables.items() - known.variables.items())
        return SetSurroundings(variables, None if now.folder == known.folder else now.folder)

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


def _sent_if_on_variables(line: str) -> str:
    """Lines are sent singly, since their neighbours, such as `!git clone` above `%run`, must run only once."""
    line = line.strip()
    if _ON_VARIABLES.fullmatch(line):
        return f"get_ipython().run_cell_magic('allranks', '', {line!r})\n"
    return f"{line}\n"


def _surroundings() -> SetSurroundings:
    folder = None
    with contextlib.suppress(FileNotFoundError):  # it has been removed
        folder = os.getcwd()
    return SetSurroundings(dict(os.environ), folder)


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
