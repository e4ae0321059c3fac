"""The dashboard in a notebook.

Its output is only a picture, since a saved widget reopens as an error message. A widget that is never displayed runs
`static/widget.js`, which finds that picture on the page and draws the dashboard in its place. The drawing code and the
data travel as messages, which a notebook does not save.
"""

from __future__ import annotations

import base64
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import anywidget
import ipywidgets
import traitlets
from IPython import get_ipython
from IPython.display import display, update_display

from allranks.diagnosis.findings import Verdict
from allranks.diagnosis.verdict import diagnose
from allranks.errors import AllranksError
from allranks.trace.cell import Cell
from allranks.trace.reading.run import Run
from allranks.verbose import tolerate
from allranks.views.html import clipped
from allranks.views.library import library, static
from allranks.views.model import Model
from allranks.views.picture import draw

_UPDATE_INTERVAL = 1.0  # seconds between updates of a running cell
_REQUEST_TIMEOUT = 2.0  # seconds to wait for the browser's first request, before sending the data anyway
_MAX_CELLS = 100


def dashboard(
    names: Callable[[], Mapping[int, str]],
    look: Callable[[int], tuple[Cell, Verdict]],
    running: Callable[[int], bool],
    selected: int,
) -> ipywidgets.Widget:
    """Make a dashboard that first shows the cell with the number `selected`.

    `names` gives the cells that the picker offers, by number, and `look` diagnoses one of them. While `running` says
    that the cell still runs, both are also called from another thread.
    """
    return Dashboard(names, look, running, selected)


def dashboard_of_run(run: Run, patience: float) -> ipywidgets.Widget:
    """Make a dashboard of all cells of a stored trace. `patience` is as for `diagnose`."""

    def look(number: int) -> tuple[Cell, Verdict]:
        cell = run.cell(number)
        return cell, diagnose(cell, patience)

    return Dashboard(run.cell_names, look, lambda _: False, run.most_telling_cell())


