"""Each name that we read from JAX's frames is still there. test_with_jax.py runs these."""

import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from allranks.rank.probes import frames, jax_frames
from allranks.rank.probes.jax.private import dispatching
from allranks.rank.probes.patching import Patches

PER_DEVICE = np.ones((2, 3), "f")


def stack():
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


@pytest.fixture
def at_launches(monkeypatch):
    """Gives the list of what a function returns at each launch from Python, where this file counts as a library."""
    patches, found = Patches(), []

    def watch(look):
        def launch(executable, call, arguments):
            found.append(look(executable))
            return call(executable.owner, *arguments)

        is_users = frames.is_users
        monkeypatch.setattr(frames, "is_users", lambda file: file != __file__ and is_users(file))
        dispatching.hook_python_dispatch(patches, launch)
        jax.clear_caches()
        return found

    yield watch
    patches.undo()


@pytest.mark.parametrize("way", ["call", "lower"])
def test_a_jitted_call_shows_its_function_and_arguments(way):
    found = []

    def step(x, power, *, name):
        found.extend([jax_frames.jit_call_in_progress(), jax_frames.jit_is_called_by_user()])
        return x

    jitted = jax.jit(step, static_argnums=1, static_argnames="name")
    {"call": jitted, "lower": jitted.lower}[way](1.0, 2, name="a")
    assert found == [(step, (1.0, 2), {"name": "a"}, (1,), ("name",)), True]


def test_a_call_of_pmap_shows_the_users_function(at_launches):
    def step(x, power):
        return x**power

    found = at_launches(lambda executable: (executable.name, jax_frames.jit_call_in_progress()))
    jax.pmap(step, static_broadcasted_argnums=1)(PER_DEVICE, 2)
    name, call = found[-1]
    if jax.__version_info__ < (0, 8):  # it is not yet built on jit
        assert (name, call) == ("step", None)
    else:
        assert name in ("step", jax_frames.PMAP_WRAPPER)
        assert (call.function, call.args[1], call.static_positions) == (step, 2, (1,))


def test_shard_map_outside_jit_launches_its_wrapper(at_launches):
    names = at_launches(lambda executable: executable.name)
    mesh = Mesh(np.array(jax.devices()), ("i",))
    jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P())(PER_DEVICE)
    assert names[-1] in jax_frames.SHARD_MAP_WRAPPERS


def test_pmap_launches_local_data_and_jit_does_not(at_launches):
    found = at_launches(lambda executable: jax_frames.launches_local_data())
    jax.jit(lambda x: x + 1)(PER_DEVICE)
    jax.pmap(lambda x: x + 1)(PER_DEVICE)
    assert (found[0], found[-1]) == (False, True)


def test_a_trace_shows_on_the_stack():
    found = []
    jax.jit(lambda: found.append(any(map(jax_frames.is_tracing, stack()))))()
    assert found == [True]
    assert not any(map(jax_frames.is_tracing, stack()))


def test_tree_map_shows_its_leaf():
    assert jax.tree.map(lambda _: jax_frames.leaf_being_mapped(stack()), {"a": 1, "b": 2}) == {"a": 1, "b": 2}


def test_sync_global_devices_shows_its_name_and_launches_local_data(monkeypatch):
    found = []

    def look(*args):
        found.extend(jax_frames.barrier_name(frame) for frame in stack() if jax_frames.is_named_barrier(frame.f_code))
        found.append(jax_frames.launches_local_data())

    monkeypatch.setattr(multihost_utils, "assert_equal", look)
    multihost_utils.sync_global_devices("saved")
    assert found == ["saved", True]


def test_a_failed_assert_equal_shows_what_it_compared():
    tree = {"loss": np.array([np.nan, 1.0], "f")}
    with pytest.raises(AssertionError) as raised:
        multihost_utils.assert_equal(tree)
    check = jax_frames.failed_equality_check(raised.value)
    assert check.own is tree
    np.testing.assert_array_equal(check.other["loss"], tree["loss"])
    assert jax_frames.failed_equality_check(AssertionError()) is None


def test_the_replay_of_debug_infs_shows_its_error_and_function():
    found = []

    def invert(x):
        for frame in stack():
            if jax_frames.is_nan_replay(frame.f_code):
                found.extend([jax_frames.replayed_error(frame), jax_frames.is_nan_signal(sys.exception())])
        return 1 / x

    with jax.debug_infs(True), pytest.raises(FloatingPointError):
        jax.jit(invert)(jnp.zeros(2))
    assert found == ["invalid value (inf) in the result of invert", True]


def test_a_numerical_function_shows_at_its_launches_and_an_operator_does_not(at_launches):
    x = jnp.ones(3)
    found = at_launches(lambda executable: jax_frames.numerical_function())
    x / x
    assert found == [None]
    jax.scipy.special.xlogy(x, x)
    assert {frame.f_code.co_name for frame in found[1:]} == {"xlogy"}
