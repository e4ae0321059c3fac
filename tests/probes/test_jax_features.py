"""Features of JAX that change how programs are launched, compiled or waited for."""

import pytest

from allranks.trace.records import Kind, State
from tests.ranks import JAX_VERSION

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


@pytest.mark.cluster(2)
def test_a_launch_inside_another_does_not_fail_the_outer_one(ranks):
    ranks.healthy(BARRIER_IN_EACH_LAUNCH)
    ranks.healthy("with mock.patch.object(jax._src.profiler.PGLEProfiler, 'trace', profile):\n    step(x)")
    for seen in ranks.session.ranks.agents.cell(ranks.session.number).ranks.values():
        assert seen.events["state"][seen.events["kind"] == Kind.COLLECTIVE].tolist() == [State.DONE] * 2


@pytest.mark.cluster(2)
def test_live_devices_gives_the_devices_and_is_a_barrier(ranks):
    ask = "client.get_live_nodes([0, 1])" if JAX_VERSION < [0, 10] else "with live_devices(jax.devices()) as live: pass"
    ranks.healthy(f"from jax.experimental.multihost_utils import live_devices\n{ask}")
    report = ranks.run(f"if rank == 1:\n    {ask}")
    assert (report.cause, report.culprits, report.site.line) == ("absent", [1], 2)
    assert "live_devices" in str(report)
    ranks.healthy("assert sorted(client.get_live_nodes([0, 1])) == [0, 1]")
    report = ranks.run(f"if rank == 1:\n    time.sleep(600)\n{ask}", timeout=1)
    assert (report.cause, report.culprits, report.site.line) == ("blocked", [1], 2)


@pytest.mark.cluster(2)
@pytest.mark.spoils_cluster
def test_one_cache_folder_on_cpus_is_not_blamed_for_being_several_and_the_advice_works(ranks, tmp_path):
    twice = "for _ in range(2):\n    float(step(x))\n    jax.clear_caches()"
    ranks.healthy(f"""
from jax.experimental.compilation_cache.compilation_cache import reset_cache
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
reset_cache()
step = jax.jit(lambda x: (x * 7).sum())
""")
    report = ranks.run(twice)
    if JAX_VERSION >= [0, 12]:
        assert (report.cause, "JAX_ENABLE_COMPILATION_CACHE=false" in str(report)) == ("program", True)
    assert "one jax_compilation_cache_dir" not in str(report)
    ranks.healthy(f"jax.config.update('jax_enable_compilation_cache', False)\nreset_cache()\n{twice}")


# As on GPUs, where rank 1 has deserialised what the others compile, and so has no lowered program.
BESIDE_A_COPY = """
import contextlib
from unittest import mock
from allranks.rank.probes.jax import agreement
with contextlib.ExitStack() as stack:
    stack.enter_context(mock.patch.object(agreement, "GPU_PLATFORMS", ("cpu",)))
    if rank == 1:
        stack.enter_context(mock.patch.object(agreement.lowered, "program_lines", lambda executable: []))
    step = jax.jit(lambda x, scale: {result})
    for _ in range(3):
        float(step(x, np.float32({scale})))
"""


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.cluster(3)
def test_a_deserialised_executable_fits_the_one_that_its_peers_compiled(ranks, guard):
    source = BESIDE_A_COPY.format(result="(x * scale).sum()", scale=2)
    assert ranks.healthy(source, guard=guard, timeout=10).notes == []


@pytest.mark.parametrize(
    ("result", "scale", "cause", "culprit"),
    [
        ("x.max() * scale if rank == 1 else x.sum() * scale", 2, "mismatch", 1),
        ("(x * scale * (2 + (rank == 2))).sum()", 2, "program", 2),
        ("(x * scale).sum()", "2 + (rank == 1)", "values", 1),
    ],
)
@pytest.mark.cluster(3)
def test_beside_a_deserialised_executable_the_guard_still_stops_what_differs(ranks, result, scale, cause, culprit):
    report = ranks.run(BESIDE_A_COPY.format(result=result, scale=scale), timeout=10)
    assert (report.cause, report.culprits) == (cause, [culprit])
    assert "stopped before launch" in str(report)
