"""The watcher of launches. test_with_jax.py runs these."""

import threading

import jax
import jax.numpy as jnp

from allranks.rank.probes.jax.completions import Completions
from allranks.rank.probes.jax.witnesses import Witnesses
from allranks.trace.reading.rings import read_ring
from allranks.trace.records import Flag, Kind, State
from allranks.trace.writing.live import Ring
from tests.ranks import eventually


def long_launch():
    """The sum makes XLA think it costly enough to run outside the caller's thread."""
    program = jax.jit(lambda x: jax.lax.fori_loop(0, 10_000, lambda i, x: jnp.sin(x), x) + x.sum())
    return program(jnp.ones(20_000))


def follow(completions, ring, result):
    witnesses = Witnesses()
    witnesses.choose({0: result.shape})
    completions.add(ring.append(Kind.LOCAL, State.ENTERED, Flag.LAUNCH, 1, 0, 0), result, witnesses)


def states(ring):
    return read_ring(ring.memory).events["state"].tolist()


def test_an_unfinished_launch_hides_no_other_and_its_dropped_result_is_not_kept():
    ring, ready = Ring(8), jnp.ones(3).block_until_ready()
    completions = Completions(ring)
    follow(completions, ring, long_launch())
    follow(completions, ring, ready)
    eventually(lambda: states(ring) == [State.PENDING, State.DONE])
    assert not [array for array in jax.live_arrays() if array.shape == (20_000,)]
    eventually(lambda: states(ring) == [State.DONE, State.DONE])
    completions.close()


def test_closing_ends_the_thread_even_while_a_launch_runs():
    ring, before = Ring(8), set(threading.enumerate())
    completions = Completions(ring)
    [thread] = set(threading.enumerate()) - before
    follow(completions, ring, long_launch())
    completions.close()
    assert not thread.is_alive()


def test_one_reminder_has_a_routine_repeated_until_it_is_done():
    completions, answers = Completions(Ring(8)), [False, True]
    completions.add_routine(lambda: answers.pop(0))
    completions.remind()
    eventually(lambda: not answers)
    completions.close()
