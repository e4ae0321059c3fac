"""All that can share one set of ranks."""

import logging
import os
import sys
import time
import unittest
import warnings

import helper
import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import sync_global_devices

import allranks

jax.config.update("jax_num_cpu_devices", 8)
pytestmark = pytest.mark.allranks


def test_sum(total, rank, note, request):
    note("sum")
    assert total(rank + 1) == 3
    assert jax.device_count() == 2
    assert request.config.getoption("size") == helper.SIZE


def test_plain_process():
    assert not {"IPython", "ipyparallel"} & sys.modules.keys()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_that_returns():
    if child := os.fork():
        assert os.waitpid(child, 0) == (child, 0)


def test_stdout_left_closed():  # `test_output` comes later
    sys.stdout.close()


def test_absent(total, rank):
    if rank == 0:  # diverges
        total(1)


def test_assertion_on_one(total, rank, tmp_path):
    assert [1, rank] == [1, 0]
    total(1)


def test_assertion_on_all():
    assert {"a": 1} == {"a": 2}


def test_assertions_differ(rank):
    assert rank == 7


def test_values(rank):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    x = jax.make_array_from_process_local_data(rows, np.full(1, rank, np.float32))
    jax.jit(lambda x, rate: rate * x.sum())(x, 0.5 + rank)


@pytest.mark.allranks(expect="absent")
def test_expected(total, rank):
    if rank == 1:
        total(1)


@pytest.mark.allranks(expect="absent")
def test_expected_in_vain():
    pass


@pytest.mark.allranks(expect="crash")
def test_expected_another(total, rank):
    if rank == 1:
        total(1)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("cause", marks=pytest.mark.allranks(expect="hang")),
        pytest.param("name", marks=pytest.mark.allranks(ranks=2)),
        pytest.param("n", marks=pytest.mark.allranks(0)),
        pytest.param("timeout", marks=pytest.mark.allranks(timeout="1")),
    ],
)
def test_wrong_mark(case):
    pass


@pytest.mark.parametrize("function", [lambda: 1], ids=["unpicklable"])
def test_parameter(function):
    assert function() == 1


@pytest.mark.parametrize("pid", [os.getpid()], ids=str)
def test_unstable_id(pid):
    pass


def test_folders(tmp_path, tmpdir, tmp_path_factory, rank):
    folders = [tmp_path, tmp_path_factory.mktemp("more"), tmp_path_factory.mktemp("more")]
    assert str(tmpdir) == str(tmp_path)
    assert len(set(folders)) == 3
    for folder in folders:
        (folder / f"from-{rank}").touch()
    sync_global_devices("written")
    assert all(sorted(os.listdir(folder)) == ["from-0", "from-1"] for folder in folders)


def test_builtin_fixtures(monkeypatch, capsys, caplog, recwarn, record_property, rank):
    monkeypatch.setenv("PATCHED", "1")
    print("caught")
    logging.warning("logged")
    warnings.warn("recorded", stacklevel=1)
    record_property("rank", rank)
    assert capsys.readouterr().out == "caught\n"
    assert caplog.messages == ["logged"]
    assert str(recwarn.pop().message) == "recorded"


def test_raises_and_warns():
    assert "PATCHED" not in os.environ
    with pytest.raises(ZeroDivisionError):
        divmod(1, 0)
    with pytest.warns(UserWarning):
        warnings.warn("expected", stacklevel=1)


@pytest.mark.filterwarnings("default")
def test_output(rank):
    print("from all")
    print("only", rank, file=sys.stderr)
    logging.warning("in the log")
    warnings.warn("for the summary", stacklevel=1)
    pytest.fail("on purpose")


def test_warning_as_error():
    warnings.warn("not allowed", stacklevel=1)


@pytest.fixture
def late(rank, tmp_path):
    time.sleep(0.3 * rank)
    (tmp_path / f"ready-{rank}").touch()


def test_body_waits_for_all(late, tmp_path):
    assert len(os.listdir(tmp_path)) == 2


def test_skip_on_all():
    pytest.importorskip("no_such_module")


def test_skip_on_one(rank):
    if rank == 1:
        pytest.skip("not here")


def test_skip_leaves_a_peer(total, rank):
    if rank == 1:
        pytest.skip("not here")
    total(1)


@pytest.mark.skipif(True, reason="marked")
def test_skip_mark():
    raise AssertionError


def test_xfail_call():
    pytest.xfail("known")


@pytest.mark.xfail(strict=True, raises=KeyError)
def test_xfail_on_one(total, rank):
    {0: 0}[rank]


@pytest.mark.xfail(raises=KeyError)
def test_xfail_another_error():
    raise ValueError("another")


@pytest.mark.xfail(strict=True, reason="mended")
def test_xfail_passes():
    pass


@pytest.mark.xfail(strict=True, raises=allranks.Divergence)
def test_xfail_divergence(total, rank):
    if rank == 0:
        total(1)


@pytest.fixture
def skipping():
    pytest.skip("by a fixture")


def test_skip_in_fixture(skipping):
    raise AssertionError


@pytest.fixture
def bad_teardown():
    yield
    raise OSError("in teardown")


def test_teardown_fails(bad_teardown):
    pass


def test_unknown_fixture(nowhere):
    pass


def test_subtests(subtests, rank):
    for number in range(2):
        with subtests.test(number=number):
            assert number * rank == 0


class TestClass:
    def setup_method(self):
        self.count = jax.process_count()

    def test_method(self):
        assert self.count == 2


class Case(unittest.TestCase):
    def setUp(self):
        self.rank = jax.process_index()

    def test_case_fails(self):
        self.assertEqual(self.rank, 0)

    def test_case_diverges(self):
        if self.rank == 0:
            sync_global_devices("alone")


def test_last(total, note, worker_id):
    assert worker_id == os.environ.get("PYTEST_XDIST_WORKER", "master")
    note("last")
    assert total(2) == 4
