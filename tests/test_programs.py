"""Programs in several files, model-written without sight of the rules.

The header of each main.py is that of a `Case`, with one `fix`: a file, a wrong text in it, and the right one.
"""

import contextlib
import shutil
from pathlib import Path

import pytest

from allranks.cluster.job import Job
from allranks.cluster.output.screens import Silent
from allranks.protocol.checks import Checks
from tests.invariance import check_that_only_the_structure_counts
from tests.ranks import Case, run_script

PROGRAMS = [Case(path) for path in sorted(Path(__file__).with_name("programs").glob("*/main.py"))]
SETUP = """
import importlib, os, sys
os.chdir({folder!r})
sys.path.insert(0, {folder!r})
sys.argv = [__file__ := os.path.abspath("main.py")]
for name in {needs!r}:  # beforehand, so that a short timeout meets only the planted fault
    importlib.import_module(name)
"""


def check(program, run, tmp_path):
    """Check the verdict and the fix. `run` takes the path of a main.py, and returns its report."""
    program.skip_unless_installed()
    faulty = shutil.copytree(program.path.parent, tmp_path / "faulty")
    report = run(faulty / "main.py")
    program.check(report)
    program.check_wording(report)
    check_that_only_the_structure_counts(report)
    if program.cause == "none":
        return

    name, wrong, right = program.fix
    fixed = shutil.copytree(program.path.parent, tmp_path / "fixed")
    (fixed / name).write_text((fixed / name).read_text().replace(wrong, right))
    report = run(fixed / "main.py")
    assert report.cause == "none", str(report)


def as_cell(program):
    """CI takes the programs that share their ranks with other tests, and wait neither for imports nor for timeouts."""
    is_quick = program.ranks == 3 and program.devices == 1 and program.timeout >= 60 and program.cause != "crash"
    is_quick = is_quick and set(program.needs) <= {"mpi4jax", "optax"}
    mark = pytest.mark.slow if is_quick else pytest.mark.exhaustive
    return pytest.param(program, id=program.path.parent.name, marks=[mark, *program.cluster_marks])


@pytest.mark.parametrize("program", [as_cell(program) for program in PROGRAMS])
def test_as_a_cell_a_program_gets_the_verdict_that_its_author_expected(pool, program, tmp_path):
    def run(main):
        setup = SETUP.format(folder=str(main.parent), needs=program.needs)
        session = pool.get(program.ranks, program.runtime, program.devices, setup=setup).session
        session.start_cell(Job(main.read_text(), str(main), Checks(timeout=program.timeout)), Silent())
        return session.finish()

    check(program, run, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.path.parent.name)
def test_as_a_script_it_gets_that_verdict_too(program, tmp_path):
    def run(main):
        return run_script(main, program.ranks, program.runtime, program.devices, timeout=program.timeout)

    with contextlib.chdir(tmp_path):
        check(program, run, tmp_path)