class Dashboard(anywidget.AnyWidget):  # type: ignore[misc]
    """The kernel's side of the dashboard: it answers the browser's requests, and keeps a running cell up to date."""

    _esm = static("widget.js")
    _tag = traitlets.Unicode().tag(sync=True)  # by which the browser knows this dashboard's pictures
    _library_sent: ClassVar[bool] = False

    def __init__(
        self,
        names: Callable[[], Mapping[int, str]],
        look: Callable[[int], tuple[Cell, Verdict]],
        running: Callable[[int], bool],
        selected: int,
    ) -> None:
        self._names = names
        self._look = look
        self._running = running
        self._lock = threading.RLock()
        self._causes: dict[int, str] = {}  # of the cells that were diagnosed after their end; empty without a finding
        self._pictured: tuple[int, bool] | None = None  # the cell in the notebook's picture, and whether it ran then
        self._got_request = False
        self._updating = False
        self._apart: dict[int, tuple[int, ...]] = {}  # by cell, the ranks that got their own rows while it ran
        self._load(selected)
        super().__init__(_tag=uuid.uuid4().hex)
        self.on_msg(self._receive)
        self._start_updates()

    def __repr__(self) -> str:
        return "<allranks dashboard>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        data = {"text/plain": repr(self), "image/png": base64.b64encode(draw(self._model, self._tag)).decode()}
        if _runs_only_displayed_widgets():
            return {**super()._repr_mimebundle_(**options)[0], **data}
        return data

    def _ipython_display_(self) -> None:
        with self._lock:
            self._pictured = self._selected, self._live
            display(self._repr_mimebundle_(), raw=True, display_id=self._tag)
        timer = threading.Timer(_REQUEST_TIMEOUT, self._send_unless_requested)
        timer.daemon = True
        timer.start()

    def _update_picture(self) -> None:
        """Let the notebook save the cell that the user has picked, and a running cell as it ended."""
        if self._pictured is None or _runs_only_displayed_widgets():
            return
        if self._pictured != (self._selected, self._live):
            self._pictured = self._selected, self._live
            update_display(self._repr_mimebundle_(), raw=True, display_id=self._tag)

    def _send_unless_requested(self) -> None:
        """Send the data unasked. A busy kernel, as under Run All, receives no requests, but it can still send."""
        if self._got_request:
            return
        if not Dashboard._library_sent:
            self._send_library()
        self._answer({"want": "model"})

    def _receive(self, _widget: object, request: Mapping[str, object], _buffers: object) -> None:
        self._got_request = True
        self._answer(request)

    def _answer(self, request: Mapping[str, object]) -> None:
        with self._lock, tolerate("answer the dashboard's request", AllranksError, Exception):
            try:
                self._handle(request)
            except Exception as error:  # otherwise only a log would show it
                self._live = False
                self.send({"error": clipped(f"The dashboard cannot update: {error}")})
                raise

    def _handle(self, request: Mapping[str, object]) -> None:
        match request:
            case {"want": "library"}:
                self._send_library()
            case {"want": "model"}:
                self._send_model()
            case {"want": "cell", "cell": int(number)}:
                self._load(number)
                self._send_model()
                self._start_updates()
            case {"want": "detail", "start": float() | int() as start, "end": float() | int() as end}:
                self.send({"detail": self._model.timeline.layer(start, end), "cell": self._selected})
            case {"want": "causes"}:
                self._diagnose_finished_cells()
                self.send({"cells": self._choices()})

    def _load(self, number: int) -> None:
        # This comes before the diagnosis, so that the last update shows the cell as it ended.
        live = self._running(number)
        self._model = Model(*self._look(number), live=live, apart=self._apart.get(number, ()))
        self._selected = number
        self._live = live
        if live:
            self._apart[number] = self._model.ranks_with_own_rows()
        else:
            self._causes[number] = _cause(self._model.verdict)

    def _start_updates(self) -> None:
        if self._live and not self._updating:
            self._updating = True
            threading.Thread(target=self._update_while_live, name="allranks-dashboard", daemon=True).start()

    def _update_while_live(self) -> None:
        while True:
            time.sleep(_UPDATE_INTERVAL)
            with self._lock:
                if not self._live or self.comm is None:
                    self._updating = False
                    return
                self._answer({"want": "cell", "cell": self._selected})

    def _send_library(self) -> None:
        Dashboard._library_sent = True
        self.send({"library": True}, [library().encode()])

    def _send_model(self) -> None:
        if self._got_request:  # otherwise this may be a terminal, which would print the output again
            self._update_picture()
        self.send({"model": self._model.json(), "cell": self._selected, "live": self._live, "cells": self._choices()})

    def _offered(self) -> dict[int, str]:
        """Return the names of the cells in the picker, by number."""
        latest = dict(list(self._names().items())[-_MAX_CELLS:])
        return dict(sorted((latest | {self._selected: self._model.name}).items()))

    def _diagnose_finished_cells(self) -> None:
        """Find the cause of each cell in the picker. This takes a while, so it waits until the user points there."""
        for number in self._offered():
            if number not in self._causes and not self._running(number):
                self._causes[number] = _cause(self._look(number)[1])

    def _choices(self) -> list[tuple[int, str]]:
        """List the number and the label of each cell in the picker."""
        choices = []
        for number, name in self._offered().items():
            label = clipped(name, 60) or f"cell {number}"
            if cause := self._causes.get(number):
                label += f": {cause}"
            choices.append((number, label))
        return choices


def _cause(verdict: Verdict) -> str:
    if not verdict.findings:
        return ""
    return str(verdict.cause)


def _runs_only_displayed_widgets() -> bool:
    """Whether the front end is VS Code or Colab, which load a widget only for an output that holds it."""
    return "__vsc_ipynb_file__" in getattr(get_ipython(), "user_ns", ()) or "google.colab" in sys.modules
