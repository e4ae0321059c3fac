"""Features of JAX that change how programs are launched, compiled or waited for."""

from allranks.trace.records import Kind, State

# As JAX does while it profiles for PGLE, which needs GPUs.
BARRIER_IN_EACH_LAUNCH = """
import contextlib
from unittest import mock
barriers = [jax.jit(lambda x: x.max())]
step = jax.jit(lambda x: x.sum() + 2)

@contextlib.contextmanager
def profile(profiler):
    if barriers:
        barriers.pop()(x).block_until_ready()
    yield
"""


def test_a_launch_inside_another_does_not_fail_the_outer_one(pool):
    ranks = pool.get(2)
    ranks.healthy(BARRIER_IN_EACH_LAUNCH)
    ranks.healthy("with mock.patch.object(jax._src.profiler.PGLEProfiler, 'trace', profile):\n    step(x)")
    for seen in ranks.session.ranks.agents.cell(ranks.session.number).ranks.values():
        assert seen.events["state"][seen.events["kind"] == Kind.COLLECTIVE].tolist() == [State.DONE] * 2
