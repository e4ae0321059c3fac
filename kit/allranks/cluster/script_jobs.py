"""Find the source of what `allranks run` is given, a script or a module, and make a job of it.

None of its code runs in this process. It is looked up here so that a wrong name fails before any rank starts, and
since its imports decide which runtime they start with.
"""

from __future__ import annotations

import ast
import dataclasses
import importlib.util
import os
import sys
import tokenize
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from msgspec.structs import replace

from allranks.cluster.job import Job
from allranks.errors import AllranksError
from allranks.protocol.engine import Script
from allranks.source.structure import parse


def script_job(path: str, arguments: list[str]) -> Job:
    """Make a job of what `python` would run: a file, or a folder or zip file with a `__main__.py`."""
    script = Script([path, *arguments], os.path.join(os.getcwd(), path))
    if main := PathFinder.find_spec("__main__", [script.file]):
        return Job(_source(main), path, script=replace(script, file=main.origin))
    try:
        with tokenize.open(path) as file:
            return Job(file.read(), path, script=script)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise AllranksError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Give a Python script.") from None


def module_job(name: str, arguments: list[str]) -> Job:
    """Make a job of what `python -m` would run."""
    argv = [name, *arguments]
    spec = _find(name)
    if spec is None:
        remedy = "Leave out the .py." if name.endswith(".py") else "Check the name, and the current folder."
        raise AllranksError(f"There is no module named {name}. {remedy}")
    if spec.submodule_search_locations is not None:
        package, name = name, f"{name}.__main__"
        spec = _find(name)
        if spec is None:
            raise AllranksError(f"{package} is a package without a __main__.py. Name one of its modules.")
    source, file = _source(spec), str(spec.origin)
    root = file
    if depth := name.count("."):
        root = f"{Path(file).parents[depth - 1]}{os.sep}"
    return Job(source, file, script=Script(argv, file, is_module=True, root=root))


def choose_runtime(job: Job, given: str | None) -> tuple[str, Job]:
    """Return the runtime, and the job that knows whether it was `given` by --runtime.

    Without that, take MPI for a script that always imports it. The ranks notice any later import.
    """
    assert job.script
    if given:
        return given, job
    job = dataclasses.replace(job, script=replace(job.script, runtime_was_given=False))
    for name in _top_level_imports(job.source):
        if name.partition(".")[0] in ("mpi4py", "mpi4jax"):
            return "mpi", job
    return "jax", job


def _top_level_imports(source: str) -> Iterator[str]:
    for statement in parse(source).body:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield alias.name
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            yield statement.module


def _source(spec: ModuleSpec) -> str:
    source = None
    if get_source := getattr(spec.loader, "get_source", None):
        try:
            source = get_source(spec.name)
        except (ImportError, SyntaxError, UnicodeError) as error:
            raise AllranksError(f"Cannot read {spec.origin}: {error}. Give a Python module.") from None
    if source is None or spec.origin is None:
        raise AllranksError(f"{spec.name} has no Python source. Run a script that imports it.")
    return str(source)


def _find(name: str) -> ModuleSpec | None:
    """Find a module without importing the packages on the way, as importlib would. They may import JAX."""
    top, *parts = name.split(".")
    if "" in (top, *parts):
        return None
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path])
    if spec is None:  # it may lie off the path, as an editable install does
        spec = importlib.util.find_spec(top)
    for part in parts:
        if spec is None:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return spec
