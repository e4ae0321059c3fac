"""`--numbers` on real cells, and `allranks.diff` on their reports."""

import re
from pathlib import Path

import pytest

import allranks
from allranks.protocol.checks import Rerun
from allranks.report import evidence_of
from tests.ranks import JAX_SETUP, sample, words

pytestmark = pytest.mark.slow
on_four_devices = pytest.mark.cluster(1, devices=4, setup="")

TRAINERS = Path(__file__).with_name("trainers.py").read_text()
STYLES = ["SplitsInside", "SplitsOutside", "PicksInside", "TwoLaunches", "WithTrainState", "WithNnx"]
SMALL = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
data = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
"""
DESCENT = """
@jax.jit
def step(w, x, rate):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - x) ** 2))(w)
    return w - rate * gradient, loss

w, x = data[:4] / 4, jax.device_put(data, rows)
for number in range(40):
    w, loss = step(w, x, 0.1)
"""


def measured(ranks, source, **checks):
    return ranks.healthy(source, numbers=True, **checks)


def sketched(ranks, source, **checks):
    """Measuring the rounding takes a compilation, and one run of a pair is enough for that."""
    return ranks.healthy(source, numbers=True, rerun=Rerun(), **checks)


def both_ways(first, second):
    return [allranks.diff(first, second), allranks.diff(second, first)]


def assert_agree(first, second):
    for report in both_ways(first, second):
        assert report.cause == "none" and report.summary.startswith("the runs agree"), str(report)


def edited(source, *changes):
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    return source


@on_four_devices
@pytest.mark.parametrize("style", sample(STYLES, "TwoLaunches"))
def test_a_resumed_run_is_told_what_it_has_lost(ranks, style):
    ranks.healthy(f"{TRAINERS}\none, four = {style}(1), {style}(4)\nstart = four.start()")
    whole = measured(ranks, "four.train(start, 10);")
    to_checkpoint = sketched(ranks, "saved = four.train(start, 5)")

    def resumed(*lost):
        ranks.healthy(f"restored = four.resumed(saved, *{lost})")
        return sketched(ranks, "four.train(restored, 3);")

    ranks.healthy("elsewhere = one.train(start, 5)")
    for healthy in (resumed(), sketched(ranks, "one.train(saved, 7);"), sketched(ranks, "one.train(elsewhere, 3);")):
        assert_agree(whole, healthy)
        assert "The second run resumes the other after launch 5 of" in words(allranks.diff(whole, healthy))
        for report in both_ways(to_checkpoint, healthy):
            assert report.summary.startswith("no finding, but the other run ends at the checkpoint"), str(report)
            assert "Check" not in str(report)

    losses = {
        ("weights",): "a part of its state",
        ("optimiser",): "its optimiser state",
        ("key",): "its random key",
        ("place",): "its place in the data",
        ("optimiser", "key", "place"): "its optimiser state, its random key and its place in the data",
    }
    for lost, name in losses.items():
        faulty = resumed(*lost)
        for report in both_ways(whole, faulty):
            assert (report.cause, report.summary) == ("differs", f"the resumed run has lost {name}"), str(report)
        report = allranks.diff(to_checkpoint, faulty)
        if "place" in lost and style != "PicksInside":  # a new epoch would begin with that batch too
            assert "right only with a new epoch" in words(report) and "place" not in report.summary
        else:
            assert report.summary == f"the resumed run has lost {name}", str(report)


@on_four_devices
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_long_healthy_runs_on_two_meshes_never_differ(ranks, dtype):
    ranks.healthy(f"{TRAINERS}\none, four = SplitsInside(1, jnp.{dtype}), SplitsInside(4, jnp.{dtype})")
    ranks.healthy("start = one.start()\nsaved = one.train(start, 100)\nelsewhere = four.train(start, 20)")
    whole = measured(ranks, "one.train(start, 300);")
    for source in ("four.train(start, 300);", "four.train(saved, 100);", "four.train(elsewhere, 100);"):
        for report in both_ways(whole, sketched(ranks, source)):
            assert report.cause == "none", str(report)


@on_four_devices
@pytest.mark.exhaustive
def test_a_resumption_is_found_where_the_optimiser_runs_outside_jit(ranks):
    ranks.healthy(f"{TRAINERS}\nfour = TwoLaunches(4)\nfour.apply = updated\nsaved = four.train(four.start(), 6)")
    whole = measured(ranks, "four.train(four.start(), 12);")
    assert_agree(whole, sketched(ranks, "four.train(saved, 3);"))
    report = allranks.diff(whole, sketched(ranks, "four.train(four.resumed(saved, 'key', 'place'), 3);"))
    assert report.summary == "the resumed run has lost its random key and its place in the data"
    report = allranks.diff(whole, sketched(ranks, "four.train(four.resumed(saved, 'optimiser'), 3);"))
    assert report.cause == "differs"  # its state is no input of a launch, so it is not named


@on_four_devices
def test_two_versions_of_a_program(ranks):
    ranks.healthy(SMALL)
    first = measured(ranks, DESCENT)

    def version(*changes):
        return sketched(ranks, edited(DESCENT, *changes))

    assert_agree(first, version(("@jax.jit", "# moved\n\n\n@jax.jit"), ("step", "advance"), ("rate", "pace")))
    assert_agree(first, version(("jax.device_put(data, rows)", "jnp.asarray(data)")))
    extra_argument = ("(w, x, rate)", "(scale, w, x, rate)"), ("- rate", "- scale * rate")
    extra_result = ("gradient, loss", "gradient, gradient.max(), loss"), ("w, loss =", "w, _, loss =")
    assert_agree(first, version(*extra_argument, *extra_result, ("= step(", "= step(1.0, "), ("step", "advance")))

    report = allranks.diff(first, version(*extra_argument, ("= step(", "= step(2.0, ")))
    assert report.summary == "the runs first differ in launch 1 of step"
    assert "Only the second run uses scale" in words(report) and "by exactly 2 times as much" in words(report)
    report = allranks.diff(first, version(("0.1)", "0.1 if number < 29 else 0.05)")))
    assert (report.summary, report.site.line) == ("the runs first differ in launch 30 of step, in its input rate", 9)
    assert "It is 0.1 in the first run, and 0.05 in the second" in words(report) and "devices" not in words(report)


@on_four_devices
def test_runs_that_cannot_be_compared(ranks):
    ranks.healthy(SMALL)
    shared = "noise = jax.random.normal(jax.random.key(0), (4,))\n"
    first = sketched(ranks, shared + DESCENT)
    same_name = "def step(u, v): return u + v, v - u\nu, v = jax.jit(step)(np.ones(64), np.ones(64))"
    for source in (shared + same_name, shared + "noise.sum()"):
        with pytest.raises(allranks.AllranksError, match="unrelated programs"):
            allranks.diff(first, sketched(ranks, source))
    with pytest.raises(allranks.AllranksError, match=r"The second run has no numbers\. Run it again with --numbers"):
        allranks.diff(first, ranks.healthy(DESCENT))
    with pytest.raises(allranks.AllranksError, match="The first run has no numbers of any launch"):
        allranks.diff(sketched(ranks, "pass"), first)
    with pytest.raises(allranks.AllranksError, match="two reports, not str"):
        allranks.diff(first, "trace")


@on_four_devices
def test_the_program_for_accelerators_gives_the_sketches_of_the_host(ranks):
    ranks.healthy(SMALL)
    source = DESCENT + "jax.jit(lambda key, z: (jax.random.split(key), z.at[0].divide(0)))(jax.random.key(1), x * 1j)"
    on_host = sketched(ranks, source)
    ranks.healthy(
        "from unittest import mock\nfrom allranks.rank.probes.jax.numbers import shards\n"
        "patch = mock.patch.object(shards, 'is_in_host_memory', return_value=False)\nstand_in = patch.start()"
    )
    try:
        on_devices = sketched(ranks, source)
    finally:
        ranks.healthy("patch.stop()")
    assert ranks.pull("stand_in.called")
    assert not on_devices.notes
    assert allranks.diff(on_host, on_devices).summary == allranks.diff(on_host, on_host).summary
    assert_agree(on_host, on_devices)


# Two ranks

DONATES = """
step = jax.jit(lambda w, x: (w * 0.9 + jnp.sin(x).sum(), jnp.cos(x)), donate_argnums=(0, 1))
w, y = jax.device_put(np.ones(3, np.float32), whole), spread([rank + 0.5] * 2)
for _ in range(6):
    old = w
    w, y = step(w, y)
