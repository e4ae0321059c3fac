"""The kernel's side of the widget."""

import json
import queue
from types import SimpleNamespace

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.trace.reading.load import load_run
from allranks.trace.records import State
from allranks.views import dashboard as module
from tests.made_up import Job
from tests.trace.test_files import STORED
from tests.views.scenes import extra_norm


class Notebook:
    """Two cells, and the messages that a dashboard of them sends."""

    def __init__(self, running=(), selected=2):
        self.cells = {1: Job(2).launch([0, 1]).end().cell(), 2: extra_norm()}
        self.cells[1].name, self.cells[2].name = "In[3]", "In[6]"
        self.running, self.sent = set(running), queue.Queue()
        self.widget = module.dashboard(lambda: {1: "In[3]", 2: "In[6]"}, self.look, self.running.__contains__, selected)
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
    data = widget._repr_mimebundle_()
    assert data.keys() == {"text/plain", "image/png"}
    assert data["text/plain"] == "<allranks dashboard>"
    assert data["image/png"].startswith("iVBORw0KGgo")
    assert len(json.dumps(data)) < 8_000


def test_a_front_end_that_needs_it_gets_the_widget_in_the_output(monkeypatch):
    monkeypatch.setattr(module, "get_ipython", lambda: SimpleNamespace(user_ns={"__vsc_ipynb_file__": "run.ipynb"}))
    widget = Notebook().widget
    assert widget._repr_mimebundle_()["application/vnd.jupyter.widget-view+json"]["model_id"] == widget.model_id


def test_the_picker_has_names_from_the_start_and_causes_on_request():
    notebook = Notebook(selected=1)
    assert notebook.ask(want="model")["cells"] == [[1, "In[3]"], [2, "In[6]"]]
    assert notebook.ask(want="causes") == {"cells": [[1, "In[3]"], [2, "In[6]: absent"]]}


def test_a_cell_keeps_its_cause_when_another_is_picked():
    answer = Notebook().ask(want="cell", cell=1)
    assert "no divergence: 2 ranks, 1 collective" in answer["model"]["verdict"]
    assert answer["cells"] == [[1, "In[3]"], [2, "In[6]: absent"]]


def test_a_stored_trace_opens_with_its_cells():
    widget, sent = module.dashboard_of_run(load_run(STORED / "jax"), patience=5), []
    widget.send = sent.append
    widget._handle_custom_msg({"want": "model"}, [])
    assert sent[0]["cells"] == [(1, "train.py: absent")]
    assert [row["rank"] for row in sent[0]["model"]["timeline"]["rows"] if row["culprit"]] == [0]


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


def test_a_rank_for_which_many_wait_long_gets_a_row_and_keeps_it():
    def rows(job, after):
        notebook.cells[2] = job.cell(after)
        return [row["label"] for row in notebook.ask(want="cell", cell=2)["model"]["timeline"]["rows"]]

    notebook = Notebook(running=[2], selected=1)
    notebook.widget._start_updates = lambda: None
    others = set(range(20)) - {7}
    assert rows(Job(20).launch(others, state=State.HELD), after=1) == ["ranks 0-19"]
    assert rows(Job(20).launch(others, state=State.HELD), after=9) == ["ranks 0-6,8-19", "rank 7"]
    assert rows(Job(20).launch(range(20)), after=10) == ["ranks 0-6,8-19", "rank 7"]
    notebook.running.clear()
    assert rows(Job(20).launch(range(20)).end(), after=11) == ["ranks 0-6,8-19", "rank 7"]


def test_the_data_is_sent_even_if_no_request_arrives(short_timers, monkeypatch):
    monkeypatch.setattr(module.Dashboard, "_library_sent", False)
    notebook = Notebook()
    notebook.widget._ipython_display_()
    assert notebook.next() == {"library": True}
    assert notebook.next()["cell"] == 2


@pytest.mark.tolerates("answer the dashboard")
def test_asking_for_a_cell_that_is_gone_shows_an_error():
    assert Notebook().ask(want="cell", cell=7) == {"error": "The dashboard cannot update: 7"}
