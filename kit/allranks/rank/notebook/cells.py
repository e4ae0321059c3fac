"""Run a cell's source in the engine's namespace, under a file name that is the same on all ranks."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import inspect
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from allranks.protocol.engine import RunCell
from allranks.rank.notebook import ipython
from allranks.rank.probes import frames
from allranks.rank.probes.execution import execute
from allranks.rank.probes.frames import variables
from allranks.rank.probes.jax_frames import is_tracing
from allranks.trace.entries.base import Frame

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_LAST_VALUE = "__last_value__"


def run(shell: Any, request: RunCell, after_reload: Callable[[], None]) -> BaseException | None:
    """Run a cell, and show its last value. Returns the error with which it ended, if any."""
    source, name = request.source, request.begin.name

    def cell() -> None:
        if source.lstrip().startswith("%%"):
            ipython.show_value(shell, ipython.run_cell_magic(shell, source, name))
            return
        python = ipython.as_python(shell, source)
        value = _last_value(python, name, shell.user_ns)
        if not shell.displayhook.semicolon_at_end_of_expression(python):
            ipython.show_value(shell, value)

    with ipython.events(shell, source, after_reload), _outside_the_event_loop(), shell.builtin_trap:
        return execute(cell)


def _last_value(python: str, name: str, namespace: dict[str, object]) -> object:
    """Run a cell as one piece of code, so that a debugger steps through it in one frame."""
    tree = compile(python, name, "exec", _FLAGS | ast.PyCF_ONLY_AST, True)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        assignment = ast.Assign([ast.Name(_LAST_VALUE, ast.Store())], last.value)
        tree.body[-1] = ast.fix_missing_locations(ast.copy_location(assignment, last))
    _evaluate(compile(tree, name, "exec", _FLAGS, True), namespace)
    return namespace.pop(_LAST_VALUE, None)


def _evaluate(code: types.CodeType, namespace: dict[str, object]) -> None:
    value = eval(code, namespace)
    if code.co_flags & inspect.CO_COROUTINE:
        asyncio.run(value)


@contextlib.contextmanager
def _outside_the_event_loop() -> Iterator[None]:
    """Hide the loop from which the engine calls us, where the cell's own `asyncio.run` would fail."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        asyncio.set_event_loop(loop)


def failing_variables(trace: types.TracebackType) -> dict[str, object]:
    """Return the local variables of the user's functions that an error passed through; the innermost win."""
    found: dict[str, object] = {}
    for frame, _ in traceback.walk_tb(trace):
        if frames.is_users(frame.f_code.co_filename) and frame.f_code.co_name != "<module>":
            found |= variables(frame)
    return found


def failing_frames(trace: types.TracebackType) -> tuple[Frame, ...]:
    """Return the user's frames that an error passed through, outermost first.

    A rank that traces a function is no further than one that runs its compiled program, so those are left out.
    """
    passed = []
    for frame, line in traceback.walk_tb(trace):
        if is_tracing(frame):
            break
        if frames.is_users(frame.f_code.co_filename):
            passed.append(Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name))
    return tuple(passed)
