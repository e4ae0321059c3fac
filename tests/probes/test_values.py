"""Values that a launch takes for equal on all ranks."""

import pytest

from allranks.report import evidence_of
from tests.ranks import words

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3)]

SETUP = """
everywhere = lambda data: jax.make_array_from_process_local_data(whole, np.asarray(data, np.float32))
scale = jax.jit(lambda x, factor: (x * factor).sum())
train = jax.jit(lambda params, x: jax.tree.map(lambda w: w - x.mean(), params), donate_argnums=0)
model = lambda odd=0: {"bias": everywhere(np.zeros(64)), "kernel": everywhere(np.arange(4096) + odd)}
"""


@pytest.fixture
def ranks(ranks):
    ranks.healthy(SETUP)
    return ranks


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("make", ["float", "np.float32", "jnp.float32", "everywhere"])
def test_a_scalar_is_named_at_the_first_launch_at_which_it_differs(ranks, make, guard):
    loop = f"for step in range(9):\n    scale(x, {make}(0.5 if rank == 1 and step > 4 else 0.25)).block_until_ready()"
    report = ranks.run(loop, guard=guard)
    assert (report.cause, report.culprits, report.site.line) == ("values", [1], 2), str(report)
    for expected in ("rank 1 factor = 0.5", "ranks 0,2 factor = 0.25", "launch 6 of scale, and the first"):
        assert expected in words(report)


def test_a_donated_count_is_compared_without_a_fetch_where_the_device_is_an_accelerator(ranks):
    source = """
from unittest import mock
from allranks.rank.probes.jax.programs import Program
count = jax.jit(lambda step, x, limit: (step + 1, (x * limit).sum()), donate_argnums=0)
def main(step, limit):
    for number in range(9):
        if number == 5:
            step = everywhere(5 + (rank == 1))
        step, _ = jax.block_until_ready(count(step, x, limit))
with mock.patch.object(Program, "over_gloo", property(lambda _: False, lambda *_: None)):
    with mock.patch("allranks.rank.probes.jax.values.checks.fetch", return_value=[]):
        main(everywhere(0), everywhere(7))
"""
    report = ranks.run(source, guard=False)
    assert (report.cause, report.culprits) == ("values", [1]), str(report)
    for expected in ("rank 1 step = 6.0", "ranks 0,2 step = 5.0", "launch 6 of count, and the first"):
        assert expected in words(report)


def test_the_guard_refuses_the_launch_and_the_verdict_says_which_elements_differ(ranks):
    source = "params = model((np.arange(4096) == 70) * 3 * (rank == 2))\nparams = train(params, x)"
    for _ in range(2):
        report = ranks.run(source)
        assert (report.cause, report.culprits) == ("values", [2]), str(report)
        assert "params['kernel'] = [..., 73, 71, 72, ...]" in words(report)
        assert "1 of 4,096 elements differs, at [70]; the largest difference is 3" in words(report)
        assert ranks.pull("params['kernel'].is_deleted()") is False


def test_the_guard_holds_launches_that_the_trace_no_longer_lists(ranks):
    report = ranks.run("for step in range(1500): scale(x, step + (rank == 0 and step == 1402))")
    assert (report.cause, report.culprits) == ("values", [0]), str(report)
    assert ranks.pull("step") == 1402


@pytest.mark.parametrize(
    ("change", "launch"),
    [
        ("if step == 5: params = model(rank == 1)", 6),
        ("params = jax.tree.map(lambda w: w * (0.5 if rank == 1 and step else 1.0), params)", 2),
        ("params = jax.tree.map(lambda w: w * (0.5 if rank == 1 and step > 9 else 1.0), params)", 32),
    ],
)
def test_weights_that_diverge_later_in_a_function_are_found(ranks, change, launch):
    body = f"    for step in range(40):\n        {change}\n        params = train(params, x)"
    report = ranks.run(f"def main(params):\n{body}\nmain(model())")
    assert (report.cause, report.culprits) == ("values", [1]), str(report)
    assert f"launch {launch} of" in words(report)


def test_an_input_that_is_still_being_computed_is_read_later_and_can_be_donated(ranks):
    report = ranks.run("""
slow = jax.jit(lambda c: jax.lax.fori_loop(0, 3000, lambda _, w: jnp.sin(w), jnp.ones(9999)) + c, out_shardings=whole)
def main(odd):
    w = slow(odd)
    was_ready = w.is_ready()
    result = train(w, x)
    return was_ready, w.is_deleted(), result.block_until_ready().size
main(0.0)
seen = main(float(rank == 2))
""")
    assert (report.cause, report.culprits) == ("values", [2]), str(report)
    assert ranks.pull("seen") == (False, True, 9999)


