"""Programs in several files, model-written without sight of the rules. Each states its verdict in main.py."""

import shutil
from pathlib import Path

import pytest

from tests.invariance import check_that_only_the_structure_counts
from tests.ranks import Case

pytestmark = pytest.mark.slow

PROGRAMS = [Case(path) for path in sorted(Path(__file__).with_name("programs").glob("*/main.py"))]
FORGET_MODULES = """
import importlib, os, sys
os.chdir({folder!r})
for name in {modules!r}:
    sys.modules.pop(name, None)
for name in {needs!r}:  # beforehand, so that a short timeout meets only the planted fault
    importlib.import_module(name)
"""


def run(pool, program, folder):
    modules = [path.stem for path in folder.glob("*.py")]
    setup = FORGET_MODULES.format(folder=str(folder), modules=modules, needs=program.needs)
    ranks = pool.get(program.ranks, program.runtime, program.devices, setup=setup)
    return ranks.run_script(folder / "main.py", timeout=program.timeout)


def sampled():
    """Every healthy program, and every second of the others."""
    in_order = sorted(PROGRAMS, key=lambda program: (program.runtime, program.ranks, program.devices))
    for number, program in enumerate(in_order):
        marks = [] if program.cause == "none" or number % 2 else pytest.mark.exhaustive
        yield pytest.param(program, id=program.path.parent.name, marks=marks)


@pytest.mark.parametrize("program", list(sampled()))
def test_a_program_gets_the_verdict_that_its_author_expected(pool, program, tmp_path):
    report = run(pool, program, shutil.copytree(program.path.parent, tmp_path / "faulty"))
    print(report)
    program.check(report)
    program.check_wording(report)
    check_that_only_the_structure_counts(report)
    if report.findings:
        name, wrong, right = program.fix
        file = shutil.copytree(program.path.parent, tmp_path / "fixed") / name
        file.write_text(file.read_text().replace(wrong, right))
        fixed = run(pool, program, file.parent)
        assert fixed.cause == "none", str(fixed)
