"""`--nans` on real ranks. Rank 1 holds the only negative number."""

import numpy as np
import pytest

from tests.ranks import sample, words

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3)]

SETUP = "x = spread([1.0, -2.0 if rank == 1 else 2.0])\nfrom jax import lax"


@pytest.fixture
def ranks(ranks):
    ranks.healthy(SETUP)
    return ranks


def launch(body):
    return "@jax.jit\ndef step(x):\n" + "".join(f"    {line}\n" for line in body.split("\n")) + "step(x).ndim"


# The last line but one of each body is at fault.
BODIES = {
    "forward": ("y = jnp.log(x)\nreturn y.mean()", "a NaN arises on rank 1, in log"),
    "no collective": ("y = jnp.sqrt(x)\nreturn 2 * y", "a NaN arises on rank 1, in sqrt"),
    "overflow": ("y = jnp.exp(-100 * x)\nreturn (y / y.sum()).sum()", "an infinity arises on rank 1, in exp"),
    "after a dropped one": (
        "y = jnp.where(x > 1, jnp.log(x - 1.5), -jnp.inf)\nz = jnp.sqrt(x)\nreturn (jnp.exp(y) + z).sum()",
        "in sqrt",
    ),
    "masked everywhere": (
        "y = jnp.where(x[:, None] > 0, jnp.ones(2), -jnp.inf)\nz = y - y.max(1, keepdims=True)\nreturn z.sum()",
        "a NaN arises on rank 1, in sub",
    ),
    "scan": (
        "def body(y, i):\n    return y, jnp.log(jnp.where(i == 3, y, 1.0))\n"
        "return lax.scan(body, x, jnp.arange(5))[1].sum()",
        "pass 3 of the scan",
    ),
    "while": (
        "def body(y):\n    return y[0] + 1, y[1] + 0 * jnp.sqrt(y[1] + 4.5 - 2 * y[0] * (y[1] < 0))\n"
        "return lax.while_loop(lambda y: y[0] < 6, body, (0, x))[1].sum()",
        "pass 2 of the while_loop",
    ),
    "cond": ("odd = lambda y: jnp.log(y)\nreturn lax.cond(x.sum() > 0, odd, jnp.cos, x).sum()", "in log"),
    "shard_map": (
        "body = lambda y: lax.psum(jnp.sqrt(y), 'data')\n"
        "return jax.shard_map(body, mesh=mesh, in_specs=P('data'), out_specs=P())(x)",
        "a NaN arises on rank 1, in sqrt",
    ),
    "scan in shard_map": (
        "body = lambda y: lax.psum(lax.scan(lambda c, a: (c, jnp.log(a)), 0, y)[1], 'data')\n"
        "return jax.shard_map(body, mesh=mesh, in_specs=P('data'), out_specs=P(), check_vma=False)(x)",
        "pass 1 of the scan",
    ),
    "where in the gradient": (
        "f = lambda y: jnp.where(y > 0, jnp.sqrt(y), 0).sum()\nreturn jax.grad(f)(x).sum()",
        "in sqrt, in the gradient",
    ),
    "forward under grad": (
        "f = lambda y: (jnp.sqrt(y) ** 2).sum()\nreturn jax.grad(jax.checkpoint(f))(x).sum()",
        r"in sqrt (nan",
    ),
    "custom_vjp": (
        "f = jax.custom_vjp(lambda y: y)\nf.defvjp(lambda y: (y, y), lambda y, g: (g * jnp.log(y),))\n"
        "total = lambda y: f(y).sum()\nreturn jax.grad(total)(x).sum()",
        "in log, in the gradient",
    ),
}


@pytest.mark.parametrize(
    "name", sample(BODIES, "forward", "after a dropped one", "while", "scan in shard_map", "custom_vjp")
)
def test_the_operation_its_line_and_its_rank_are_named(ranks, name):
    body, expected = BODIES[name]
    report = ranks.run(launch(body), nans=True)
    assert (report.cause, report.culprits) == ("nan", [1]), str(report)
    assert report.site.line == body.count("\n") + 2
    assert expected in words(report)
    assert not ranks.session.trouble()


@pytest.mark.parametrize("guard", [True, False])
def test_the_ranks_stop_in_step_and_keep_their_donated_inputs(ranks, guard):
    source = """
update = jax.jit(lambda w, shift: w + 0 * jnp.log(w + shift).mean(), donate_argnums=0)
w = x + 0
for step in range(5):
    w = update(w, 4.5 - step)
"""
    report = ranks.run(source, nans=True, guard=guard)
    assert "launch 4 of" in words(report)
    assert ranks.pull("step, w.is_deleted()") == (3, False)
    np.testing.assert_array_equal(ranks.pull("nan_inputs[0]"), [2.5, 3.5, 2.5, -0.5, 2.5, 3.5])
    ranks.healthy("assert float(w.sum()) == 5\nupdate(w, 9.0)\nassert w.is_deleted()")


