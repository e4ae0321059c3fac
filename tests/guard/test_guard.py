"""The ranks survive a mistake, and correct programs run under the guard."""

import os
import re
import signal

import pytest

import allranks
from allranks import AllranksError
from allranks.cluster import status
from allranks.report import evidence_of
from allranks.views.model import Model
from allranks.views.text import notice_text
from tests.ranks import CASES_BY_NAME, JAX_VERSION, eventually, interrupt_when, sample

pytestmark = pytest.mark.cluster(3)

WARN_SOON = {"XLA_FLAGS": "--xla_cpu_collective_call_warn_stuck_timeout_seconds=1"}
HEAVY = "heavy = jax.jit(lambda x: jnp.sin(x).sum()); big = spread(np.ones(400_000)); heavy(big).block_until_ready()\n"


def test_a_refusal_spares_donated_buffers_and_passes_except_exception(ranks):
    report = ranks.run("""
step = jax.jit(lambda x: x + x.sum(), donate_argnums=0)
swallowed = False
if rank == 0:
    try:
        x = step(x)
    except Exception:
        swallowed = True
""")
    assert (report.cause, report.culprits) == ("absent", [0])
    assert "It was stopped before launch: all ranks and their variables are intact." in str(report)
    assert ranks.pull("swallowed") is False
    ranks.healthy("x = step(x)")
    assert ranks.pull("x").tolist() == [13, 13, 14, 14, 15, 15]


def test_a_collective_under_ranks_is_absent_and_the_next_cell_works(ranks):
    report = ranks.run("x.sum()", ranks="0-1")
    assert (report.cause, report.culprits) == ("absent", [2])
    ranks.healthy("assert x.sum() == 12")


@pytest.mark.parametrize(
    ("release", "wait"),
    [
        ("client.wait_at_barrier('after launch', 60_000)", "client.wait_at_barrier('after launch', 60_000)"),
        ("client.key_value_set('launched', 'yes')", "client.blocking_key_value_get('launched', 60_000)"),
    ],
)
def test_a_rank_may_launch_first_and_only_then_release_its_peers(ranks, release, wait):
    report = ranks.healthy(f"{HEAVY}if rank: {wait}\ntotal = heavy(big)\nif not rank: {release}\ntotal = float(total)")
    assert ranks.pull("total") == pytest.approx(1_200_000 * 0.841471, rel=1e-3)
    assert "The guard let rank 0 into all-reduce f32[]" in report.notes[0]


def test_launches_from_several_threads_run(ranks):
    ranks.healthy("""
from concurrent.futures import ThreadPoolExecutor
totals = []
for function in (jnp.sum, jnp.max, jnp.sum):
    with ThreadPoolExecutor(1) as thread:
        totals.append(thread.submit(lambda: float(function(x))).result())
    totals.append(float(x.min()))
""")
    assert ranks.pull("totals") == [12, 1, 3, 1, 12, 1]


def test_a_barriers_own_timeout_still_fires(ranks, tmp_path):
    ranks.healthy(f"""
gave_up = {str(tmp_path / "gave up")!r}
while rank and not os.path.exists(gave_up):
    time.sleep(0.05)
try:
    client.wait_at_barrier('brief', 200)
except jax.errors.JaxRuntimeError as error:
    timed_out = 'DEADLINE_EXCEEDED' in str(error)
    open(gave_up, 'w').close()
""")
    assert ranks.pull("timed_out") is True


def test_interrupt_shows_the_verdict_so_far_and_frees_everyone(ranks):
    ranks.submit("x.sum()\nif rank == 1:\n    time.sleep(600)\nx.sum()")
    look, number = ranks.session.look, ranks.session.number
    report = interrupt_when(ranks, lambda: any(w.seconds > 1.2 and w.frame.line == 4 for w in look(number)[1].waiting))
    assert (report.cause, report.culprits, report.site.line) == ("blocked", [1], 3)
    ranks.healthy("assert x.sum() == 12")


@pytest.mark.slow
def test_a_rank_that_outlasts_its_peers_is_named_in_the_notice_and_at_an_interrupt(ranks):
    ranks.submit("x.sum()\nif rank == 1:\n    time.sleep(600)")
    look, number = ranks.session.look, ranks.session.number
    notice = r"rank 1 has not ended yet \(.*sleep"
    report = interrupt_when(ranks, lambda: re.search(notice, notice_text(look(number)[1])))
    assert report.summary.startswith("interrupted")
    assert re.fullmatch(r"Rank 1 was still at cell\[\d+\]:3  time.sleep\(600\)", report.notes[0])
    assert report.notes[1] == "Ranks 0,2 had ended."


