"""What a suite gets from one set of ranks. All these tests read the same run."""

import pytest

from tests.plugin.runs import place, prepare, run
from tests.ranks import printers

pytest_plugins = "pytester"

NEEDS_SUBTESTS = pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest has subtests from version 9 on")


@pytest.fixture(scope="module")
def kept():
    return []


@pytest.fixture
def ran(pytester, monkeypatch, kept):
    if not kept:
        monkeypatch.chdir(prepare(pytester, "everyday"))
        options = ["--import-mode=importlib", "--strict-markers", "-o", "tmp_path_retention_policy=failed"]
        kept.append(run(pytester, "--size", "5", *options))
    return kept[0]


@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "plain_process",
        "child_that_returns",
        "stdout_left_closed",
        "expected",
        "parameter[unpicklable]",
        "folders",
        "builtin_fixtures",
        "raises_and_warns",
        "body_waits_for_all",
        "method",
        "last",
    ],
)
def test_passes(ran, name):
    assert ran[name].outcome == "passed", ran[name].text


@pytest.mark.parametrize(
    ("name", "outcome", "words"),
    [
        ("values", "failure", "the argument rate of"),
        ("expected_in_vain", "failure", "expected absent, but found none"),
        ("expected_another", "failure", "expected crash, but found absent"),
        ("wrong_mark[cause]", "error", "cannot expect 'hang'. Choose one of absent"),
        ("wrong_mark[name]", "error", "takes n, runtime, devices, timeout, expect"),
        ("wrong_mark[n]", "error", "number of ranks must be from 1"),
        ("wrong_mark[timeout]", "error", "must be a positive number of seconds"),
        ("warning_as_error", "failure", "UserWarning: not allowed"),
        ("skip_on_all", "skipped", "could not import 'no_such_module'"),
        ("skip_on_one", "skipped", "[rank 1] not here"),
        ("skip_leaves_a_peer", "failure", "The test skipped on rank 1: not here"),
        ("skip_mark", "skipped", "marked"),
        ("skip_in_fixture", "skipped", "by a fixture"),
        ("xfail_call", "xfailed", "known"),
        ("xfail_on_one", "xfailed", ""),
        ("xfail_divergence", "xfailed", ""),
        ("xfail_another_error", "failure", "ValueError: another"),
        ("xfail_passes", "failure", "[XPASS(strict)] mended"),
        ("teardown_fails", "error", "[ranks 0-1] OSError: in teardown"),
        ("unknown_fixture", "error", "fixture 'nowhere' not found"),
        pytest.param("subtests", "failure", "[rank 1] assert (1 * 1) == 0", marks=NEEDS_SUBTESTS),
        ("case_fails", "failure", "[rank 1] AssertionError: 1 != 0"),
        ("case_diverges", "failure", "rank 0 issues a barrier that rank 1 does not"),
    ],
)
def test_ends_as(ran, name, outcome, words):
    assert ran[name].outcome == outcome
    assert words in ran[name].message + ran[name].text


def test_a_divergence_is_its_verdict_and_nothing_else(ran):
    case = ran["absent"]
    assert case.message == "rank 0 issues a collective that rank 1 does not  (absent, at collective 1)"
    assert "conftest.py:" in case.text
    assert f"They diverge at {place('everyday', 'diverges')}" in case.text
    for ours in ("_pytest/", "pluggy/", "allranks/", "%ranks", "\x1b"):
        assert ours not in ran.output


def test_an_assertion_has_its_explanation_its_rank_and_the_waiting_peer(ran):
    case = ran["assertion_on_one"]
    assert case.message.startswith("[rank 1] assert [1, 1] == [1, 0]")
    for words in (">       assert [1, rank] == [1, 0]", "At index 1 diff: 1 != 0", "rank 0  all-reduce"):
        assert words in case.text


def test_equal_failures_are_folded_and_others_are_not(ran):
    assert ran["assertion_on_all"].text.count("Differing items") == 1
    assert "failed on ranks 0-1" in ran["assertion_on_all"].text
    assert "assert 0 == 7" in ran["assertions_differ"].text
    assert "assert 1 == 7" in ran["assertions_differ"].text


def test_an_id_that_differs_between_processes_is_explained(ran):
    [case] = [case for name, case in ran.cases.items() if name.startswith("test_unstable_id")]
    assert "must be the same in every process" in case.text


def test_output_logs_warnings_and_properties_come_back(ran):
    xml = ran["output"].xml
    stdout, stderr = xml.findtext("system-out"), xml.findtext("system-err")
    assert printers(stdout, "from all") == printers(stdout, "WARNING  root:") == [0, 1]
    assert (printers(stderr, "only 0"), printers(stderr, "only 1")) == ([0], [1])
    assert "Captured stdout call" in ran.output
    assert ran.output.count("UserWarning: for the summary") == 1
    assert [each.get("value") for each in ran["builtin_fixtures"].xml.iter("property")] == ["0", "1"]


def test_ranks_and_wide_fixtures_last_for_the_whole_run(ran):
    ranks = ran.pids("sum")
    assert len(ranks) == 2
    for note in ("session-up", "module-up", "last", "module-down", "session-down"):
        assert (ran.pids(note), ran.counts[note]) == (ranks, 2)
    assert ran.left_running == []


def test_a_folder_is_kept_if_its_test_failed_on_any_rank(ran):
    base = ran.folder / "runpytest-0"
    assert (base / "test_assertion_on_one0").is_dir()
    assert not (base / "test_folders0").exists()
