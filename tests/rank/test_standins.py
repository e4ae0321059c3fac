"""Conditions read from stand-ins come out as on the real values, or not at all."""

import collections
import subprocess
import sys
import time
import types

import numpy as np
import pytest

from allranks.rank.variables.reader import VariableReader
from allranks.rank.variables.standins import scalars, stand_in
from allranks.source.clocks import timed_names
from allranks.trace.entries.variables import Question


class Never(list):
    def __bool__(self):
        raise AssertionError("the user's code ran")


BOTH = [1]
VARIABLES = {
    "x": np.ones((2, 300)),
    "shape": (2, 300),
    "seen": {1, 2},
    "a": BOTH,
    "b": BOTH,
    "config": types.SimpleNamespace(train=types.SimpleNamespace(steps=3), mode="fast", _length=1),
    "point": collections.namedtuple("Point", "x y")(1, 2),
    "never": Never([1]),
    "row": np.array([("alice", "hunter2")], "U9,U9")[0],
    "a_class": Never,
    "huge": 10**5000,
}


def read(expression, **options):
    [reading] = VariableReader().read([Question("cell", "<module>", 1, expression, **options)], 0, VARIABLES)
    return reading


@pytest.mark.parametrize(
    "expression",
    ["x.shape == shape", "seen == {1, 2}", "seen <= {1}", "a is b", "config.train.steps > point.y", "len(x) % 2",
     "config.mode.startswith('f')", "config._length == 1"],
)  # fmt: skip
def test_a_condition_comes_out_as_on_the_real_values(expression):
    assert read(expression).outcome == str(bool(eval(expression, dict(VARIABLES))))


@pytest.mark.parametrize("expression", ["never", "x.sum() > 0", "x == 1", "sorted(seen)[0]", "config == 1", "unknown"])
def test_what_a_stand_in_cannot_answer_has_no_outcome(expression):
    assert read(expression).outcome == ""


def test_a_loop_gives_its_length():
    assert read("enumerate(zip(x, seen, range(config.train.steps)))", is_iterable=True).outcome == "2"


def test_scalars_hold_numbers_lengths_and_shapes_but_no_text():
    assert read("").values == {
        **{"x": "f64[2,300]", "shape": "(2, 300)", "seen": "length 2", "a": "length 1", "b": "length 1"},
        **{"config._length": "1", "point.x": "1", "point.y": "2"},
    }


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_a_shape_reads_the_same_however_deeply_its_owner_was_copied(shape):
    state = types.SimpleNamespace(shape=shape)
    readings = [list(scalars("state", stand_in(state, depth), depth=1)) for depth in (1, 3)]
    assert readings == [[("state.shape", str(shape))]] * 2


def test_readings_of_a_clock_are_no_scalars_but_other_large_numbers_are():
    timer = types.SimpleNamespace(began=time.time(), ticks=time.time_ns(), last_year=time.time() - 3e7, count=10**18)
    assert list(dict(scalars("timer", stand_in(timer), depth=1))) == ["timer.last_year", "timer.count"]


def test_a_variable_is_timed_by_what_is_assigned_to_it_and_not_by_its_name():
    source = """
import time as clock
from mpi4py import MPI
from timeit import default_timer as now
a, steps, total = clock.monotonic(), 3, 0.0
self.b = MPI.Wtime()
total += now() - a
is_due = now() - a > 5
began, time = simulation.time(), clock.time()
time += dt
"""
    assert timed_names(source) == {"a", "self.b", "total"}


def test_a_communicator_is_not_asked_after_mpi_has_ended():
    pytest.importorskip("mpi4py")
    code = """
from mpi4py import MPI
from allranks.trace.entries.variables import Question
from allranks.rank.variables.reader import VariableReader
ask = lambda: VariableReader().read([Question("", "<module>", 1, "comm.rank == 0")], 0, {"comm": MPI.COMM_WORLD})[0]
print(ask().outcome), MPI.Finalize(), print(ask().outcome)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "True\n\n"
