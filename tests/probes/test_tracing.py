"""Every way to launch a collective is seen once, at the user's line, on both dispatch paths."""

import pytest

from allranks.report import evidence_of
from allranks.trace.records import Flag, State
from tests.ranks import JAX_VERSION, sample

FAST = pytest.param("fast", marks=pytest.mark.cluster(2))
PYTHON = pytest.param("python", marks=[pytest.mark.cluster(2, env={"ALLRANKS_DISPATCH": "python"}), pytest.mark.slow])

WAYS = {
    "jit": ("f = jax.jit(lambda x: x.sum())", "f(x)", "all-reduce f32[]"),
    "ahead of time": ("f = jax.jit(lambda x: x.max()).lower(x).compile()", "f(x)", "all-reduce f32[] max"),
    "uncommitted argument": ("f = jax.jit(lambda x, s: x.sum() * s); s = jnp.ones(())", "f(x, s)", "all-reduce f32[]"),
    "python argument": ("f = jax.jit(lambda x, s: x.sum() * s)", "f(x, 2.0)", "all-reduce f32[]"),
    "no argument": (
        "f = jax.jit(lambda: jax.shard_map(lambda: jax.lax.psum(jax.lax.axis_index('data'), 'data'),"
        " mesh=mesh, in_specs=(), out_specs=P())())",
        "f()",
        "all-reduce s32[]",
    ),
    "pmap": ("f = jax.pmap(lambda v: jax.lax.psum(v, 'i'), 'i')", "f(np.ones((1, 3), 'f'))", "all-reduce f32[3]"),
    "shard_map": (
        "f = jax.jit(jax.shard_map(lambda v: jax.lax.ppermute(v, 'data', [(0, 1), (1, 0)]),"
        " mesh=mesh, in_specs=P('data'), out_specs=P('data')))",
        "f(x)",
        "collective-permute f32[2]",
    ),
    "eager": ("pass", "x.sum()", "all-reduce f32[]"),
    "grad": ("f = jax.jit(jax.grad(lambda s, x: (s * x).sum()))", "f(1.0, x)", "all-reduce f32[]"),
    "resharding": ("pass", "jax.device_put(x, whole)", "all-gather f32[4]"),
    "multihost_utils": ("pass", "multihost_utils.sync_global_devices('here')", "barrier 'here'"),
    "coordination barrier": ("pass", "client.wait_at_barrier(f'b{step}', 60_000)", "barrier 'b"),
}


@pytest.fixture(params=[FAST, pytest.param("python", marks=[*PYTHON.marks, pytest.mark.exhaustive])])
def dispatch(request):
    return request.param


def calls(report, rank=0):
    cell = evidence_of(report)[0]
    return [call for event in cell.ranks[rank].events if (call := cell.call(rank, event)).kind <= 3]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dispatch", [FAST, PYTHON])
def test_each_launch_is_recorded_once_and_completes(ranks, dispatch, way):
    define, launch, described = WAYS[way]
    seen = calls(ranks.healthy(f"{define}\nfor step in range(4):\n    {launch}"))
    assert [(call.describe()[: len(described)], call.frame.line) for call in seen] == [(described, 3)] * 4
    assert all(0 < call.start <= call.entered <= call.end for call in seen)


def test_the_fast_path_keeps_cpp_dispatch_and_the_other_does_not(ranks, dispatch):
    ranks.healthy(
        "import sys\nf, names = jax.jit(lambda x: x.sum()), set()\nf(x)\n"
        "sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name)); f(x); sys.setprofile(None)"
    )
    assert ranks.pull("'cache_miss' in names") == (dispatch == "python")


def test_tracing_keeps_dispatch_asynchronous_donation_working_and_nothing_alive(ranks, dispatch):
    ranks.healthy("""
import gc, weakref
def soon(condition):  # the thread that sees launches end may hold the last one for a moment
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01), gc.collect()
def check():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda i, x: jnp.sin(x), x) + x.sum(), donate_argnums=0)
    big = slow(spread(np.ones(100_000))).block_until_ready()
    big = slow(big).block_until_ready()
    out = slow(big)
    assert not out.is_ready() and big.is_deleted()
    out.block_until_ready()
    references = [weakref.ref(value) for value in (out, big, slow)]
    del out, big, slow
    soon(lambda: all(reference() is None for reference in references))
jax.clear_caches(); gc.collect()
before = len(jax.devices()[0].client.live_executables())
check()
jax.clear_caches()
soon(lambda: len(jax.devices()[0].client.live_executables()) <= before)
""")


def test_a_program_without_collectives_may_run_on_one_rank_alone(ranks, dispatch):
    assert calls(ranks.healthy("y = jax.jit(lambda x: x * 2)(x)", ranks=[0])) == []


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ("np.ones(3, 'f'), 1", "np.ones(4, 'f'), 1", "argument batch was f32[3] and is now f32[4]"),
        ("np.ones(3, 'f'), 1", "np.ones(3, 'i'), 1", "argument batch was f32[3] and is now s32[3]"),
        ("x, 1", "x, 2", "static argument power was 1 and is now 2"),
        ("x, 1", "y, 1", "argument batch was sharded P('data') over ranks 0-1 and is now replicated over ranks 0-1"),
    ],
)
def test_a_recompile_on_one_rank_names_the_argument_and_what_changed(ranks, dispatch, first, second, reason):
    report = ranks.healthy(
        "y = jax.device_put(x, whole)\ndef step(batch, power): return batch ** power\n"
        f"step = jax.jit(step, static_argnums=1)\nstep({first})\nif rank == 1: step({second})"
    )
    assert report.notes[0] == f"Only rank 1 compiled step again: {reason}."
    assert all("On GPUs that hangs" in note for note in report.notes[1:])


