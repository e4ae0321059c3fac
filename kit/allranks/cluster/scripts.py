"""Turn what `allranks run` is given, a script or a module, into a job. None of its code runs in this process."""

from __future__ import annotations

import ast
import dataclasses
import importlib.util
import os
import sys
import tokenize
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from msgspec.structs import replace

from allranks.cluster.session import Job
from allranks.errors import AllranksError
from allranks.protocol.engine import Script
from allranks.source.structure import parse


def script_job(path: str, arguments: list[str]) -> Job:
    """What `python` would run: a file, or a folder or zip file with a `__main__.py`."""
    script = Script([path, *arguments], os.path.join(os.getcwd(), path))
    if main := PathFinder.find_spec("__main__", [script.file]):
        return Job(_source(main), path, script=replace(script, file=main.origin))
    try:
        with tokenize.open(path) as file:
            return Job(file.read(), path, script=script)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise AllranksError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Give a Python script.") from None


def module_job(name: str, arguments: list[str]) -> Job:
    """What `python -m` would run."""
    argv, spec = [name, *arguments], _find(name)
    if spec is None:
        remedy = "Leave out the .py." if name.endswith(".py") else "Check the name, and the current folder."
        raise AllranksError(f"There is no module named {name}. {remedy}")
    if spec.submodule_search_locations is not None:
        package, name = name, f"{name}.__main__"
        spec = _find(name)
        if spec is None:
            raise AllranksError(f"{package} is a package without a __main__.py. Name one of its modules.")
    source, file = _source(spec), str(spec.origin)
    depth = name.count(".")
    root = f"{Path(file).parents[depth - 1]}{os.sep}" if depth else file
    return Job(source, file, script=Script(argv, file, is_module=True, root=root))


def choose_runtime(job: Job, given: str | None) -> tuple[str, Job]:
    """Without `--runtime`, take MPI for a script that always imports it. The ranks notice any later import."""
    assert job.script
    if given:
        return given, job
    imported = []
    for statement in parse(job.source).body:
        if isinstance(statement, ast.Import):
            imported += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            imported.append(statement.module or "")
    uses_mpi = any(name.partition(".")[0] in ("mpi4py", "mpi4jax") for name in imported)
    return "mpi" if uses_mpi else "jax", dataclasses.replace(job, script=replace(job.script, runtime_was_given=False))


def _source(spec: ModuleSpec) -> str:
    try:
        source = spec.loader.get_source(spec.name) if spec.loader and hasattr(spec.loader, "get_source") else None
    except (ImportError, SyntaxError, UnicodeError) as error:
        raise AllranksError(f"Cannot read {spec.origin}: {error}. Give a Python module.") from None
    if source is None or spec.origin is None:
        raise AllranksError(f"{spec.name} has no Python source. Run a script that imports it.")
    return str(source)


def _find(name: str) -> ModuleSpec | None:
    """importlib's own search would import the packages on the way, and they may import JAX."""
    top, *parts = name.split(".")
    if not all([top, *parts]):
        return None
    # The second search finds what lies off the path, such as an editable install.
    spec = PathFinder.find_spec(top, [os.getcwd(), *sys.path]) or importlib.util.find_spec(top)
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return spec
