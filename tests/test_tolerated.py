"""An error that allranks tolerates, and does not expect, fails the test during which it happens."""

import contextlib
import json
import os
from pathlib import Path

import psutil
import pytest

from allranks.verbose import FAULTS_VARIABLE, tolerate

pytest_plugins = ["pytester"]

SUITE = """
import subprocess, sys
import pytest
from allranks.verbose import tolerate

def fail(action="read a probe"):
    with tolerate(action, Exception):
        raise KeyError("planted")

@pytest.fixture
def untidy():
    yield
    fail("tidy up")

def test_here():
    fail()

def test_after_a_fault():
    pass

def test_in_another_process():
    subprocess.run([sys.executable, "-c", "import test_suite; test_suite.fail('start')"], check=True)

@pytest.mark.tolerates("read a")
def test_declared():
    fail()

@pytest.mark.tolerates("write")
def test_another_is_declared():
    fail()

def test_beside_a_failure():
    fail("explain")
    assert False

def test_in_a_teardown(untidy):
    pass
"""


def test_a_fault_in_any_process_fails_its_own_test_unless_that_declares_it(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_suite=SUITE)
    result = pytester.runpytest_subprocess("-p", "tests.tolerated", "-v")
    result.stdout.fnmatch_lines(
        [
            "*test_here FAILED*",
            "*test_after_a_fault PASSED*",
            "*test_in_another_process FAILED*",
            "*test_declared PASSED*",
            "*test_another_is_declared FAILED*",
            "*test_beside_a_failure FAILED*",
            "*test_in_a_teardown ERROR*",
            "allranks could not tidy up, and tolerated this:",
            "allranks could not start, and tolerated this:",
            '*raise KeyError("planted")',
            "allranks could not explain, and tolerated this:",
        ]
    )


@pytest.mark.parametrize(
    ("error", "caught", "is_fault"),
    [
        (BrokenPipeError(), (OSError,), False),
        (BrokenPipeError(), (OSError, Exception), False),
        (BrokenPipeError(), (Exception,), True),
        (ValueError(), (OSError, Exception), True),
        (AttributeError(), (AttributeError,), True),
    ],
)
def test_only_errors_that_are_named_and_no_mistakes_are_expected(monkeypatch, tmp_path, error, caught, is_fault):
    file = tmp_path / "faults"
    file.touch()
    monkeypatch.setenv(FAULTS_VARIABLE, str(file))
    with tolerate("act", *caught):
        raise error
    assert [json.loads(line)["action"] for line in file.read_text().splitlines()] == ["act"] * is_fault


def test_a_variable_that_has_outlived_its_file_does_no_harm(monkeypatch, tmp_path):
    monkeypatch.setenv(FAULTS_VARIABLE, str(tmp_path / "gone"))
    with tolerate("act", Exception):
        raise ValueError
    assert list(tmp_path.iterdir()) == []


@pytest.mark.cluster(2)
@pytest.mark.tolerates("act on rank")
def test_the_ranks_and_their_agents_and_hub_reach_the_file(ranks):
    ranks.healthy("from allranks.verbose import tolerate\nwith tolerate(f'act on rank {rank}', Exception): 1 / 0")
    path = os.environ[FAULTS_VARIABLE]
    latest = [json.loads(line)["action"] for line in Path(path).read_text().splitlines()[-2:]]
    assert sorted(latest) == ["act on rank 0", "act on rank 1"]
    paths = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # an earlier test's child, which nobody has waited for
            paths.append(process.environ().get(FAULTS_VARIABLE))
    assert set(paths) == {path}
    assert len(paths) >= 5  # the hub, two ranks and their agents
