"""Conditions read from stand-ins come out as on the real values, or not at all."""

import collections
import subprocess
import sys
import types

import numpy as np
import pytest

from allranks.probes.callsite.readings import Readings
from allranks.trace.entries import Question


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
    [reading] = Readings().read([Question("cell", "<module>", 1, expression, **options)], 0, VARIABLES)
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


def test_a_communicator_is_not_asked_after_mpi_has_ended():
    pytest.importorskip("mpi4py")
    code = """
from mpi4py import MPI
from allranks.probes.callsite.readings import Question, Readings
ask = lambda: next(Readings().read([Question("", "<module>", 1, "comm.rank == 0")], 0, {"comm": MPI.COMM_WORLD}))
print(ask().outcome), MPI.Finalize(), print(ask().outcome)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "True\n\n"
