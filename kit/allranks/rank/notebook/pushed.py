"""Rebuild on a rank what `%ranks push` has sent."""

from __future__ import annotations

import builtins
import io
import pickle

from allranks.protocol.variables import Assign
from allranks.rank.probes import frames


class _WithFallback(dict[str, object]):
    def __init__(self, own: dict[str, object], fallback: dict[str, object]) -> None:
        super().__init__(own)
        self._fallback = fallback

    def __missing__(self, name: str) -> object:
        return self._fallback[name]


class Pushed:
    """All pushed functions share their globals: what they brought from the notebook, and behind that the rank's own."""

    def __init__(self, namespace: dict[str, object]) -> None:
        self._namespace = namespace
        self._globals = _WithFallback({"__name__": "__main__"}, namespace)
        self._names: set[str] = set()

    def assign(self, request: Assign) -> list[str]:
        """Assign the pushed variables. Returns their names."""
        shared = self._globals

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: object) -> object:
                return shared

        for name, text in request.sources.items():
            frames.register_source(name, text)
        values = Unpickler(io.BytesIO(request.pickled)).load()
        self._namespace.update(values)
        self._names.update(values)
        for name in self._names:  # these are the rank's variables now, so functions must see them change
            shared.pop(name, None)
        # `eval`, and so the debugger, asks only the builtins for a name that is missing.
        shared["__builtins__"] = _WithFallback(vars(builtins), self._namespace)
        return list(values)