@pytest.mark.parametrize("body", sample(["time.sleep(0.1)", "float(x.max())"], "float(x.max())"))
@pytest.mark.slow
def test_recover_frees_a_rank_that_swallows_its_interrupt(ranks, body):
    source = f"while rank == 1:\n    try:\n        {body}\n    except:\n        pass\nx.sum()"
    assert ranks.run(source, timeout=2).findings
    assert "Rank 1 is still stuck" in ranks.session.trouble()
    assert ranks.session.recover().startswith("The ranks are free")
    ranks.healthy("import sys\nassert x.sum() == 12 and sys.gettrace() is None")


def test_interrupting_a_tight_loop_never_leaves_one_rank_inside(ranks):
    for _ in range(4):
        ranks.submit("while True: float(x.sum())")
        report = interrupt_when(ranks, lambda: ranks.session.look_afresh(ranks.session.number)[1].collectives > 20)
        assert (report.cause, ranks.session.trouble()) == ("none", "")


def test_an_interrupt_that_comes_while_a_rank_sends_its_reply_is_ignored(ranks):
    ranks.healthy("""
import sys
def strike(frame, event, arg):
    if event == "return" and frame.f_code.co_name == "run_cell":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
sys.setprofile(strike)
""")
    ranks.healthy("assert x.sum() == 12")


def test_recover_frees_stuck_ranks_and_says_what_was_lost(ranks):
    ranks.healthy(
        HEAVY
        + """
import dataclasses
@dataclasses.dataclass
class State:
    params: dict
state, key, note = State({"w": x * 2}), jax.random.key(3), "kept"
total = jax.jit(jax.shard_map(lambda v: jax.lax.psum(v.sum(), "data"), mesh=mesh, in_specs=P("data"), out_specs=P()))
gather = jax.jit(lambda v: v, out_shardings=whole)
total(x), gather(x)
draw = float(jax.random.uniform(key))
"""
    )
    report = ranks.run("jax.set_mesh(mesh)\nif rank == 0: cut_off = heavy(big)", guard=False)
    assert (report.cause, report.culprits) == ("absent", [0])
    with pytest.raises(AllranksError, match="Rank 0 is still stuck: run `%ranks recover`"):
        ranks.run("pass")
    assert "Lost on rank 0: cut_off, since its computation was cut off." in ranks.session.recover()
    ranks.healthy("""
assert x.sum() == 12 and jax.sharding.get_abstract_mesh().axis_names == ("data",)
jax.set_mesh(None)
assert note == "kept" and float(jax.random.uniform(key)) == draw
assert total(state.params["w"]) == 24 and gather(x).tolist() == [1, 1, 2, 2, 3, 3]
""")


@pytest.mark.slow
def test_a_program_without_source_lines_runs_after_a_refusal_and_after_each_recovery(ranks):
    gather = "multihost_utils.process_allgather(np.ones(1))"
    ranks.healthy(f"{gather}, {gather}")
    for rank, guard in enumerate([True, False, False]):
        assert ranks.run(f"if rank == {rank}: {gather}", guard=guard).cause == "absent"
        ranks.session.recover()
        ranks.healthy(f"assert {gather}.sum() == 3 and jax.sharding.get_abstract_mesh().empty", timeout=20)


@pytest.mark.slow
def test_recover_frees_a_rank_that_waits_inside_the_dispatch_of_a_known_function(ranks):
    source = "step = jax.jit(lambda x: x - x.mean(0))\nx = step(x)\nif rank == 0: time.sleep(600)\nfloat(step(x).sum())"
    assert ranks.run(source, guard=False, timeout=2).cause == "blocked"
    assert ranks.session.recover().startswith("The ranks are free")
    ranks.healthy("float(step(x).sum())")


@pytest.mark.slow
def test_a_function_runs_after_ranks_compiled_it_for_different_shapes(ranks):
    ranks.healthy("f = jax.jit(lambda x: x.sum(0)); uneven, even = (spread(np.ones((1, n))) for n in (1 + rank, 2))")
    assert ranks.run("f(uneven)").cause == "mismatch"
    ranks.healthy("assert f(even).tolist() == [3, 3]")


@pytest.mark.slow
def test_a_function_runs_after_ranks_were_stopped_while_compiling_it_for_different_shapes(ranks):
    ranks.healthy("""
f, uneven = jax.jit(lambda x: x.prod()), spread(np.ones(1 + rank))
def interrupt_once(event, *args, pending=[KeyboardInterrupt], **details):
    if pending and event.endswith("backend_compile_duration"):
        raise pending.pop()
jax.monitoring.register_event_duration_secs_listener(interrupt_once)
""")
    assert ranks.run("f(uneven)").cause == "error"
    ranks.healthy("jax._src.monitoring._event_duration_secs_listeners.remove(interrupt_once)\nassert f(x) == 36")


