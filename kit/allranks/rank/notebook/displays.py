"""Send a rank's displays, their updates and `clear_output` to the notebook, in order with its prints."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from typing import Any, TextIO

from allranks.protocol.displays import ClearOutput, Display, as_line
from allranks.rank.probes.patching import Patches

_WIDGET = "application/vnd.jupyter.widget-view+json"


class _Entered(threading.local):
    """The ids of the `ipywidgets.Output` widgets in whose `with` blocks this thread is."""

    ids: tuple[str, ...] = ()

    @property
    def innermost(self) -> str:
        if not self.ids:
            return ""
        return self.ids[-1]


class DisplayPublisher:
    """Takes the place of the shell's own publisher, and prints the lines of `protocol.displays`.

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
        name = None
        if transient and transient.get("display_id"):
            name = str(transient["display_id"])
        widget = self._entered.innermost
        if _WIDGET in data and str(bundle.get("text/plain")).startswith("Output("):
            bundle, name = {}, data[_WIDGET]["model_id"]
        elif name is None and widget in self._emptied:
            name, update = widget, True
            self._emptied.discard(widget)
        _flush_prints()
        with self._lock:
            self._stdout.write(as_line(self._marker, Display(bundle, dict(metadata or {}), name, bool(update))))

    def _clear(self, wait: bool = False) -> None:
        if self._entered.ids:
            self._emptied.add(self._entered.innermost)
            return
        _flush_prints()
        with self._lock:
            line = as_line(self._marker, ClearOutput(next(self._clearings), bool(wait)))
            self._stderr.write(line)
            self._stdout.write(line)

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
        with contextlib.suppress(Exception):  # the cell may have closed or deleted it, or put anything in its place
            getattr(sys, name).flush()
