"""The hooks in C++ dispatch, their trial and the observers, on two devices. test_with_jax.py runs these."""

import contextlib
import gc
import sys

import jax
import numpy as np
import pytest
from jax._src.lib import xla_client
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from allranks.rank.probes.jax import fast_path
from allranks.rank.probes.jax.observers import JaxObserver
from allranks.rank.probes.jax.private import dispatching
from allranks.rank.probes.tracer import Tracer
from allranks.trace.reading.rings import read_ring
from allranks.trace.records import Kind, State

MESH = Mesh(np.array(jax.devices()), ("data",))
X = jax.device_put(np.ones(4, "f"), NamedSharding(MESH, P("data")))
LAUNCHES = 4


@contextlib.contextmanager
def traced():
    tracer = Tracer()
    tracer.install()
    try:
        yield tracer
    finally:
        tracer.remove()


@pytest.fixture
def tracer():
    with traced() as tracer:
        yield tracer


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(fast_path.logger, "debug", lambda text, *args, **kwargs: lines.append(text % args))
    return lines


def launch(x=X):
    """Launch a new program a few times, and return how many of those launches took Python dispatch."""
    total, names = jax.jit(lambda x: x.sum()), []
    sys.setprofile(lambda frame, event, _: names.append((frame.f_code.co_name, event)))
    try:
        results = [total(x) for _ in range(LAUNCHES)]
    finally:
        sys.setprofile(None)
    assert [float(result) for result in results] == [4] * LAUNCHES
    return names.count(("_launch_from_python", "call"))


def records(tracer):
    tracer.end()
    return read_ring(tracer.recorder.ring.memory).events[["kind", "state"]].tolist()


def recorded_launches(tracer):
    return records(tracer).count((Kind.LOCAL, State.DONE))


def ignore_the_layout(monkeypatch):
    """C++ finds the layout that a vector has, and so sees no need to call back."""
    monkeypatch.setattr(dispatching.LayoutHook, "foreign_layout", xla_client.Layout((0,)))


def ignore_the_results(monkeypatch):
    def changed(self, results, layouts):
        return dispatching.Dispatch(self.data._replace(in_device_local_layouts=layouts))

    monkeypatch.setattr(dispatching.Dispatch, "changed", changed)


def test_launches_keep_cpp_dispatch_after_one_trial(tracer, log, monkeypatch):
    trials, trial_launch = [], dispatching.trial_launch
    monkeypatch.setattr(dispatching, "trial_launch", lambda *args: trials.append(trial_launch(*args)))
    assert [launch(), launch()] == [1, 1]
    assert (recorded_launches(tracer), len(trials), log) == (2 * LAUNCHES, 1, [])


@pytest.mark.parametrize("sabotage", [ignore_the_layout, ignore_the_results])
def test_where_a_hook_is_not_reached_python_dispatch_records_every_launch(tracer, log, monkeypatch, sabotage):
    sabotage(monkeypatch)
    assert [launch(), launch()] == [LAUNCHES, LAUNCHES]
    assert recorded_launches(tracer) == 2 * LAUNCHES
    assert log == ["JAX's C++ dispatch does not call our hooks, so launches take its slower Python dispatch"]


@pytest.mark.parametrize("sabotage", [ignore_the_layout, ignore_the_results])
def test_without_the_trial_that_would_lose_launches(tracer, monkeypatch, sabotage):
    sabotage(monkeypatch)
    monkeypatch.setattr(fast_path, "_hooks_are_reached", lambda dispatch: True)
    launch()
    assert recorded_launches(tracer) == 1


@pytest.mark.tolerates("try the hooks")
def test_a_trial_that_raises_leaves_the_program_to_python_dispatch(tracer, monkeypatch):
    monkeypatch.setattr(dispatching, "_NOTHING", "no program")
    assert launch() == LAUNCHES == recorded_launches(tracer)


def test_the_trial_leaves_no_record_event_array_or_executable(monkeypatch):
    def what_a_program_leaves():
        jax.clear_caches()
        with traced() as tracer:
            total = jax.jit(lambda x: x.sum())
            total(X).block_until_ready()
            gc.collect()
            return records(tracer), len(jax.live_arrays()), len(jax.devices()[0].client.live_executables())

    with_trial = what_a_program_leaves()
    monkeypatch.setattr(fast_path, "_hooks_are_reached", lambda dispatch: True)
    assert with_trial == what_a_program_leaves()


SETTINGS = {
    "mesh": lambda: jax.set_mesh(MESH),
    "transfer guard": lambda: jax.transfer_guard_host_to_device("disallow_explicit"),
    "debug_nans": lambda: jax.debug_nans(True),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_trial_passes_under_the_programs_settings(tracer, log, setting):
    with SETTINGS[setting]():
        launch()
    assert (recorded_launches(tracer), log) == (LAUNCHES, [])


@pytest.mark.parametrize("dispatch", ["fast", "python"])
def test_an_observer_sees_each_launch_even_if_it_came_before_the_probes(monkeypatch, dispatch):
    seen = []

    class Observer(JaxObserver):
        def before(self, program, inputs, position, site):
            seen.append(inputs[0] is X)

        def after(self, program, results):
            seen.append(float(results[0]))

    monkeypatch.setenv("ALLRANKS_DISPATCH", dispatch)
    tracer = Tracer()
    tracer.jax_observers.append(Observer())
    tracer.install()
    try:
        assert launch() == {"fast": 1, "python": LAUNCHES}[dispatch]
    finally:
        tracer.remove()
    assert seen == [True, 4.0] * LAUNCHES
