"""Turn what `allranks run` is given, a script or a module, into a job. None of its code runs in this process."""

from __future__ import annotations

import importlib.util
import os
import sys
import tokenize
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from allranks.cluster.session import Job
from allranks.errors import AllranksError
from allranks.protocol.engine import Module


def script_job(path: str, arguments: list[str]) -> Job:
    try:
        with tokenize.open(path) as file:
            return Job(file.read(), path, argv=[path, *arguments])
    except (OSError, SyntaxError, UnicodeError) as error:
        raise AllranksError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Give a Python script.") from None


def module_job(name: str, arguments: list[str]) -> Job:
    """What `python -m` would run."""
    spec = _find(name)
    if spec is None:
        remedy = "Leave out the .py." if name.endswith(".py") else "Check the name, and the current folder."
        raise AllranksError(f"There is no module named {name}. {remedy}")
    if spec.submodule_search_locations is not None:
        package, name = name, f"{name}.__main__"
        spec = _find(name)
        if spec is None:
            raise AllranksError(f"{package} is a package without a __main__.py. Name one of its modules.")
    try:
        source = spec.loader.get_source(spec.name) if spec.loader and hasattr(spec.loader, "get_source") else None
    except (ImportError, SyntaxError, UnicodeError) as error:
        raise AllranksError(f"Cannot read {spec.origin}: {error}. Give a Python module.") from None
    if source is None or spec.origin is None:
        raise AllranksError(f"{name} has no Python source. Run a script that imports it.")
    depth = name.count(".")
    root = f"{Path(spec.origin).parents[depth - 1]}{os.sep}" if depth else spec.origin
    return Job(source, spec.origin, argv=[spec.origin, *arguments], module=Module(name, root))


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
