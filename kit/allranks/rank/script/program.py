"""Set up a script or module as `python` would, to run in this process."""

from __future__ import annotations

import ast
import builtins
import functools
import importlib.machinery
import importlib.util
import os
import re
import runpy
import sys
import types
import zipimport
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from allranks.errors import AllranksError
from allranks.rank.probes import frames
from allranks.rank.probes.shadowing import forget_shadowed
from allranks.source.silence import silenced

Program = Callable[[], object]

_ENTRY_CALL = re.compile(r"sys\.exit\((\w+)[\w.]*\(\)\)")  # of `main` or of `cli.main`
_RUNNERS = ("submitit",)  # started with -m, only to run a function of the user's


def prepare(argv: list[str], *, is_module: bool) -> Program:
    """Set `sys.argv` and `sys.path`, and return the function that runs the program.

    `argv` are the words that would follow `python` and its options, or with `is_module` those after `python -m`.
    """
    sys.argv = list(argv)
    if is_module:
        program = _module(argv[0])
    elif argv[0] == "-c":
        program = _text(sys.argv.pop(1), "<string>")
    elif argv[0] == "-":
        program = _text(sys.stdin.buffer.read(), "<stdin>")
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
    if not name.endswith(".py"):
        _claim_entry_point(source)

    def run() -> None:
        namespace = vars(sys.modules["__main__"])
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(source, path, "exec", dont_inherit=True), namespace)

    return run


def _claim_entry_point(script: bytes) -> None:
    """Take the package behind a console script for the user's. Such a script is `sys.exit(main())` and an import."""
    try:
        with silenced():
            nodes = list(ast.walk(ast.parse(script)))
    except (SyntaxError, ValueError):  # running it will say so
        return
    exits = set()
    for node in nodes:
        if isinstance(node, ast.Call) and (call := _ENTRY_CALL.fullmatch(ast.unparse(node))):
            exits.add(call[1])
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and node.names[0].name in exits:
            claim_package(node.module)


def claim_package(module: str) -> bool:
    """Count a module's top-level package as the user's, wherever it is installed. Returns whether there is one."""
    name = module.partition(".")[0]
    if not name[:1].isidentifier():
        return False
    package = importlib.util.find_spec(name)
    if package is None:
        return False
    if name in _RUNNERS:
        return True
    for place in package.submodule_search_locations or []:
        frames.claim(place + os.sep)
    if package.origin:
        frames.claim(package.origin)
    return True


def _text(source: str | bytes, file: str) -> Program:
    """Prepare the code that follows `-c`, or that was read from the standard input."""
    if not sys.flags.safe_path:
        sys.path[0] = ""

    def run() -> None:
        namespace = vars(sys.modules["__main__"])
        namespace.update(__loader__=importlib.machinery.BuiltinImporter)
        if file == "<stdin>":
            namespace.update(__file__=file, __cached__=None)
        exec(compile(source, file, "exec", dont_inherit=True), namespace)

    return run


def _module(name: str) -> Program:
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()
    if not claim_package(name):
        raise AllranksError(f"There is no module named {name}. Check the name, and the current folder.")
    return functools.partial(_run_as_main, name)


def _is_archive(name: str) -> bool:
    """Whether it is a folder or a zip file, as Python itself decides."""
    try:
        zipimport.zipimporter(name)
    except zipimport.ZipImportError:
        return os.path.isdir(name)
    return True


def _archive(name: str) -> Program:
    """Prepare a folder or zip file that holds a `__main__.py`."""
    if not sys.flags.safe_path:
        del sys.path[0]
    sys.path.insert(0, os.path.join(os.getcwd(), name))
    return functools.partial(_run_as_main, "__main__", alter_argv=False)


# What the interpreter itself calls. The public `run_module` takes `__main__` back before exit hooks and threads end.
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
