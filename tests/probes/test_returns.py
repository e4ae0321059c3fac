"""The variables of a function are kept at its return, as long as that takes only a small share of the time."""

import sys

import pytest

from allranks.rank.probes.patching import Patches
from allranks.rank.variables import reader
from tests.ranks import eventually

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="only Python 3.12 and later tell of returns")


def busy(step):
    if step < 0:
        raise ValueError


def rare(epoch):
    if epoch < 0:
        raise ValueError


@pytest.fixture
def variables():
    patches, variables = Patches(), reader.VariableReader()
    variables.install(patches)
    variables.watch(busy.__code__)
    variables.watch(rare.__code__)
    yield variables
    patches.undo()


def is_watched(function):
    return bool(sys.monitoring.get_local_events(reader._MONITORING_TOOL, function.__code__))


def use_up_the_time():
    while is_watched(busy):
        busy(1)


def kept(variables):
    return {scope.function.name: dict(scope.local) for scope in variables._returned.values()}


def test_a_busy_function_leaves_no_stale_values_and_takes_no_time_from_a_rare_one(variables):
    use_up_the_time()
    rare(3)
    assert kept(variables) == {"rare": {"epoch": 3}}


def test_a_busy_function_is_watched_again_after_a_pause_or_in_the_next_cell(variables):
    use_up_the_time()
    eventually(lambda: is_watched(busy))
    use_up_the_time()
    variables.forget()
    busy(2)
    assert kept(variables) == {"busy": {"step": 2}}


def test_a_function_stays_watched_where_no_thread_can_end_its_pause(variables, monkeypatch):
    attempts = []

    def refuse(*args):
        attempts.append(args)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(reader._thread, "start_new_thread", refuse)
    while is_watched(busy) and len(attempts) < 2:
        busy(1)
    assert is_watched(busy)
