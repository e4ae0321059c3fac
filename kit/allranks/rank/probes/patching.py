"""Replace attributes so that they can be put back, and act when a module is imported."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], None]


class Patches:
    """All that we changed in other modules, so that an attached engine can be left as it was found."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: object, name: str, value: object) -> Any:
        """Replace an attribute, and return what was there. Raises AttributeError if nothing was."""
        original = getattr(owner, name)
        setattr(owner, name, value)
        self.on_undo(lambda: setattr(owner, name, original))
        return original

    def wrap(self, owner: object, name: str, function: Callable[..., object]) -> Any:
        """Like `set`, but `function` takes on the name, docstring and signature of what it replaces."""
        functools.update_wrapper(function, getattr(owner, name), updated=())
        return self.set(owner, name, function)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        """Put all back, the latest first."""
        while self._undo:
            self._undo.pop()()

    def on_import(self, name: str, after: Action, before: Action | None = None, failed: Action | None = None) -> None:
        """Call `after` once the module has been imported, which may be now.

        `before` is called as its import begins, and `failed` if that import raises.
        """
        if name in sys.modules:
            after()
            return
        finder = _ImportWatcher(name, before, after, failed)
        sys.meta_path.insert(0, finder)
        self.on_undo(finder.retire)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Finds nothing itself, but wraps the loader that the other finders choose for one module."""

    def __init__(self, name: str, before: Action | None, after: Action, failed: Action | None) -> None:
        self._name, self.before, self.after, self._failed = name, before, after, failed
        self._searching = False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._failed:
                self._failed()
            raise

    def retire(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader(importlib.abc.Loader):
    """Calls the watcher's actions around the real loader. A spec may be looked up and never loaded."""

    def __init__(self, loader: importlib.abc.Loader, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if self._watcher.before:
            self._watcher.before()
        with self._watcher.loading():
            return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        with self._watcher.loading():
            self._loader.exec_module(module)
        self._watcher.retire()
        self._watcher.after()
