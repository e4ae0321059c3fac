"""Runs that need ranks of their own, or none."""

import re
import signal
import subprocess
import sys
import time

import pytest

from tests.plugin.runs import Run, place, prepare, run
from tests.ranks import printers

pytest_plugins = "pytester"


def test_a_suite_that_runs_no_marked_test_imports_nothing_heavy(pytester, monkeypatch):
    pytester.makeconftest("""
        import sys

        def pytest_unconfigure():
            print("loaded:", list({"jax", "pandas", "numpy", "ipyparallel", "allranks"} & sys.modules.keys()))
    """)
    pytester.makepyfile("""
        import pytest

        def test_plain(): pass

        @pytest.mark.allranks
        def test_marked(): pass
    """)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # other plugins may import what they like
    for arguments in (["-k", "plain"], ["--collect-only"], ["--setup-plan"]):
        result = pytester.runpytest_subprocess("-p", "allranks", "--strict-markers", *arguments)
        assert result.ret == 0
        assert "loaded: ['allranks']" in result.outlines


@pytest.mark.slow
def test_hangs_and_a_death_fail_only_their_own_tests(pytester):
    prepare(pytester, "hangs")
    ran = run(pytester)
    assert "(blocked" in ran["one_sleeps"].message
    assert place("hangs", "sleeps") in ran["one_sleeps"].text
    assert ran["all_spin"].message.startswith("timeout: no rank communicated for 1 s")
    assert "Stack of ranks 0-1" in ran["all_spin"].text
    assert "(crash" in ran["one_dies"].message
    assert "(compile" in ran["idle_compilation"].message
    passed = [name for name, case in ran.cases.items() if case.outcome == "passed"]
    assert passed == ["test_long_but_busy", "test_long_compilation[one]", "test_long_compilation[all]", "test_after"]
    assert {case.outcome for case in ran.cases.values()} == {"passed", "failure"}
    assert ran.counts["tidied"] == 1  # on the rank that survived
    assert ran.counts["session-up"] == 4  # only the death cost new ranks
    for ours in ("%ranks", "--timeout", "--no-guard", "pytest_pyfunc_call"):
        assert ours not in ran.output
    assert ran.left_running == []


@pytest.mark.slow
def test_mpi(pytester, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("A_TOKEN", "hf_madeUpToken")
    prepare(pytester, "with_mpi")
    ran = run(pytester)
    assert "(absent" in ran["absent"].message
    assert place("with_mpi", "absent") in ran["absent"].text
    assert "failed on rank 2" in ran["assertion"].text
    assert [case.outcome for case in ran.cases.values()] == ["failure", "failure", *["passed"] * 4]
    assert re.findall(r"with different values of (.*?)\.", ran.output) == ["noise"]
    assert "a string of 14 characters on" in ran["absent"].text
    assert "madeUpToken" not in ran.output + (ran.folder / "junit.xml").read_text()
    assert ran.left_running == []


def test_ranks_that_cannot_start_say_why_for_each_test(pytester, monkeypatch):
    prepare(pytester, "with_mpi")
    pytester.makeconftest("""
        import os

        def pytest_collection_finish():
            os.environ["MPICC"] = os.environ["CC"] = "/no/such/compiler"
    """)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.mkdir("empty")))
    ran = run(pytester, "-k", "absent or after")
    for case in ran.cases.values():
        assert case.outcome == "error"
        assert case.text.startswith("The ranks could not start.")
        assert "MPICC" in case.text
    assert (len(ran.cases), ran.left_running) == (2, [])


@pytest.mark.slow
def test_ranks_are_replaced_after_the_worst_and_ctrl_c_leaves_nothing(pytester):
    prepare(pytester, "wrecks")
    log, notes = pytester.path / "log", pytester.path / "notes.txt"
    # A shell ignores SIGINT in its background jobs, and Python would inherit that.
    main = "import pytest, signal; signal.signal(signal.SIGINT, signal.default_int_handler); exit(pytest.main())"
    with log.open("w") as output:
        command = [sys.executable, "-c", main, "--junitxml=junit.xml"]
        process = pytester.popen(command, stdout=output, stderr=output, stdin=subprocess.DEVNULL)
    try:
        while process.poll() is None and not (notes.exists() and notes.read_text().count("waiting") == 2):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        process.wait(60)
    finally:
        process.kill()
    ran = Run(pytester.path, log.read_text(), process.returncode)
    assert ran.status == pytest.ExitCode.INTERRUPTED, ran.output
    assert "(runtime" in ran["one_freezes"].message
    assert ran["fixture_fails_on_one"].outcome == "error"
    assert "failed on rank 1" in ran["fixture_fails_on_one"].text
    assert "body" not in ran.counts
    assert "Timeout (>1.0s)" in ran["pytest_timeout"].text
    assert "test_wrecks.py::test_interrupted: interrupted" in ran.output
    assert "test_never" not in ran.cases
    assert ran.pids("waiting") <= ran.pids("session-down")
    assert ran.left_running == []


def run_under_xdist(pytester):
    prepare(pytester, "everyday")
    return run(pytester, "-n", "2", "-k", "test_absent or test_output or test_folders or test_last or skip_on_one")


@pytest.mark.exhaustive
def test_xdist(pytester):
    ran = run_under_xdist(pytester)
    outcomes = [ran[name].outcome for name in ("absent", "output", "folders", "last", "skip_on_one")]
    assert outcomes == ["failure", "failure", "passed", "passed", "skipped"]
    assert ran["output"].message == "[ranks 0-1] Failed: on purpose"
    assert "UserWarning: for the summary" in ran.output
    assert ran.counts["session-up"] == ran.counts["session-down"]
    assert ran.left_running == []


@pytest.mark.exhaustive
def test_the_last_failures_uncaptured(pytester):
    run_under_xdist(pytester)
    ran = run(pytester, "--lf", "-x", "-s", "-k", "not absent")
    assert list(ran.cases) == ["test_output"]
    assert printers(ran.output, "from all") == [0, 1]
    assert "Captured stdout" not in ran.output


@pytest.mark.slow
def test_a_fixture_is_torn_down_with_the_last_test_that_runs_and_not_with_a_skipped_one(pytester):
    prepare(pytester)
    pytester.makepyfile("""
        import pytest

        pytestmark = pytest.mark.allranks(n=1)

        @pytest.fixture(scope="module")
        def broken():
            yield
            raise OSError("at teardown")

        def test_runs(broken): pass

        @pytest.mark.skip
        def test_skipped(broken): pass
    """)
    result = pytester.runpytest_subprocess(timeout=200)
    result.assert_outcomes(passed=1, skipped=1, errors=1)
    result.stdout.fnmatch_lines(["*ERROR at teardown of test_runs*"])