outcome = np.asarray(w).tobytes(), old.is_deleted()
"""


def calls(report):
    return report.events[["rank", "kind", "operation", "position", "line"]].values.tolist()


@pytest.mark.cluster(2)
def test_numbers_change_neither_the_results_nor_the_verdict(ranks):
    ranks.healthy(DONATES)  # it compiles JAX's own helpers
    plain, outcome = ranks.healthy(DONATES), ranks.pull("outcome")
    with_numbers = measured(ranks, DONATES)
    assert ranks.pull("outcome") == outcome and outcome[1]
    later = ranks.healthy(DONATES)
    for report in (with_numbers, later):
        assert (calls(report), report.notes) == (calls(plain), plain.notes)
    assert (with_numbers.summary, later.summary) == (f"{plain.summary}, numbers kept", plain.summary)
    assert not any(seen.numbers for seen in evidence_of(later)[0].ranks.values())
    assert_agree(with_numbers, sketched(ranks, DONATES, nans=True))
    assert_agree(with_numbers, measured(ranks, DONATES, deep=True))


@pytest.mark.cluster(2)
def test_a_fault_has_its_verdict_and_the_numbers_up_to_there(ranks):
    source = "total = jax.jit(lambda x: jnp.sin(x).sum())\nfor _ in range(4 - FEWER):\n    float(total(x))"
    healthy = sketched(ranks, source.replace("FEWER", "0"))
    hung = ranks.run(source.replace("FEWER", "rank"), numbers=True)  # at a launch whose rounding is measured
    assert (hung.cause, hung.culprits) == ("absent", [0]), str(hung)
    report = allranks.diff(healthy, hung)
    assert report.cause == "none" and "The second run has a finding of its own" in words(report)
    assert ranks.run("jax.jit(lambda x: jnp.log(-x).sum())(x)", numbers=True, nans=True).cause == "nan"

    assert ranks.run("float(x.sum())", ranks=[1], guard=False, timeout=1, numbers=True).findings
    ranks.session.recover()
    ranks.healthy(JAX_SETUP)
    assert_agree(healthy, measured(ranks, source.replace("FEWER", "0")))


UNEVEN = """
from unittest import mock
from allranks.rank.probes import sketchbook
scaled, total = jax.jit(lambda x: 1.1 * x), jax.jit(lambda x: jnp.sin(x).sum())
y = spread([rank + 0.3] * 2)
if rank == 0:
    scaled(y)  # it communicates nothing
