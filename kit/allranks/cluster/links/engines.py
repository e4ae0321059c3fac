"""Send requests to engines through ipyparallel, and turn their replies into plain futures."""

from __future__ import annotations

import threading
import warnings
from concurrent.futures import Future
from typing import Any

from allranks.errors import AllranksError
from allranks.protocol.engine import EngineRequest, Reply, RequestFailed
from allranks.verbose import tolerate

# Sent as text, so that the notebook need not import what runs in a rank.
_HANDLE = "__import__('importlib').import_module('allranks.rank.notebook.rank').handle(request)"
# This must work whichever allranks an engine has, if any, so it is no message.
_VERSION = """(
    'no allranks' if not (find := __import__('importlib.util').util.find_spec)('allranks')
    else 'an older one' if not find('allranks.protocol')
    else __import__('importlib').import_module('allranks.protocol.version').VERSION
)"""


class Engines:
    """A client of one ipyparallel controller. Engines go by ipyparallel's ids here; `Ranks` numbers them."""

    def __init__(self, connection: dict[str, Any]) -> None:
        import ipyparallel

        class Client(ipyparallel.Client):  # type: ignore[misc]
            def activate(self, *args: object, **kwargs: object) -> None:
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

    def ask_version(self, engine: int) -> Future[str]:
        return self._evaluate(engine, _VERSION, {})

    def call_engine(self, engine: int, request: EngineRequest[Reply]) -> Future[Reply]:
        """Send a request. The only exception of the future for its reply is AllranksError."""
        return self._evaluate(engine, _HANDLE, {"request": request})

    def _evaluate(self, engine: int, expression: str, names: dict[str, object]) -> Future[Any]:
        with self._lock:
            if not self._client.outstanding:  # or the client would keep every result for ever
                self._client.purge_local_results("all")
                self._client.history.clear()
            if engine not in self._views:
                self._views[engine] = self._client[engine]
            view = self._views[engine]
            view.history.clear()
            sent = view.apply_async(eval, expression, names)
        reply: Future[Any] = Future()
        sent.add_done_callback(lambda _: resolve(reply, _result_of(sent)))
        return reply

    def close(self) -> None:
        with tolerate("close ipyparallel's client", Exception):
            self._client.close(linger=0)


def _result_of(sent: Future[Any]) -> object:
    try:
        return sent.result()
    except Exception as error:  # ipyparallel's own: the engine has gone, or could not unpickle the request
        name, text = getattr(error, "ename", type(error).__name__), getattr(error, "evalue", error)
        return RequestFailed(f"{name}: {text}")


def resolve(reply: Future[Any], result: object) -> None:
    """Complete a request's future with what the rank has sent."""
    if isinstance(result, RequestFailed):
        reply.set_exception(AllranksError(result.text))
    else:
        reply.set_result(result)
