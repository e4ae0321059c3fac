"""One pool of ranks serves the whole run.

A test says with the mark `cluster` which ranks it needs, and gets them from the fixture `ranks`, or from `pool` if it
needs a set-up of its own. Tests with equal marks run one after another. Any other test may start processes of its
own: no ranks of the pool are alive beside it.
"""

import os

import pytest

from tests.ranks import Pool

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["MPI4JAX_NO_WARN_JAX_VERSION"] = "1"

_POOL = Pool()


@pytest.fixture(scope="session")
def pool():
    yield _POOL
    _POOL.close()


@pytest.fixture
def ranks(pool, request):
    """The ranks that the test's mark `cluster` asks for."""
    mark = request.node.get_closest_marker("cluster")
    return pool.get(*mark.args, **mark.kwargs)


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.tolerated")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_place_in_run)


def _place_in_run(item):
    """First come the tests without the pool, then those without a mark, and then one cluster's at a time."""
    if not _uses_pool(item):
        return (0,)
    mark = item.get_closest_marker("cluster")
    if mark is None:
        return (1,)
    return (2, _cluster_key(*mark.args, **mark.kwargs), _spoils_cluster(item))


def _cluster_key(n, runtime="jax", devices=1, env=None, setup=None):
    return runtime, n, devices, sorted((env or {}).items())


def _uses_pool(item):
    return "pool" in getattr(item, "fixturenames", ())  # a notebook's cells have no fixtures


def _spoils_cluster(item):
    return item.get_closest_marker("spoils_cluster") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if not _uses_pool(item):
        _POOL.close()


def pytest_runtest_teardown(item):
    if _spoils_cluster(item):
        _POOL.close()


def pytest_runtest_logreport(report):
    if report.failed:  # it may have left the ranks in any state
        _POOL.close()


def pytest_terminal_summary(terminalreporter):
    if _POOL.starts:
        terminalreporter.write_line(f"The pool started {_POOL.starts} clusters.")
