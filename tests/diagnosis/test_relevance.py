"""Which values a reason lists beside those that its condition names, on made-up traces."""

import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.trace.entries.variables import Question, Reading, Variables
from allranks.trace.records import State
from tests.made_up import Job


def listed(source, values):
    """Those of these variables that are shown, where all differ and the ranks' shapes do at the last line."""
    job = Job(2)
    job.tables.sources["train.py"] = source
    for rank in job.all:
        job.launch([rank], shape=f"f32[{rank + 3}]", line=len(source.splitlines()), state=State.HELD)
        texts = {name: str(value * (rank + 2)) for name, value in values.items()}
        job.set([rank], variables=Variables(1, (Reading(Question("train.py", "<module>"), values=texts),)))
    reason = diagnose(job.cell()).findings[0].reason
    return [value.name for value in reason.values] if reason else []


PROGRAMS = {
    "what flows into the call, whatever its name": (
        "began = len(rows)\nwidth = count_lines()\nbatch = load(began)\nstep(batch)",
        {"began": 3, "width": 3},
        ["began"],
    ),
    "no rate that is only logged": (
        "size = len(rows)\nrate = size / stopwatch()\nprint(rate)\nstep(rows[:size])",
        {"size": 3, "rate": 0.7},
        ["size"],
    ),
    "no clock, though it is passed along": (
        "import time\nt = time.perf_counter()\nstep(size, t)",
        {"size": 3, "t": 0.7},
        ["size"],
    ),
    "no time in another unit, nor a date": (
        "import time, datetime\nms = 1e3 * time.time()\nday = datetime.datetime.now().timestamp()\nstep(size, ms, day)",
        {"size": 3, "ms": 0.7, "day": 0.7},
        ["size"],
    ),
    "a float that a function closes over": (
        "def step(x):\n    loss = x * scale\n    return loss\nstep(x)",
        {"scale": 0.7, "loss": 0.7},
        ["scale"],
    ),
    "what decides about an assignment, or is added to a list": (
        "if chief:\n    hooks.append(Saver(every))\nfit(hooks)",
        {"chief": 3, "every": 3, "pid": 3},
        ["chief", "every"],
    ),
    "the counters of the loop": (
        "for batch in loader:\n    done += 1\n    seen += len(batch)\n    step(batch)",
        {"done": 3, "seen": 3},
        ["done"],
    ),
    "a library's counts, but not its floats or private attributes": (
        "manager.save(state)",
        {"manager.steps": 3, "manager._saves": 3, "manager.last_save": 0.7, "other.steps": 3},
        ["manager.steps"],
    ),
    "the attributes that a method reads": (
        "class Data:\n    def take(self):\n        return self.share\nprint(data.host)\nstep(data.take())",
        {"data.share": 0.7, "data.host": 3},
        ["data.share"],
    ),
    "no attribute that holds a clock": (
        "import time\nclass Log:\n    def __init__(self):\n        self.t = time.time()\nstep(log.t, log.size)",
        {"log.t": 0.7, "log.size": 3},
        ["log.size"],
    ),
    "nothing that is equal": ("step(size)", {"size": 0}, []),
}


@pytest.mark.parametrize(("source", "values", "expected"), PROGRAMS.values(), ids=PROGRAMS)
def test_only_values_that_bear_on_the_fault_are_listed(source, values, expected):
    assert listed(source, values) == expected