@pytest.mark.skipif(JAX_VERSION < [0, 10], reason="--deep needs jax 0.10")
@pytest.mark.slow
def test_deep_names_the_collective_and_iteration_of_a_loop_that_one_rank_repeats(ranks):
    case = CASES_BY_NAME["while_loop_local_trip_count"]
    report = ranks.run(case.source, deep=True, timeout=2)
    assert (report.cause, report.culprits, report.site.line) == ("runtime", [2], 18)
    assert "Ruled out: ranks 0-2 all entered, at the same position, with the same program." in str(report)
    assert "Device 2 (on rank 2): inside all-reduce f32[2]" in str(report)
    assert "devices 0-1 never reached the all-reduce f32[2] in iteration 4" in report.summary


@pytest.mark.spoils_cluster
@pytest.mark.exhaustive
def test_a_rank_that_holds_the_gil_is_blocked_and_its_stack_is_read(ranks):
    report = ranks.run("import ctypes; x.sum()\nif rank == 2:\n    ctypes.PyDLL(None).sleep(60)\nx.sum()", timeout=2)
    assert (report.cause, report.culprits, report.site.line) == ("blocked", [2], 3)
    assert "Stack of rank 2" in str(report)


@pytest.mark.exhaustive
def test_no_timer_ends_a_rank_that_holds_the_gil_for_a_minute(ranks):
    ranks.healthy("import ctypes\nif rank == 2: ctypes.PyDLL(None).sleep(65)\nassert x.sum() == 12", timeout=None)


@pytest.mark.exhaustive
def test_a_stopped_rank_is_runtime_and_goes_on_when_continued(ranks):
    report = ranks.run("x.sum()\nif rank == 1: os.kill(os.getpid(), signal.SIGSTOP)\nx.sum()", timeout=2)
    assert (report.cause, report.culprits) == ("runtime", [1])
    assert status.status(ranks.session).rows[1][-1] == "frozen or unreachable"
    os.kill(ranks.session.ranks.surveys[1].pid, signal.SIGCONT)
    eventually(lambda: not ranks.session.trouble())
    ranks.healthy("assert x.sum() == 12")


@pytest.mark.spoils_cluster
def test_after_rank_0_segfaults_the_others_variables_can_be_read(ranks, tmp_path):
    report = ranks.run("import ctypes\nmine = 10 * rank\nif rank == 0:\n    ctypes.string_at(0)\nx.sum()")
    assert (report.cause, report.culprits, report.site.line) == ("crash", [0], 4)
    assert report.summary == "rank 0 died: killed by SIGSEGV"
    assert ranks.pull("mine") == {1: 10, 2: 20}
    with pytest.raises(AllranksError, match="on ranks that cannot answer"):
        ranks.pull("x")
    with pytest.raises(AllranksError, match=r"Cannot recover.*%ranks restart"):
        ranks.session.recover()
    ranks.healthy("mine += 1", ranks=[1, 2])
    assert allranks.load(ranks.session.save(tmp_path)).summary == report.summary


@pytest.mark.skipif(JAX_VERSION < [0, 10], reason="--deep needs jax 0.10")
@pytest.mark.cluster(1, devices=4, setup="")
@pytest.mark.spoils_cluster
@pytest.mark.exhaustive
def test_deep_names_the_device_that_never_arrives(ranks):
    case = CASES_BY_NAME["one_device_never_reaches_pmean"]
    report = ranks.run(case.source, deep=True, timeout=2.5)
    case.check(report)
    assert "device 3 never reached the all-reduce" in report.summary
    assert report.summary.startswith("rank 0 entered train,")
    assert [row.label for row in Model(*evidence_of(report)).timeline.rows if row.culprit] == ["device 3"]


# Under jax.distributed, local devices meet through gloo, which gives no warning.
@pytest.mark.cluster(1, "mpi", devices=4, env=WARN_SOON, setup="")
@pytest.mark.spoils_cluster
@pytest.mark.exhaustive
def test_a_runtime_verdict_quotes_the_warning_that_xla_wrote(ranks):
    report = ranks.run(CASES_BY_NAME["one_device_never_reaches_pmean"].source, timeout=3)
    assert re.search("Rank 0 wrote: .*may be stuck", str(report))


def test_the_guard_lets_in_programs_that_differ_only_in_what_the_compiler_chose(ranks):
    source = """
from unittest import mock
from allranks.rank.probes.jax import agreement
from allranks.rank.probes.jax.private import executables
# As on GPUs, where each rank's tuning may leave other instructions.
real = executables.Executable.canonical_lines
tuned = lambda self: real(self) + [f"algorithm {{rank}}"] * (self.owner is not None)
with mock.patch.object(agreement, "GPU_PLATFORMS", ("cpu",)):
    with mock.patch.object(executables.Executable, "canonical_lines", tuned):
        jax.jit(lambda x: (x * {factor}).sum())(x).block_until_ready()
"""
    [note] = ranks.healthy(source.format(factor="2")).notes
    assert "to different instructions" in note
    report = ranks.run(source.format(factor="(2 + (rank == 1))"))
    assert (report.cause, report.culprits) == ("program", [1])
    assert "a constant differs" in report.summary