with mock.patch.object(sketchbook, "_MOST_BYTES", sketchbook._MOST_BYTES):
    for number in range(4):
        if (rank, number) == (0, 1):
            total.clear_cache()
        if (rank, number) == (1, 2):
            sketchbook._MOST_BYTES = 0
        float(total(y))
"""


@pytest.mark.cluster(2)
def test_no_rank_runs_a_twin_that_needs_another_alone(ranks):
    first, second = (seen.numbers.roundings for seen in evidence_of(measured(ranks, UNEVEN))[0].ranks.values())
    assert [each.obstacle for each in first] == ["", "", "", "another rank could not run it twice"]
    assert [each.obstacle for each in second] == ["", ""]


@on_four_devices
@pytest.mark.exhaustive
def test_a_launch_that_raises_and_a_thread_that_traces_leave_the_numbers_as_they_are(ranks):
    ranks.healthy(SMALL)
    disturbed = """
import contextlib, threading
x = jax.device_put(data, rows)
with contextlib.suppress(jax.errors.JaxRuntimeError):
    jax.jit(lambda a, b: (a + b, a - b), donate_argnums=0)(x, x)
is_tracing, may_end = threading.Event(), threading.Event()
def slow(): is_tracing.set(); may_end.wait()
threading.Thread(target=jax.make_jaxpr(slow)).start()
is_tracing.wait()
"""
    descent = edited(DESCENT, ("jax.device_put(data, rows)", "x"))
    assert_agree(measured(ranks, DESCENT), measured(ranks, f"{disturbed}{descent}may_end.set()"))


@on_four_devices
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "source",
    [
        "f = jax.jit(lambda x: jnp.sin(x).sum()).lower(data).compile()\nimport gc; gc.collect()\nf(data)",
        "jax.jit(lambda x: x * x.mean(), donate_argnums=0)(jax.device_put(np.tile(data, (512, 288)), rows))",
    ],
    ids=["ahead of time", "too large to return"],
)
def test_the_rounding_is_measured(ranks, source):
    ranks.healthy(SMALL)
    [rounding] = evidence_of(measured(ranks, source + ";"))[0].ranks[0].numbers.roundings
    assert not rounding.obstacle and rounding.fine[0] > 0


@pytest.mark.cluster(2)
def test_what_a_rank_does_on_its_own_does_not_shift_the_launches(ranks):
    source = """
def double(x): return 2 * x
y = x
for _ in range(3):
    if rank == ALONE:
        jax.jit(jnp.tanh)(np.ones(4))
    y = jax.jit(double)(y)
def own(x): return x + 1
jax.jit(own)(np.float32(rank))
"""
    first, second = (sketched(ranks, source.replace("ALONE", rank)) for rank in "01")
    assert_agree(first, second)
    assert re.search("each rank works on its own data: own", words(allranks.diff(first, second)))
