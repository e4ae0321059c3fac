"""A user's module may be named like one of the standard library's. Then each side must get the one that it means."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from types import ModuleType

_STANDARD_LIBRARY = os.path.dirname(contextlib.__file__)


def forget_shadowed() -> None:
    """Unload the standard modules that we imported, and in whose place the user's program would get its own."""
    # Those that were loaded with the interpreter, `site` last, win under plain Python too.
    preloaded = itertools.takewhile(lambda name: name != "site", list(sys.modules))
    _unload(_shadowed().difference(preloaded))


@contextlib.contextmanager
def standard_library() -> Iterator[None]:
    """Let our own imports get the standard modules, while the user's program runs."""
    names = _shadowed()
    if not names:
        yield
        return
    users_modules, users_path = _unload(names), list(sys.path)
    ahead = _folders_ahead()
    sys.path[:] = users_path[len(ahead) :] + ahead
    try:
        yield
    finally:
        sys.path[:] = users_path
        _unload(names)
        sys.modules.update(users_modules)


def _folders_ahead() -> list[str]:
    """Those that Python searches before the standard library."""
    return list(itertools.takewhile(lambda folder: folder != _STANDARD_LIBRARY, sys.path))


def _shadowed() -> set[str]:
    """The standard modules in whose place an import would find one of the user's."""
    folders = _folders_ahead()
    names: set[str] = set()
    for folder in folders:
        with contextlib.suppress(OSError):  # the path may list what does not exist
            names.update(file.partition(".")[0] for file in os.listdir(folder or "."))
    return {name for name in names & sys.stdlib_module_names if _is_imported_from(name, folders)}


def _is_imported_from(name: str, folders: list[str]) -> bool:
    if BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
        return False
    spec = PathFinder.find_spec(name, folders)
    return spec is not None and spec.has_location  # a folder without __init__.py shadows nothing


def _unload(packages: set[str]) -> dict[str, ModuleType]:
    """Take these packages and their modules out of `sys.modules`, and return them."""
    unloaded = {}
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            unloaded[name] = sys.modules.pop(name)
    return unloaded