@pytest.mark.cluster(4)
def test_ranks_that_share_a_shard_are_compared_on_it(ranks):
    report = ranks.run("""
grid = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model")), P("data"))
def main():
    batch = jax.make_array_from_process_local_data(grid, np.full((1, 3), 9.0 if rank == 3 else rank // 2 * 1.0), (2, 3))
    columns = NamedSharding(grid.mesh, P(None, "model"))
    jax.jit(lambda batch: jax.lax.with_sharding_constraint(jnp.tile(batch, 2), columns).sum())(batch)
main()
""")
    assert report.cause == "values", str(report)
    assert "batch" in report.summary


def test_a_key_that_differs_is_a_note_until_a_replicated_result_depends_on_it(ranks):
    dropout = """
drop = jax.jit(lambda x, key: ((x * jax.random.bernoulli(key, 0.5, x.shape)).sum(), jax.random.split(key)[0]))
for make in jax.random.key, jax.random.PRNGKey:
    for step in range(3): drop(x, make(rank + step))
"""
    assert "The random key key" in ranks.healthy(dropout).notes[0]
    report = ranks.run("jax.jit(lambda x, key: x.sum() + jax.random.normal(key))(x, jax.random.key(rank // 2)).ndim")
    assert (report.cause, report.culprits) == ("values", [2]), str(report)
    assert "The random key key differs too" in words(report)


@pytest.mark.parametrize(
    "source",
    [
        "jax.jit(lambda x, unused: x.sum())(x, rank).ndim",
        "scale(x, np.array([np.nan * (-1) ** rank, -0.0 * (-1) ** rank, np.inf] * 2, 'f')).ndim",
        "scale(x, 0.1 if rank else 0.1 + 1e-12).ndim",
        "jax.pmap(lambda a, b: jax.lax.psum(a * b, 'i'), 'i', in_axes=(0, None))(np.arange(2.0)[None], rank).ndim",
        "multihost_utils.process_allgather(np.arange(4.0)), multihost_utils.broadcast_one_to_all(rank)",
        "spread(np.zeros(4)).sum().ndim, spread(np.arange(4) + rank).sum().ndim",
        "jax.jit(lambda tokens, mask: (tokens * mask).sum())(spread(np.arange(4) + rank), spread([1, 1, 0, 0])).ndim",
        "jax.jit(lambda labels, mask: (labels * mask).sum())(spread([rank] * 4), spread([1, 1, 0, 0])).ndim",
        "spread(np.tile(np.arange(16), (4, 1))).sum().ndim",
        "with jax.transfer_guard_device_to_host('disallow'): train(model(), x)",
    ],
)
def test_what_may_differ_gets_no_finding_and_no_note(ranks, source):
    assert ranks.healthy(source).notes == []


def test_the_same_batch_on_all_ranks_gets_its_note_and_the_positions_beside_it_none(ranks):
    report = ranks.healthy("""
tokens, positions = spread(np.arange(32).reshape(2, 16)), spread(np.tile(np.arange(16), (2, 1)))
jax.jit(lambda tokens, positions: (tokens + positions).sum())(tokens, positions).ndim
""")
    [note] = report.notes
    assert "The shards of tokens" in note


@pytest.mark.parametrize("shape", ["2", "(5, 2)", "(600, 4)"])
def test_words_in_the_shape_of_a_key_are_checked_unless_the_program_draws_from_them(ranks, shape):
    report = ranks.run(f"""
@jax.jit
def step(x, pairs, keys):
    noise = jax.vmap(lambda key: jax.random.normal(key, x.shape))(keys)
    return (x * noise).sum() + x[pairs].sum()
for i in range(5):
    step(x, np.full({shape}, i and rank == 1, np.uint32), jax.random.split(jax.random.PRNGKey(rank), 3))
""")
    assert (report.cause, report.culprits) == ("values", [1]), str(report)
    assert "the argument pairs" in report.summary
    assert "differ too" not in words(report)


