"""Send a rank's displays, their updates and `clear_output` to the notebook, in order with its prints."""

from __future__ import annotations

import base64
import itertools
import json
import sys
import threading
from typing import Any, TextIO

from allranks.rank.probes.patching import Patches
from allranks.verbose import tolerate

_WIDGET = "application/vnd.jupyter.widget-view+json"


class _Entered(threading.local):
    """The ids of the `ipywidgets.Output` widgets in whose `with` blocks this thread is."""

    ids: tuple[str, ...] = ()


class Displays:
    """Each message travels as one marked line among the prints.

    A widget would need a channel from the browser to this rank, so it shows as text. But libraries such as rich draw
    again and again in an `ipywidgets.Output`, and that becomes a display with updates.
    """

    def __init__(self, patches: Patches, shell: Any, marker: str, stdout: TextIO, stderr: TextIO) -> None:
        self._marker, self._stdout, self._stderr = marker, stdout, stderr
        self._lock = threading.RLock()
        self._clearings = itertools.count(1)
        self._entered = _Entered()
        self._emptied: set[str] = set()  # the widgets whose next display replaces their last
        patches.set(shell.display_pub, "publish", self._publish)
        patches.set(shell.display_pub, "clear_output", self._clear)
        patches.on_import("ipywidgets", lambda: self._follow(patches, sys.modules["ipywidgets"].Output))
        # The streams' descriptors are closed next, and their numbers may go to the user's files.
        patches.on_undo(stdout.close)
        patches.on_undo(stderr.close)

    def _publish(
        self, data: Any, metadata: Any = None, *_: object, transient: Any = None, update: bool = False, **__: object
    ) -> None:
        bundle = {kind: value for kind, value in data.items() if "jupyter.widget" not in kind}
        name = (transient or {}).get("display_id")
        if _WIDGET in data and str(bundle.get("text/plain")).startswith("Output("):
            bundle, name = {}, data[_WIDGET]["model_id"]
        elif not name and self._entered.ids and self._entered.ids[-1] in self._emptied:
            name, update = self._entered.ids[-1], True
            self._emptied.discard(name)
        _flush_prints()
        with self._lock:
            self._send(self._stdout, data=bundle, metadata=dict(metadata or {}), id=name, update=update)

    def _clear(self, wait: bool = False) -> None:
        if self._entered.ids:
            self._emptied.add(self._entered.ids[-1])
            return
        _flush_prints()
        with self._lock:
            number = next(self._clearings)
            for stream in (self._stderr, self._stdout):
                self._send(stream, number=number, wait=bool(wait))

    def _send(self, stream: TextIO, **message: object) -> None:
        stream.write(f"{self._marker}{json.dumps(message, default=_encode)}\n")

    def _follow(self, patches: Patches, widget_class: type) -> None:
        def enter(widget: Any) -> object:
            self._entered.ids += (widget.model_id,)
            return original_enter(widget)

        def leave(widget: Any, *error: object) -> object:
            self._entered.ids = self._entered.ids[:-1]
            return original_leave(widget, *error)

        original_enter = patches.set(widget_class, "__enter__", enter)
        original_leave = patches.set(widget_class, "__exit__", leave)


def _flush_prints() -> None:
    for name in ("stdout", "stderr"):
        with tolerate("flush the prints before a display", Exception):
            getattr(sys, name).flush()


def _encode(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
