"""The kernel's side of the widget."""

import json
import queue

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.views import dashboard as module
from tests.made_up import Job
from tests.views.scenes import extra_norm


class Notebook:
    """Two cells, and the messages that a dashboard of them sends."""

    def __init__(self, running=()):
        self.cells = {1: Job(2).launch([0, 1]).end().cell(), 2: extra_norm()}
        self.running, self.sent = set(running), queue.Queue()
        self.widget = module.dashboard(lambda: [1, 2], self.look, self.running.__contains__, 2)
        self.widget.send = lambda message, buffers=None: self.sent.put(json.loads(json.dumps(message)))

    def look(self, number):
        return self.cells[number], diagnose(self.cells[number])

    def ask(self, **request):
        self.widget._handle_custom_msg(request, [])
        return self.next()

    def next(self):
        return self.sent.get(timeout=10)


@pytest.fixture
def short_timers(monkeypatch):
    monkeypatch.setattr(module, "_UPDATE_INTERVAL", 0.05)
    monkeypatch.setattr(module, "_REQUEST_TIMEOUT", 0.05)


def test_what_a_notebook_saves_is_small_and_its_text_is_constant():
    widget = Notebook().widget
    data, _ = widget._repr_mimebundle_()
    assert data["text/plain"] == "<allranks dashboard>"
    assert data["image/png"].startswith("iVBORw0KGgo")
    assert len(json.dumps([data, widget.get_state()])) < 6_000


def test_the_picker_gets_names_and_causes_and_switches_cells():
    notebook = Notebook()
    assert notebook.ask(want="names") == {"cells": [[1, "train.py"], [2, "train.py: absent"]]}
    assert "no divergence: 2 ranks, 1 collective" in notebook.ask(want="cell", cell=1)["model"]["verdict"]


def test_a_zoom_is_answered_with_the_spans_of_its_window():
    layer = Notebook().ask(want="detail", start=0.0029, end=0.0036)["detail"]
    assert [layer["calls"][span[5]]["title"] for span in layer["spans"]] == ["all-gather f32[6,4]"] * 2


def test_a_running_cell_is_followed_up_to_a_last_update(short_timers):
    notebook = Notebook(running=[2])
    assert notebook.next()["live"]
    notebook.cells[2] = notebook.cells[1]
    notebook.running.clear()
    while (message := notebook.next())["live"]:
        pass
    assert "no divergence" in message["model"]["verdict"]
    with pytest.raises(queue.Empty):
        notebook.sent.get(timeout=0.2)


def test_the_data_is_sent_even_if_no_request_arrives(short_timers, monkeypatch):
    monkeypatch.setattr(module.Dashboard, "_library_sent", False)
    notebook = Notebook()
    notebook.widget._repr_mimebundle_()
    assert notebook.next() == {"library": True}
    assert notebook.next()["cell"] == 2


def test_asking_for_a_cell_that_is_gone_shows_an_error():
    assert Notebook().ask(want="cell", cell=7) == {"error": "The dashboard cannot update: 7"}
