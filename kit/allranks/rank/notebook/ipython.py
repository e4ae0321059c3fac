"""Make IPython's syntax, events and magics work on a rank as they do in a notebook's own kernel."""

from __future__ import annotations

import ast
import contextlib
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from IPython.core import page
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult

from allranks.rank.probes.patching import Patches
from allranks.verbose import tolerate


def show_help_and_errors(patches: Patches, shell: Any) -> None:
    """Show `name?`, and the errors that magics catch, in the output. An engine has no front end for them."""

    def print_traceback(kind: type, error: BaseException, lines: list[str]) -> None:
        print(shell.InteractiveTB.stb2text(lines), file=sys.stderr)

    patches.set(page, "page", page.display_page)
    patches.set(shell, "_showtraceback", print_traceback)


def keep_no_old_values(patches: Patches, shell: Any) -> None:
    """Keep cells' values out of `Out`, where each would hold a device's memory for good."""
    patches.set(shell.displayhook, "do_full_cache", False)


def show_value(shell: Any, value: object) -> None:
    """Show a cell's last value, and make it `_`."""
    if value is None:
        return
    shell.displayhook.update_user_ns(value)
    data, metadata = shell.display_formatter.format(value)
    if data:
        shell.display_pub.publish(data, metadata)


def as_python(shell: Any, source: str) -> str:
    """Translate a cell's magics, and keep its line numbers. IPython drops leading blank lines."""
    return "\n" * _blank_lines(source) + str(shell.transform_cell(source))


def _blank_lines(source: str) -> int:
    return source[: len(source) - len(source.lstrip())].count("\n")


def run_line_magics(shell: Any, lines: Iterable[str]) -> None:
    for line in lines:
        with tolerate(f"run {line}", Exception), contextlib.redirect_stdout(None):
            name, _, arguments = line.partition(" ")
            shell.run_line_magic(name, arguments)


def _module_times(shell: Any) -> dict[str, float]:
    """Return the times of the files from which autoreload has last loaded each module."""
    extension = shell.magics_manager.registry.get("AutoreloadMagics")
    if not extension:
        return {}
    return dict(extension._reloader.modules_mtimes)


@contextlib.contextmanager
def events(shell: Any, source: str, after_reload: Callable[[], None]) -> Iterator[None]:
    """Trigger IPython's events around a cell. Autoreload listens before it, and matplotlib after it.

    `after_reload` is called if autoreload has loaded a module anew.
    """
    before = _module_times(shell)
    cell = ExecutionInfo(source, store_history=False, silent=False, shell_futures=True, cell_id=None)
    shell.events.trigger("pre_execute")
    shell.events.trigger("pre_run_cell", cell)
    if before.items() - _module_times(shell).items():
        linecache.checkcache()  # or verdicts would quote a file as it was before the edit
        after_reload()
    yield
    shell.events.trigger("post_execute")
    shell.events.trigger("post_run_cell", ExecutionResult(cell))


def run_cell_magic(shell: Any, source: str, name: str) -> object:
    """Run a cell such as `%%time`. Its code gets the cell's name and line numbers, as without the magic."""
    header, _, body = source.lstrip().partition("\n")
    magic, _, line = header.removeprefix("%%").partition(" ")
    if magic.endswith("?"):
        return shell.run_line_magic("pinfo", f"%%{magic.rstrip('?')}")
    first_line = _blank_lines(source) + 2 + _blank_lines(body)
    original, shell.compile = shell.compile, _BodyCompiler(shell.transform_cell(body), name, first_line)
    shell.last_execution_result = None
    try:
        value = shell.run_cell_magic(magic, line.strip(), body)
    finally:
        shell.compile = original
    if shell.last_execution_result:  # %%capture runs its body as a cell, and keeps that cell's error to itself
        shell.last_execution_result.raise_error()
    return value


class _BodyCompiler(CachingCompiler):  # type: ignore[misc]
    """Gives a magic's body the cell's name. Magics parse it with the shell's compiler, but use a name of their own."""

    def __init__(self, body: str, name: str, first_line: int) -> None:
        super().__init__()
        self._body, self._name, self._first_line = body, name, first_line
        self._nodes: set[ast.AST] = set()

    def ast_parse(self, source: str, filename: str = "<unknown>", symbol: str = "exec") -> Any:
        if source != self._body:
            return super().ast_parse(source, filename, symbol)
        tree = super().ast_parse("\n" * (self._first_line - 1) + source, self._name, symbol)
        self._nodes |= {node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)}
        return tree

    def __call__(self, source: Any, filename: str, symbol: str, **options: Any) -> Any:
        if isinstance(source, ast.AST) and not self._nodes.isdisjoint(ast.walk(source)):
            filename = self._name
        return super().__call__(source, filename, symbol, **options)
