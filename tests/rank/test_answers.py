"""What a recorded rank answers unasked, and from the history of its calls."""

import subprocess
import sys
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from allranks.rank.probes.execution import execute
from allranks.rank.probes.frames import register_source
from allranks.rank.variables.allowance import TimeAllowance
from allranks.rank.variables.answers import Function, Scope, answer, conditions_of
from allranks.rank.variables.history import HistoryReader, HistoryWriter
from allranks.source.conditions import conditions
from allranks.source.silence import silenced
from allranks.source.structure import position
from allranks.trace.entries.variables import Question
from tests.ranks import CASES

LOOP = """
def train(trainer, batches, token):
    for step in range(3):
        loss = np.float32(0.1) * step
        if step % trainer.every == 0 and len(batches) > LIMIT:
            pass
        call()
"""


def functions_in(code):
    yield Function.of(code, code.co_filename)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from functions_in(constant)


@pytest.mark.parametrize("case", CASES[::4], ids=lambda case: case.name)
def test_unasked_answers_cover_each_condition_that_the_diagnosis_may_ask_for(case):
    register_source(case.name, case.source)
    covered = set()
    for function in functions_in(compile(case.source, case.name, "exec")):
        covered |= {(question.line, question.is_iterable) for question in conditions_of(function)}
    for line in range(1, case.source.count("\n") + 1):
        for condition in conditions(position(case.source, line)):
            assert (condition.expression.lineno, condition.is_iterable) in covered


def test_a_condition_that_warns_does_so_silently(recwarn):
    scope = Scope(Function("job.py", "<module>"), 0, {"total": np.float32(1), "count": np.float32(0)}, {})
    [reading] = answer([Question("job.py", "<module>", 1, "total / count > 1")], [scope])
    assert (reading.outcome, recwarn.list) == ("True", [])


def test_answering_leaves_the_programs_warnings_as_they_are(recwarn):
    def warn():
        warnings.warn("the program's own", stacklevel=1)

    warnings.simplefilter("default")
    filters = list(warnings.filters)
    with silenced(), ThreadPoolExecutor() as program:
        program.submit(warn)
    assert len(recwarn) == 1
    answer([Question("job.py", "<module>", 1, "1 > 0")], [Scope(Function("job.py", "<module>"), 0, {}, {})])
    warn()
    assert (len(recwarn), warnings.filters) == (1, filters)


def test_the_agent_of_a_healthy_job_needs_no_numpy():
    code = "import sys, allranks.agent.to_storage.agent; print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def run_loop():
    """Return the history of three calls, and a moment after each."""
    writer, moments = HistoryWriter(), []

    def call():
        writer.before_call()
        moments.append(time.time_ns())

    namespace = {"np": np, "LIMIT": 1, "call": call}
    exec(compile(LOOP, "/loop.py", "exec"), namespace)
    trainer = types.SimpleNamespace(every=2, key="secret")
    assert execute(lambda: namespace["train"](trainer, [1, 2], "secret")) is None
    return HistoryReader(writer.fd), moments


def test_the_history_has_the_numbers_of_each_call_and_no_text():
    history, moments = run_loop()
    condition = Question("/loop.py", "train", 5, "step % trainer.every == 0 and len(batches) > LIMIT")
    outcomes = [answer([condition], history.scopes_at(moment))[0].outcome for moment in moments]
    assert outcomes == ["True", "False", "True"]
    [scalars] = answer([Question("/loop.py", "train", 5)], history.scopes_at(moments[1]))
    assert scalars.values == {"step": "1", "loss": "0.1", "batches": "length 2", "trainer.every": "2"}
    assert history.scopes_at(0) == []


def test_a_call_for_which_there_was_no_time_does_not_get_the_values_of_an_earlier_one(monkeypatch):
    monkeypatch.setattr("allranks.rank.variables.history.TimeAllowance", lambda: TimeAllowance(1e-12))
    history, moments = run_loop()
    assert [bool(history.scopes_at(moment)) for moment in moments] == [True, False, False]


def test_a_slow_step_saves_up_the_time_for_a_thousand_calls_in_a_row(monkeypatch):
    allowance, now = TimeAllowance(), 0.0
    monkeypatch.setattr("allranks.rank.variables.allowance.monotonic", lambda: now)
    for _ in range(3):
        now += 5
        for _ in range(1000):
            assert allowance.due <= now
            began, now = now, now + 15e-6
            allowance.spend(began)


@pytest.mark.parametrize(
    ("before", "change"), [("", ""), ("best = np.ones(2)", ""), ("best = len", ""), ("old = ''", "del old")]
)
def test_the_history_follows_a_global_that_becomes_a_number_later(before, change):
    writer, moments = HistoryWriter(), []

    def call():
        writer.before_call()
        moments.append(time.time_ns())

    source = f"{before}\ncall()\n{change}\nbest = 3\ncall()"
    assert execute(lambda: exec(compile(source, "/script.py", "exec"), {"np": np, "call": call})) is None
    seen = [HistoryReader(writer.fd).scopes_at(moment)[1].local for moment in moments]  # 0 is `call`
    assert seen == [{}, {"best": 3}]