def test_an_argument_that_brings_it_in_is_named(ranks):
    source = "data = {'y': spread([np.nan if rank == 2 else 1.0])}\njax.jit(lambda batch: batch['y'].sum())(data).ndim"
    report = ranks.run(source, nans=True)
    assert (report.cause, report.culprits) == ("nan", [2]), str(report)
    assert "batch['y'] brings a NaN" in report.summary


@pytest.mark.parametrize(
    "source",
    [
        "mask = jax.jit(lambda x: jnp.where(x > 0, x, -jnp.inf))\nfor _ in range(3): jax.nn.softmax(mask(x) * 2)",
        "history = jnp.full(3, jnp.nan)\nfor i in range(3): history = history.at[i].set(float(x.sum()))",
        "jnp.nanmean(jnp.asarray(np.array([1.0, np.nan]))).ndim",
        "jax.jit(lambda x: (x * 3e4).astype(jnp.float16) + 0j * x.sum())(abs(x)), x.astype(jnp.bfloat16)",
        "if rank == 0: y = x * 2",
        "with jax.set_mesh(mesh): jax.jit(lambda x: x.sum())(x)",
    ],
)
def test_what_the_program_asks_for_is_innocent(ranks, source):
    ranks.healthy(source, nans=True)


@pytest.mark.exhaustive
def test_weights_that_an_earlier_run_spoiled_are_not_taken_for_missing_data(ranks):
    ranks.healthy("""
train = jax.jit(lambda w, x: w + jnp.log(x).mean())
w = jax.device_put(jnp.ones(3), whole)
spoiled, batch = train(w, x), spread([np.nan])
""")
    report = ranks.run("train(spoiled, abs(x))", nans=True)
    assert "w brings a NaN" in report.summary
    assert "set it up again" in words(report)
    assert "missing values" not in words(report)
    assert "missing values" in words(ranks.run("train(w, batch)", nans=True))
    report = ranks.run("w = jax.device_put(jnp.ones(3), whole)\ntrain(w, x)", nans=True)
    assert report.summary == "a NaN arises on rank 1, in log"


def test_what_a_function_of_jaxs_masks_outside_jit_is_innocent(ranks):
    source = """
from jax.scipy import special, stats
zeros = jnp.zeros(2)
for _ in range(2):
    assert special.xlogy(0.0, 0.0) == special.xlog1py(0.0, -1.0) == special.entr(0.0) == 0
    special.rel_entr(zeros, zeros), special.kl_div(zeros, zeros), special.xlogy(0 * x, x).sum()
    stats.gamma.logpdf(-1.0, 2.0), stats.poisson.logpmf(0, 0.0), stats.beta.logpdf(2.0, 2.0, 2.0)
    jax.nn.softmax(zeros, where=zeros > 0), jax.nn.softmax(x, where=x > 9)
    jax.vmap(special.xlogy)(zeros, zeros), jax.grad(special.xlogy, 1)(0.0, 1.0)
import sys
assert sys.getprofile() is None
"""
    assert ranks.healthy(source, nans=True).notes == []


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("special.xlogy(abs(x), x)", "a NaN arises on rank 1, in log within xlogy"),
        ("jax.vmap(special.xlogy)(jnp.ones(1), jnp.full(1, 1.0 - 2 * (rank == 1)))", "a NaN arises on rank 1, in log"),
        ("special.xlogy(1.0, float(rank != 1))", "an infinity arises on rank 1, in log within xlogy"),
        ("jnp.where(x > 0, jnp.log(x), 0)", "a NaN arises on rank 1, in log"),
        ("jax.grad(jnp.linalg.norm)(jnp.full(2, float(rank != 1)))", "arises on rank 1, in div"),
    ],
)
def test_what_such_a_function_returns_is_judged(ranks, call, expected):
    report = ranks.run(f"from jax.scipy import special\n{call}\nwent_on = rank", nans=True)
    assert (report.cause, report.culprits, report.site.line) == ("nan", [1], 2), str(report)
    assert expected in report.summary


@pytest.mark.parametrize(
    "source",
    [
        "def update(r): r[...] = jnp.log(r[...])\njax.jit(update)(r)",
        "def update(): r[...] += jnp.log(r[...] + 0 * r[...].sum())\njax.jit(update)()",
        "def update(y): t = jax.new_ref(y); t[...] = jnp.log(t[...]); return t[...]\njax.jit(update)(x)",
    ],
)
def test_a_nan_that_is_written_to_a_ref_is_found_at_that_launch(ranks, source):
    ranks.healthy("r = jax.new_ref(x)")
    report = ranks.run(source, nans=True)
    assert (report.summary, report.site.line) == ("a NaN arises on rank 1, in log", 1), str(report)
    assert ranks.pull("nan_inputs[0].addressable_data(0).tolist() if rank == 1 else None")[1] == [1, -2]


