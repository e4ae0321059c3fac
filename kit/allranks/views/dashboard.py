"""The dashboard as a notebook widget.

The widget's state is only a small loader, `static/widget.js`. The drawing code and the data travel as messages, which
a notebook does not save.
"""

from __future__ import annotations

import base64
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import anywidget
import ipywidgets

from allranks.diagnosis.findings import Verdict
from allranks.log import logger
from allranks.trace.cell import Cell
from allranks.views.html import clipped
from allranks.views.library import library, static
from allranks.views.model import Model
from allranks.views.picture import draw

_UPDATE_INTERVAL = 1.0  # seconds between updates of a running cell
_REQUEST_TIMEOUT = 2.0  # seconds to wait for the browser's first request, before sending the data anyway
_MAX_CELLS = 100


def dashboard(
    cells: Callable[[], Sequence[int]],
    look: Callable[[int], tuple[Cell, Verdict]],
    running: Callable[[int], bool],
    selected: int,
) -> ipywidgets.Widget:
    """Make a dashboard that first shows the cell with the number `selected`.

    `cells` lists the numbers that the picker offers, and `look` diagnoses one of them. While `running` says that the
    cell still runs, `look` is also called from another thread.
    """
    return Dashboard(cells, look, running, selected)


class Dashboard(anywidget.AnyWidget):  # type: ignore[misc]
    """The kernel's side of the dashboard: it answers the browser's requests, and keeps a running cell up to date."""

    _esm = static("widget.js")
    _library_sent: ClassVar[bool] = False

    def __init__(
        self,
        cells: Callable[[], Sequence[int]],
        look: Callable[[int], tuple[Cell, Verdict]],
        running: Callable[[int], bool],
        selected: int,
    ) -> None:
        self._cells = cells
        self._look = look
        self._running = running
        self._lock = threading.RLock()
        self._names: dict[int, str] = {}
        self._got_request = False
        self._updating = False
        self._load(selected)
        super().__init__()
        self.on_msg(self._receive)
        self._start_updates()

    def __repr__(self) -> str:
        return "<allranks dashboard>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options)
        # The picture is for readers without widgets, such as a notebook rendered on a web site.
        data["image/png"] = base64.b64encode(draw(self._model.timeline)).decode()
        timer = threading.Timer(_REQUEST_TIMEOUT, self._send_unless_requested)
        timer.daemon = True
        timer.start()
        return data, metadata

    def _send_unless_requested(self) -> None:
        """A busy kernel, as under Run All, does not receive the browser's requests, but it can still send."""
        if self._got_request:
            return
        if not Dashboard._library_sent:
            self._send_library()
        self._answer({"want": "model"})

    def _receive(self, _widget: object, request: Mapping[str, object], _buffers: object) -> None:
        self._got_request = True
        self._answer(request)

    def _answer(self, request: Mapping[str, object]) -> None:
        with self._lock:
            try:
                self._handle(request)
            except Exception as error:  # if it were raised, only the browser's log would show it
                logger.debug("could not answer the dashboard's request %s", request, exc_info=True)
                self._live = False
                self.send({"error": clipped(f"The dashboard cannot update: {error}")})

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
            case {"want": "names"}:
                self._name_finished_cells()
                self.send({"cells": self._choices()})

    def _load(self, number: int) -> None:
        # This comes before the diagnosis, so that the last update shows the cell as it ended.
        live = self._running(number)
        self._model = Model(*self._look(number))
        self._selected = number
        self._live = live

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
        self.send({"model": self._model.json(), "cell": self._selected, "live": self._live, "cells": self._choices()})

    def _name_finished_cells(self) -> None:
        """Each name needs a diagnosis, so this is put off until the user points at the picker."""
        for number in self._cells()[-_MAX_CELLS:]:
            if number not in self._names and not self._running(number):
                self._names[number] = _name(number, *self._look(number))

    def _choices(self) -> list[tuple[int, str]]:
        """Return the number and name of each cell in the picker."""
        names = self._names | {self._selected: _name(self._selected, self._model.cell, self._model.verdict)}
        numbers = sorted({*self._cells()[-_MAX_CELLS:], self._selected})
        return [(number, names.get(number, f"cell {number}")) for number in numbers]


def _name(number: int, cell: Cell, verdict: Verdict) -> str:
    name = clipped(cell.name, 60) or f"cell {number}"
    if verdict.findings:
        return f"{name}: {verdict.cause}"
    return name
