"""Set up a script or module as `python` would, to run in this process."""

from __future__ import annotations

import builtins
import functools
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from allranks.errors import AllranksError
from allranks.rank.probes import frames
from allranks.rank.probes.shadowing import forget_shadowed

Program = Callable[[], object]


def prepare(argv: list[str], *, is_module: bool) -> Program:
    """Set `sys.argv` and `sys.path`, and return the function that runs the program.

    `argv` are the words that would follow `python`, or with `is_module` those after `python -m`.
    """
    sys.argv = list(argv)
    if is_module:
        program = _module(argv[0])
    elif _is_archive(argv[0]):
        program = _archive(argv[0])
    else:
        program = _script(argv[0])

    def run() -> None:
        forget_shadowed()
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        program()

    return run


def raise_as_python_would(error: BaseException) -> NoReturn:
    """Let the interpreter end with the program's exception, and show the traceback without our own frames."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(frames.PACKAGE):
        trace = trace.tb_next
    users_hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: types.TracebackType | None) -> None:
        sys.excepthook, sys.last_traceback = users_hook, trace
        users_hook(kind, error.with_traceback(trace), trace)

    if not isinstance(error, SystemExit):
        sys.excepthook = show
    raise error


def _script(name: str) -> Program:
    path = os.path.join(os.getcwd(), name)
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        remedy = "Give a Python script, or -m and a module."
        raise AllranksError(f"Cannot read {name}: {error.strerror}. {remedy}") from None
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))

    def run() -> None:
        namespace = vars(sys.modules["__main__"])
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(source, path, "exec", dont_inherit=True), namespace)

    return run


def _module(name: str) -> Program:
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()
    package = None
    if name[:1].isidentifier():
        package = importlib.util.find_spec(name.partition(".")[0])
    if package is None:
        raise AllranksError(f"There is no module named {name}. Check the name, and the current folder.")
    for place in package.submodule_search_locations or []:
        frames.claim(place + os.sep)
    if package.origin:
        frames.claim(package.origin)
    return functools.partial(_run_as_main, name)


def _is_archive(name: str) -> bool:
    if os.path.isfile(name):
        return zipfile.is_zipfile(name)
    return os.path.isdir(name)


def _archive(name: str) -> Program:
    """Prepare a folder or zip file that holds a `__main__.py`."""
    if not sys.flags.safe_path:
        del sys.path[0]
    sys.path.insert(0, os.path.join(os.getcwd(), name))
    return functools.partial(_run_as_main, "__main__", alter_argv=False)


# What the interpreter itself calls. The public `run_module` takes `__main__` back before exit hooks and threads end.
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
