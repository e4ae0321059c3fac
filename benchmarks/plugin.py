"""What the pytest plugin costs: the first marked test, each further one, and a suite without the mark."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.measuring import duration, interleave, report, timed

JAX = """
import jax, numpy as np, pytest

total = jax.jit(lambda x: x.sum())

@pytest.mark.allranks(n=2)
@pytest.mark.parametrize("number", range(31))
def test_sum(number, tmp_path):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    assert total(jax.make_array_from_process_local_data(rows, np.full(1, number, np.float32))) == 2 * number
"""
MPI = """
import pytest

@pytest.mark.allranks(n=2, runtime="mpi")
@pytest.mark.parametrize("number", range(31))
def test_sum(number, tmp_path):
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(number) == 2 * number
"""
PLAIN = "def test_nothing(): pass"


def run_pytest(folder, source, *arguments):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--strict-markers", *arguments]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for runtime, source in (("jax", JAX), ("mpi", MPI)):
            run_pytest(folder, source, "--junitxml=times.xml")
            cases = ElementTree.parse(folder / "times.xml").iter("testcase")
            first, *further = (float(case.get("time")) for case in cases)
            print(
                f"{runtime}, 2 ranks: the first test {duration(first)}; "
                f"a further one {duration(statistics.median(further))}, at most {duration(max(further))}"
            )
        variants = {
            "without the plugin": lambda: timed(lambda: run_pytest(folder, PLAIN, "-p", "no:allranks")),
            "with it": lambda: timed(lambda: run_pytest(folder, PLAIN)),
        }
        report("a suite without the mark", interleave(variants, 7))