def test_program_shows_the_constant_and_the_option_that_differ(ranks, dispatch):
    report = ranks.run(
        "with jax.numpy_rank_promotion(['allow', 'warn'][rank]): jax.jit(lambda x: x.sum() * (rank + 2.5))(x)"
    )
    assert "a constant differs" in report.summary
    assert "rank 0: f32[] 2.5\n  rank 1: f32[] 3.5" in str(report)
    assert "jax_numpy_rank_promotion is allow on rank 0; warn on rank 1." in str(report)


def test_a_source_location_alone_is_a_finding_only_where_it_hangs(ranks, dispatch):
    report = ranks.run("f = jax.jit(lambda x: x.min())\nif rank: f(x)\nelse: f(x)")
    if JAX_VERSION >= [0, 12]:
        assert "a source location differs" in report.summary
    elif JAX_VERSION >= [0, 9]:
        assert (report.cause, len(report.notes)) == ("none", 1)
    else:
        assert report.cause == "none"


# `slow` takes about a tenth of a second, however fast the machine is.
SLOW = """
def work(w, turns):
    return jax.lax.fori_loop(0, turns, lambda i, w: jnp.sin(w), w) + w.mean()
def seconds(turns):
    began = time.monotonic()
    timed(spread(np.ones(length)), turns).block_until_ready()
    return time.monotonic() - began
timed = jax.jit(work)
seconds(1)
turns = int(multihost_utils.broadcast_one_to_all(np.int32(0.1 * 2000 / seconds(2000))))
slow, donating = jax.jit(lambda w: work(w, turns)), jax.jit(lambda w: work(w, turns), donate_argnums=0)
local = jax.jit(lambda w: w + 1, donate_argnums=0)
w = local(donating(slow(spread(np.ones(length))))).block_until_ready()
"""
# The length of the array, one step of the loop, and whether the guard is on.
LOOPS = {
    "dropped after waiting": (4000, "slow(w).block_until_ready()", True),
    "dropped at once": (4000, "slow(w)", False),
    "donated": (4000, "w = donating(w)", True),
    "small and donated": (400, "w = donating(w)", False),
    "small and donated to a local program": (400, "w = local(slow(w))", True),
    "donated after waiting": (400, "w = local(slow(w).block_until_ready())", False),
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", sample(LOOPS, "small and donated to a local program"))
def test_a_loop_that_outlasts_the_timeout_is_no_hang_whatever_becomes_of_its_results(ranks, dispatch, loop):
    length, step, guard = LOOPS[loop]
    ranks.healthy(f"length = {length}{SLOW}")
    seen = calls(ranks.healthy(f"for _ in range(30): {step}", timeout=2, guard=guard))
    assert [call.state for call in seen] == [State.DONE] * 30
    assert not any(call.flags & Flag.INFERRED for call in seen[5:])


@pytest.mark.exhaustive
def test_launches_from_another_thread_are_seen_to_finish(ranks, dispatch):
    ranks.healthy(f"length = 4000{SLOW}")
    code = "def loop():\n    for _ in range(30): slow(w).block_until_ready()\n"
    seen = calls(
        ranks.healthy(code + "thread = threading.Thread(target=loop); thread.start(); thread.join()", timeout=2)
    )
    assert [(call.state, call.flags & Flag.INFERRED) for call in seen] == [(State.DONE, 0)] * 30


@pytest.mark.parametrize("step", sample(["slow(w)", "w = donating(w)"], "w = donating(w)"))
@pytest.mark.slow
def test_the_launch_that_hangs_stays_open_and_those_before_it_do_not(ranks, dispatch, step):
    ranks.healthy(f"length = 4000{SLOW}")
    report = ranks.run(f"for _ in range(3 if rank else 5): {step}\nif rank: time.sleep(60)", timeout=2, guard=False)
    assert (report.cause, report.culprits) == ("blocked", [1])
    # In jax 0.7, a launch that donates blocks the host, which then never comes to the fifth.
    unfinished = 1 if "donating" in step and JAX_VERSION < [0, 8] else 2
    assert [call.finished for call in calls(report)] == [True] * 3 + [False] * unfinished


def test_a_function_that_is_replaced_keeps_its_docstring_and_signature(ranks, dispatch):
    ranks.healthy("""
import inspect
ours, original = jax.distributed.initialize, jax._src.distributed.initialize
assert ours is not original and ours.__doc__ == original.__doc__
assert (ours.__name__, inspect.signature(ours)) == (original.__name__, inspect.signature(original))
""")


@pytest.mark.cluster(2, devices=2)
@pytest.mark.exhaustive
def test_a_donating_loop_on_several_devices_per_rank_is_no_hang(ranks):
    ranks.healthy(f"length = 4000{SLOW}")
    seen = calls(ranks.healthy("for _ in range(30): w = donating(w)", timeout=2))
    assert [(call.state, call.flags & Flag.INFERRED) for call in seen] == [(State.DONE, 0)] * 30


def test_the_methods_of_the_coordination_client_keep_their_names_and_docstrings(ranks, dispatch):
    name, docstring = ranks.pull("client.wait_at_barrier.__name__, client.wait_at_barrier.__doc__")
    assert name == "wait_at_barrier"
    assert "barrier_id" in docstring


@pytest.mark.cluster(2)
def test_a_barrier_at_a_known_place_is_still_told_by_its_name(ranks):
    report = ranks.run("""
for step in range(20):
    multihost_utils.sync_global_devices("odd" if step % 2 or (rank, step) == (1, 16) else "even")""")
    assert (report.cause, ranks.pull("step")) == ("mismatch", 16), str(report)
    assert "barrier 'odd'" in str(report)
    assert "barrier 'even'" in str(report)
