"""What a rank says about a failure reads the same after its trip to the pytest process."""

import pytest

from allranks.protocol.message import decode, encode
from allranks.rank.pytest_session.outcomes import explanation_of, outcome_of

pytest_plugins = "pytester"

FAILURES = r"""
import pytest

def test_assertion(tmp_path):
    rows = [1, 2]
    assert rows == [1, 3]

def test_chain():
    try:
        {}["key"]
    except KeyError as error:
        raise ValueError("caf\xe9") from error

def test_group():
    raise ExceptionGroup("two", [OSError("first"), KeyError("second")])

def test_without_traceback():
    pytest.fail("only this", pytrace=False)

def test_fixture(nowhere):
    pass
"""


@pytest.mark.parametrize("options", ["--showlocals", "--tb=short", "--tb=native"])
def test_an_explanation_arrives_whole(pytester, monkeypatch, options):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    reports = pytester.inline_run(pytester.makepyfile(FAILURES), options).getfailures()
    assert len(reports) == 5
    for report in reports:
        outcome = decode(encode(outcome_of(report)))
        assert outcome.kind == "failed"
        for _ in range(2):  # pytest would spoil the outcome if it were given no copy
            assert str(explanation_of(outcome)) == str(report.longrepr)
