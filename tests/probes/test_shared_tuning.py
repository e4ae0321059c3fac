"""Compilations that wait for each other, as on GPUs, through the stand-in of `shared_tuning.py`."""

from pathlib import Path

import pytest

from allranks import AllranksError
from tests.ranks import CASES, CASES_BY_NAME, JAX_SETUP, JAX_VERSION, words
from tests.ranks import allranks as command

ROOT = Path(__file__).parents[2]
STAND_IN = f"""
import sys
if "tests.probes.shared_tuning" not in sys.modules:
    sys.path.append({str(ROOT)!r})
    __import__("tests.probes.shared_tuning").probes.shared_tuning.install()
from tests.probes import shared_tuning
"""
HEADLINE = ["rank0_prints_sharded_norm", "padded_to_local_max_length"]
HEALTHY = [case for case in CASES if (case.plain, case.cause, case.runtime) == ("ok", "none", "jax")]
# The stand-in stays for good, so it needs ranks of its own.
OWN_RANKS = {"PYTHONPATH": str(ROOT)}

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, env=OWN_RANKS, setup=STAND_IN + JAX_SETUP)]


def names_compiled(ranks, *, together):
    return ranks.pull(f"[name for name, shared, _ in shared_tuning.compiled if shared == {together}]")


@pytest.mark.parametrize("name", [*HEADLINE, "host_value_baked_into_program"])
def test_a_lone_or_differing_compilation_gets_its_cpu_verdict_without_a_timeout(ranks, name):
    case = CASES_BY_NAME[name]
    report = ranks.run(case.source, timeout=None)
    case.check(report)
    assert "stopped before launch" in str(report)
    assert case.advice in str(report)
    assert "tune" not in words(ranks.healthy(case.fixed_source))


def test_a_compilation_with_nothing_to_tune_goes_through_alone_and_is_noted(ranks):
    report = ranks.healthy("if rank == 0: y = jnp.negative(x)\nfloat(x.sum())")
    [note] = report.notes
    assert note.startswith("Rank 0 compiled negative at cell[")
    assert "ranks 1-2 are part of but did not compile" in note


def test_a_rank_that_compiles_ahead_of_slow_peers_is_not_disturbed(ranks):
    source = "def ahead(a): return (a * 3).sum()\nif rank: time.sleep(1.5)\nfloat(jax.jit(ahead)(x))"
    assert ranks.healthy(source).notes == []
    assert "jit_ahead" not in str(names_compiled(ranks, together=False))


def test_a_rank_that_compiles_ahead_of_a_launch_ends_up_with_the_program_of_its_peers(ranks):
    ranks.healthy("x.sum()\ndef early(a): return (a * 5).sum()\nlowered = jax.jit(early).lower(x)")
    source = "if rank == 0: g = lowered.compile()\nx.sum()\nif rank: g = lowered.compile()\n"
    assert ranks.healthy(source + "assert [float(g(x)) for _ in range(3)] == [60] * 3").notes == []
    assert "jit_early" in names_compiled(ranks, together=False)[0]
    launched = "g._executable.unsafe_call.xla_executable"
    assert ranks.pull(f"[shared for _, shared, each in shared_tuning.compiled if each is {launched}]") == [True]


def test_an_error_on_a_peer_frees_a_rank_that_waits_in_the_compiler(ranks):
    report = ranks.run("if rank == 1: 1 / 0\n(x * 7).prod()", timeout=None)
    assert (report.cause, report.culprits, ranks.session.trouble()) == ("error", [1], "")


def test_without_the_guard_the_timeout_names_the_lone_compilation_and_the_rank_survives(ranks):
    report = ranks.run("def lone(a): return (a * 11).sum()\nif rank == 2: jax.jit(lone)(x)", guard=False, timeout=1)
    assert (report.cause, report.culprits, report.site.line) == ("compile", [2], 2)
    assert report.summary == "rank 2 compiles lone, and ranks 0-1 do not"
    ranks.healthy("x.sum()")


def test_a_rank_replays_a_nan_without_its_peers(ranks):
    report = ranks.run("y = jax.jit(lambda a: jnp.log(a * 19 - 20))(x)", nans=True, timeout=None)
    assert (report.cause, report.culprits) == ("nan", [0])
    assert "log" in report.summary


def test_the_prompt_compiles_without_its_peers(ranks):
    ranks.run("1 / 0")
    with pytest.raises(AllranksError, match="needs a collective"):
        ranks.pull("(x * 13).sum() if rank == 0 else 1 / 0")


def sampled(case):
    marks = [pytest.mark.cluster(case.ranks, devices=case.devices, env=OWN_RANKS, setup=STAND_IN)]
    if case.needs or case.ranks != 3 or case.name == "healthy_roll_call_times_out":
        marks.append(pytest.mark.exhaustive)
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [sampled(case) for case in HEALTHY])
def test_healthy_cases_stay_silent_and_compile_as_they_would(ranks, case, tmp_path):
    ranks.healthy(f"import os; os.chdir({str(tmp_path)!r}); shared_tuning.compiled.clear()")
    assert "tune" not in words(ranks.healthy(case.checked_source, timeout=case.timeout))
    assert names_compiled(ranks, together=False) == []


@pytest.mark.exhaustive
@pytest.mark.cluster(3, env=OWN_RANKS | {"UNTOLD": "1"}, setup=STAND_IN.replace("install()", "install(False)"))
@pytest.mark.spoils_cluster
@pytest.mark.parametrize("name", HEADLINE)
def test_the_stand_in_hangs_a_rank_of_which_allranks_does_not_know_that_it_shares(ranks, name):
    report = ranks.run(CASES_BY_NAME[name].source, timeout=4)
    assert (report.cause, "still stuck" in str(report)) == ("compile", True)


CACHED_JOB = f"""{STAND_IN}
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_compilation_cache_dir", f"{{sys.argv[1]}}/host-{{jax.process_index()}}")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = jax.make_array_from_process_local_data(NamedSharding(Mesh(np.array(jax.devices()), "i"), P("i")), np.ones(2))
def step(a): return (a * 3).sum()
print(float(jax.jit(step)(x)))
"""


@pytest.mark.exhaustive
def test_a_cache_that_only_some_ranks_hit_is_named(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(CACHED_JOB)
    first, guarded = (command("run", script, "--", tmp_path) for _ in range(2))
    assert (first.returncode, "note" in first.stdout) == (0, False), first.stdout
    if JAX_VERSION >= [0, 12]:  # where gloo cannot pair the two either
        assert "only rank 0 took step from the persistent cache  (program" in guarded.stdout
    else:
        assert "note: Rank 1 compiled step at job.py:14, which rank 0 took from the persistent cache" in guarded.stdout
    hung = command("run", script, "--no-guard", "--timeout", 3, "--", tmp_path)
    assert "rank 1 compiles step, which rank 0 took from the persistent cache  (compile)" in hung.stdout
    assert "JAX_ENABLE_COMPILATION_CACHE=false" in hung.stdout