def test_a_hosts_own_value_under_a_mesh_is_no_finding_until_a_collective_takes_it(ranks):
    report = ranks.healthy("""
with jax.set_mesh(mesh):
    host_mean = jnp.mean(np.arange(4.0) + rank // 2)
    key = jax.random.fold_in(jax.random.key(0), rank)
    order = jax.random.permutation(key, 100)
""")
    [note] = report.notes
    assert "host_mean" in note
    ranks.healthy("doubled = 2 * host_mean")
    report = ranks.run("scale(x, doubled.block_until_ready()).ndim")
    assert (report.cause, report.culprits) == ("values", [2]), str(report)
    report = ranks.run(
        "with jax.set_mesh(mesh):\n    own = [jnp.array(rank) for _ in range(30)]\n    w = everywhere(rank // 2)"
    )
    assert (report.summary, report.culprits) == ("w is declared replicated, but differs between ranks", [2])


def test_a_key_that_is_folded_with_the_rank_is_no_finding_at_a_cells_end(ranks):
    ranks.healthy("key = jax.random.fold_in(jax.jit(jax.random.key, out_shardings=whole)(0), rank)")


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize(
    "value",
    [
        "np.array(1.03 if rank == 1 else 1, jnp.bfloat16)",
        "1e6 + 3 * (rank == 1)",
        "(np.linspace(-1, 1, 6000).reshape(-1, 6) * (1.02 if rank == 1 else 1)).astype(jnp.bfloat16)",
    ],
)
def test_a_small_difference_is_not_taken_for_rounding(ranks, value, guard):
    report = ranks.run(f"scale(x, {value}).ndim", guard=guard)
    assert (report.cause, report.culprits) == ("values", [1]), str(report)


def test_copies_that_differ_by_rounding_run_on_with_a_note(ranks):
    report = ranks.healthy("""
def main():
    train(everywhere(np.linspace(-1, 1, 5000) * (1 + 2e-7 * rank)), x)
    for step in range(20): scale(x, (1 + step) * (1 + 2e-7 * rank))
main()
""")
    assert "no more than rounding" in words(report)


def test_no_values_turns_the_checks_off_and_the_verdict_says_so(ranks):
    report = ranks.healthy("w = everywhere(rank)\nscale(x, rank).ndim", values=False)
    assert report.notes == ["Values were not compared between ranks, because of --no-values."]
    assert not evidence_of(report)[0].ranks[0].digests


def test_a_budget_that_is_used_up_is_a_note(ranks):
    report = ranks.healthy("jax.jit(lambda x, big: x.sum() + big[0])(x, np.zeros(68_000_000, 'f')).ndim")
    assert "budget" in words(report)


def test_an_extra_call_outranks_the_step_numbers_that_it_shifts(ranks):
    report = ranks.run("scale(x, 0)\nif rank == 0:\n    scale(x, 7)\nfor step in range(3):\n    scale(x, step)")
    assert (report.cause, report.culprits) == ("absent", [0]), str(report)


def test_jaxs_own_check_gets_its_ranks_and_elements(ranks):
    report = ranks.run("multihost_utils.assert_equal({'a': np.ones(3), 'b': np.eye(3) * (1 + (rank == 0))})")
    assert (report.cause, report.culprits) == ("values", [0]), str(report)
    assert "['b'] of the value passed to assert_equal" in report.summary
    assert "3 of 9 elements differ, the first at [0,0]" in words(report)
    ranks.healthy("try: multihost_utils.assert_equal(rank)\nexcept AssertionError: pass")


def test_the_trace_holds_no_element_of_a_larger_array_or_of_a_key(ranks, tmp_path):
    ranks.healthy("""
secret = 1234500 + 67
jax.jit(lambda x, a, key: x.sum() + a.sum() + key.sum())(x, np.full(9, secret, 'f'), jax.random.PRNGKey(secret)).ndim
""")
    journal = (ranks.session.save(tmp_path) / "rank-0" / "status.jsonl").read_text().rpartition('"entry":"begin"')[2]
    assert '"digests"' in journal
    assert "1234567" not in journal


def test_an_input_that_was_deleted_at_the_first_launch_is_still_compared_later(ranks):
    report = ranks.run("""
def main(gone, params):
    gone["kernel"].delete()
    try:
        train(gone, x)
    except (RuntimeError, ValueError):
        train(params, x)
main(model(), model(rank == 1))""")
    assert (report.cause, report.culprits) == ("values", [1]), str(report)


def test_the_work_of_a_step_does_not_grow_with_its_leaves(ranks):
    ranks.healthy("""
import sys
def calls_in_a_step(leaves):
    params = [everywhere(np.zeros(20)) for _ in range(leaves)]
    for step in range(5):
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
        params = train(params, x)
        sys.setprofile(None)
        jax.block_until_ready(params)
    return sum("/jax/values/" in file for file in calls)
few, many = calls_in_a_step(4), calls_in_a_step(40)""")
    assert ranks.pull("0 < many <= few") is True
