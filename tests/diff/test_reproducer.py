"""The plain-JAX script for an operation whose equal operands gave another result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from allranks.diagnosis.numbers import partitioner
from allranks.diagnosis.numbers.outcome import Miscomputed
from allranks.frontends.cli.commands.diff.reproducer import demonstrate
from allranks.trace.cell import Demonstration
from allranks.trace.entries.numbers import Node, Operand, Recipe
from allranks.views.reproducer import Unwritable, script

SAMPLE = ("gather", "scatter-add", "pad", "conv_general_dilated", "sort", "reduce_window", "dynamic_update_slice")


def miscomputed(call, dtype="float32", operation="neg"):
    node = Node(operation, "f32[4]", recipe=Recipe(call, (Operand(dtype, (4,)),)))
    return Miscomputed(node, np.zeros(0, int), [2])


@pytest.mark.slow
@pytest.mark.parametrize("names", [SAMPLE, pytest.param((), marks=pytest.mark.exhaustive)], ids=["some", "all"])
def test_the_script_of_any_plain_primitive_runs_with_the_runs_own_indices(names):
    command = [sys.executable, Path(__file__).with_name("primitives.py"), *names]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert set(SAMPLE) <= {name.partition(":")[0] for name in found}
    for name, each in found.items():
        if name == "scatter:twice":
            assert each is None
        else:
            assert each["output"].startswith("The results agree"), f"{name}\n{each['script']}\n{each['output']}"
    assert "jnp.array([6, 1, 3, 1], 'int32').reshape((4, 1))" in found["gather"]["script"]
    assert "np.linspace([2], [6], 200)" in found["gather:many"]["script"]
    assert "jnp.array([3], 'int32').reshape(())" in found["dynamic_update_slice"]["script"]


@pytest.mark.parametrize(
    "call",
    [
        "__import__('os').remove('x')",
        "jax.lax.neg_p.bind(x0); print(1)",
        "jax.lax.neg_p.bind(open('x', 'w'))",
        "jax.lax.neg_p.bind(x0.__class__)",
        "jax.lax.neg_p.bind(x0, a=f'{x0}')",
        "jax.lax.neg_p.bind((lambda a0=print: a0)())",
        "jax.lax.neg_p.impl(x0)",
        "x0",
    ],
)
def test_only_a_primitives_call_gets_into_a_script(call):
    with pytest.raises(Unwritable):
        script(miscomputed(call))


def test_names_and_types_stay_text():
    with pytest.raises(Unwritable):
        script(miscomputed("jax.lax.neg_p.bind(x0)", dtype="int32'); print('"))
    text = script(miscomputed("jax.lax.neg_p.bind(x0)  # \n", operation='"""\nprint(1)/..'))
    assert text.startswith('"""Does the result of ____print_1____ depend')


@pytest.mark.slow
def test_no_file_is_overwritten_and_an_error_of_the_script_shows_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sharded_neg.py").write_text("mine")
    outcome = demonstrate(miscomputed("jax.lax.neg_p.bind(x0, x0)"))
    assert outcome == Demonstration("sharded_neg_2.py", False, "it fails with an error of its own")
    assert Path("sharded_neg.py").read_text() == "mine"


@pytest.mark.parametrize("tried", [None, Demonstration(outcome="why"), Demonstration("a.py", outcome="why")])
def test_the_partitioner_is_blamed_only_if_the_script_shows_the_fault(tried):
    advice = partitioner.advice(miscomputed("jax.lax.neg_p.bind(x0)"), tried)
    assert "at fault" not in advice
    assert "the cause is open" in advice
