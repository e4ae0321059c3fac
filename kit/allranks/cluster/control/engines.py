"""Call the ranks' methods through ipyparallel."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from allranks.errors import AllranksError

# Sent as text, so that the notebook need not import what runs in a rank.
_CALL = "__import__('importlib').import_module('allranks.engine.rank').call(method, arguments)"
_CLIENT_KEYS = {"interface", "location", "registration", "notification"}  # an engine's file lacks the last


class Engines:
    def __init__(self, connection: dict[str, Any]) -> None:
        import ipyparallel

        class Client(ipyparallel.Client):  # type: ignore[misc]
            def activate(self, *args: Any, **kwargs: Any) -> None:
                """Leave %%px to the user's own clusters."""

        try:
            with warnings.catch_warnings(action="ignore"):
                self._client = Client(connection_info=connection, timeout=30)
        except (OSError, ValueError, KeyError) as error:
            raise AllranksError(f"Cannot connect to the cluster's controller: {error} Is it still running?") from None
        self._views: dict[int, Any] = {}
        self._lock = threading.Lock()

    @property
    def ids(self) -> list[int]:
        return list(self._client.ids)

    def submit(self, engine: int, method: str, **arguments: Any) -> Future[Any]:
        with self._lock:
            if not self._client.outstanding:  # or the client would keep every result for ever
                self._client.purge_local_results("all")
                self._client.history.clear()
            view = self._views.get(engine) or self._views.setdefault(engine, self._client[engine])
            view.history.clear()
            future: Future[Any] = view.apply_async(eval, _CALL, {"method": method, "arguments": arguments})
            return future

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._client.close(linger=0)


def result_of(future: Future[Any]) -> Any:
    try:
        return future.get()  # type: ignore[attr-defined]
    except Exception as error:
        name, message = getattr(error, "ename", type(error).__name__), getattr(error, "evalue", str(error))
        if name == "ModuleNotFoundError" and "allranks" in message:
            message = "allranks is not installed where the engines run. Install the same version there."
        elif name != "AllranksError":
            message = f"{name}: {message}"
        raise AllranksError(message) from None


def connection_of(target: str) -> dict[str, Any]:
    """The connection info in a client file, or the newest one in a profile."""
    from IPython.paths import locate_profile

    path = Path(target).expanduser()
    if not (target and path.is_file()):
        try:
            profile = path if target and path.is_dir() else Path(locate_profile(target or "default"))
            path = max(profile.glob("security/ipcontroller*-client.json"), key=os.path.getmtime)
        except (OSError, ValueError):
            raise AllranksError(
                f"No running cluster was found for {target or 'the default profile'}. "
                "Give an IPython profile, or the path of an ipcontroller-client.json."
            ) from None
    try:
        connection = dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        connection = {}
    if not connection.keys() >= _CLIENT_KEYS:
        raise AllranksError(f"{path} is not a controller's client file. Give its ipcontroller-client.json.")
    _knock(connection, path)
    return connection


def _knock(connection: dict[str, Any], path: Path) -> None:
    """A controller that was killed leaves its file behind, and a client would wait for it in silence."""
    transport, _, interface = str(connection["interface"]).partition("://")
    if transport != "tcp" or connection.get("ssh"):
        return
    host, port = connection["location"] if interface in ("*", "0.0.0.0") else interface, connection["registration"]
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise AllranksError(
            f"The controller in {path} does not answer at {host}:{port}: {error.strerror or error}. "
            "Check that it still runs, and that this host can reach it."
        ) from None