def test_a_ref_may_be_filled_with_nans_on_purpose(ranks):
    source = "r = jax.new_ref(jnp.full(3, jnp.nan))\nfor i in range(2): r[i] = 1.0\nr[0] = jnp.nan\njnp.nanmean(r[...])"
    ranks.healthy(source, nans=True)


def test_parameters_that_were_replicated_by_device_put_are_checked_like_any_other(ranks):
    ranks.healthy("w = jax.device_put(jnp.ones(3), whole)\ntrain = jax.jit(lambda w, x: w * jnp.log(x).mean())")
    assert ranks.healthy("train(w, abs(x))", nans=True).notes == []
    assert ranks.run("train(w, x)", nans=True).summary == "a NaN arises on rank 1, in log"
    report = ranks.run("if rank == 1: w = jax.make_array_from_process_local_data(whole, np.zeros(3, 'f'))")
    assert (report.cause, report.culprits) == ("values", [1]), str(report)


def test_a_nan_that_the_replay_cannot_reach_names_the_launch(ranks):
    source = """
from jax.experimental import io_callback
read = lambda: io_callback(lambda: np.float32("nan" if rank == 1 else 1), jnp.float32(0))
jax.jit(lambda: read() + 1)().ndim
"""
    report = ranks.run(source, nans=True)
    assert (report.cause, report.site.line) == ("nan", 4), str(report)
    assert "io_callback acts on the world outside" in words(report)
    assert "may be a mask" in ranks.healthy(source.replace("nan", "-inf"), nans=True).notes[0]


def test_one_that_does_not_come_again_says_so(ranks):
    source = """
answers = iter([np.nan, 1.0])
jax.jit(lambda: jax.pure_callback(lambda: np.float32(next(answers)), jnp.float32(0)))().ndim
"""
    assert "could not reproduce" in words(ranks.run(source, nans=True))


def test_a_function_that_was_compiled_ahead_of_time_is_said_to_be_unchecked(ranks):
    report = ranks.healthy("jax.jit(jnp.log).lower(x).compile()(x).ndim", nans=True)
    assert "--nans does not see the results of log" in report.notes[0]


def test_a_later_cell_without_the_flag_is_not_checked(ranks):
    assert ranks.run("f = jax.jit(lambda x: jnp.log(x).sum())\nf(x).ndim", nans=True).cause == "nan"
    ranks.healthy("assert np.isnan(f(x))")
    assert ranks.run("f(x).ndim", nans=True).cause == "nan"


def test_a_call_that_jax_dispatches_from_its_cache_is_checked_whatever_options_were_set(ranks):
    source = """
f = jax.jit(lambda x, *, scale: {"y": jnp.log(x * scale)})
for scale in (abs(x) / x, abs(x) / x, abs(x) / x, abs(x)):
    with jax.debug_nans(False): pass
    f(x, scale=scale)
"""
    report = ranks.run(source, nans=True)
    assert (report.cause, report.culprits) == ("nan", [1]), str(report)
    assert "launch 4 of" in words(report)


def test_under_pmap_the_line_is_that_of_the_mapped_function(ranks):
    source = "f = lambda y: lax.psum(jnp.log(y), 'i')\njax.pmap(f, 'i')(np.array([1.0 - 2 * (rank == 2)])).ndim"
    report = ranks.run(source, nans=True)
    assert (report.summary, report.site.line) == ("a NaN arises on rank 2, in log", 1)


def test_a_function_of_jaxs_is_placed_at_this_call_and_not_at_its_first(ranks):
    source = "jax.jit(lambda y: jax.nn.standardize(y, epsilon=0.0))(x)\n"
    source += "jax.jit(lambda y: jax.nn.standardize(y - y, epsilon=0.0))(x).ndim"
    assert ranks.run(source, nans=True).site.line == 2


@pytest.mark.cluster(1)
@pytest.mark.exhaustive
def test_it_works_on_one_rank(ranks):
    report = ranks.run("f = jax.jit(lambda y: jnp.var(y, ddof=1))\nf(jnp.ones(1)).ndim", nans=True)
    assert (report.cause, report.culprits, report.site.line) == ("nan", [0], 1), str(report)


@pytest.mark.cluster(3, "mpi")
def test_under_mpi4jax_the_rank_that_sent_it_is_named(pool):
    source = """import jax, jax.numpy as jnp, mpi4jax
step = jax.jit(lambda y: mpi4jax.allreduce(jnp.log(y), MPI.SUM, comm=comm))
step(jnp.full(2, -1.0 if rank == 2 else 1.0)).ndim"""
    report = pool.get(3, "mpi").run(source, nans=True)
    assert (report.cause, report.culprits, report.site.line) == ("nan", [2], 2), str(report)
