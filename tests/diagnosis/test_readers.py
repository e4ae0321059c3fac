"""A verdict speaks of cells and magics only to one who has them."""

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.errors import without_magics
from allranks.trace.entries.nans import Nan
from allranks.trace.records import State
from allranks.views.text import notice_text, verdict_text
from tests.made_up import Job

PROBLEM = "Some inputs were not compared. In a notebook, `%ranks compare` does that."
JOBS = {
    "advice": lambda job: job.receive(0, 1, state=State.ENTERED).end([1]),
    "note": lambda job: job.launch(job.all).end(),
    "detail": lambda job: job.end().set([0], nan=Nan(1, 0, "step", 1, "NaN", argument="x", operands=("f32[]",))),
}


@pytest.mark.parametrize("part", JOBS)
@pytest.mark.parametrize("is_script", [True, False])
def test_only_a_notebook_hears_of_cells_and_magics(part, is_script):
    job = Job(2, is_whole_program=is_script, problems=(PROBLEM,) if part == "note" else ())
    cell = JOBS[part](job).cell(after=10)
    text = verdict_text(cell, diagnose(cell))
    assert ("cell" in text or "%ranks" in text) != is_script, text
    assert ("cell" in notice_text(diagnose(cell))) != is_script


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("Rank 1 has died. Run `%ranks restart`.\nKilled", "Rank 1 has died.\nKilled"),
        ("It is a NaN. `%ranks pull x.y` gives it. Go on.", "It is a NaN. Go on."),
        ("It is no trace. Give the folder that --out or `%ranks save` wrote.", None),
    ],
)
def test_an_error_loses_only_the_advice_that_needs_a_notebook(text, left):
    assert without_magics(text) == (left or text)
