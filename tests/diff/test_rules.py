"""The rules that compare two runs, on made-up numbers."""

import cProfile
import pstats
import random

import numpy as np
import pytest
from msgspec.structs import replace

import allranks
from allranks.report import evidence_of
from allranks.trace.entries.numbers import Rounding
from allranks.views.html import verdict_html
from tests.diff.made_up import Numbers, normal
from tests.ranks import words

X = normal(0, 32, 4)
Y = np.tanh(X)


def one_launch(y, x=X, size=4):
    return Numbers(size, split=("x", "y"), profiles=True).launch("f", {"x": x}, {"y": y})


def against_one_device(numbers):
    return allranks.diff(one_launch(Y, size=1).report(), numbers.report())


def with_rows(rows, value):
    changed = Y.copy()
    changed[rows] = value
    return changed


# Patterns


@pytest.mark.parametrize(
    ("result", "sentence"),
    [
        (4 * Y, "it is exactly 4 times as large"),
        (Y / 8, "it is exactly 1/8 times as large"),
        (-Y, "it is exactly -1 times as large"),
        (1.25 * Y, "it is 1.25 times as large"),
        (0 * Y, "it is all zeros"),
        (Y[::-1].copy(), "the same rows in another order"),
        (with_rows(3, np.nan), "in 0 elements in the first run, and 4 in the second"),
        (with_rows(slice(16, 24), 1), "Only one shard differs: number 2 of 4 (from 0), with rows 16:24"),
        (with_rows(slice(8, 32), 1), "The first of the 4 shards agrees, and all others differ"),
        (with_rows([7, 8, 15, 16], 1), "Only the rows at the edges of the 4 shards differ: rows 7-8,15-16"),
    ],
)
def test_a_pattern_is_said(result, sentence):
    report = against_one_device(one_launch(result))
    assert report.cause == "differs" and sentence in words(report), str(report)


def test_a_difference_without_a_pattern_gets_none():
    for seed in range(1, 30):
        report = against_one_device(one_launch(Y + normal(seed, 32, 4) / 10))
        assert report.cause == "differs"
        assert not any(word in words(report) for word in ("times", "Only", "order", "shards")), str(report)


def test_rows_in_another_order_are_a_note_if_the_results_agree():
    runs = [Numbers(2, split="x").launch("f", {"x": x}, {"sum": X.sum(0)}).report() for x in (X, X[::-1].copy())]
    report = allranks.diff(*runs)
    assert report.cause == "none" and "its input x has the same rows in another order" in words(report)


# Allowances


@pytest.mark.parametrize(
    ("rounding", "error", "cause"),
    [(1e-7, 1e-7, "none"), (1e-7, 1e-5, "differs"), (1e-3, 1e-3, "none"), (1e-3, 3e-2, "differs")],
)
def test_the_allowance_follows_the_measured_rounding(rounding, error, cause):
    first, second = one_launch(Y), one_launch(Y + np.float32(error) * normal(1, 32, 4))
    size = rounding * float(np.linalg.norm(Y))
    for stored in first.stored:
        stored.roundings.append(Rounding(0, (size,), (size,)))
    assert allranks.diff(first.report(), second.report()).cause == cause
    assert allranks.diff(second.report(), first.report()).cause == cause


def test_whole_numbers_have_no_allowance():
    runs = [Numbers().launch("f", {"x": X}, {"count": np.int32(count)}).report() for count in (1_000_000, 1_000_001)]
    assert allranks.diff(*runs).cause == "differs"


# Pairs


def test_arrays_pair_by_their_numbers_where_a_version_renames_and_reorders_them():
    other = normal(1, 32, 4)
    first = Numbers().launch("f", {"a": X, "b": other}, {"c": Y, "d": 2 * other})
    second = Numbers().launch("g", {"p": other, "q": X}, {"r": 2 * other, "s": Y})
    report = allranks.diff(first.report(), second.report())
    assert report.summary.startswith("the runs agree: 1 launch") and not report.notes


def test_a_function_that_takes_the_place_of_another_is_not_that_one_renamed():
    first = one_launch(Y).launch("loss", {"y": Y}, {"result": np.float32(3)})
    second = one_launch(Y).launch("accuracy", {"y": Y}, {"result": np.float32(0.5)})
    report = allranks.diff(first.report(), second.report())
    assert report.cause == "none" and "Not compared" in words(report)


def test_a_launch_that_one_rank_makes_alone_does_not_shift_its_shares():
    def run(size):
        numbers = Numbers(size, split=("x", "y")).launch("f", {"few": X[:2]}, {"own": Y[:2]}, ranks=[size - 1])
        return numbers.launch("f", {"x": X}, {"y": Y}).launch("f", {"x": 2 * X}, {"y": 2 * Y}).report()

    assert allranks.diff(run(1), run(2)).summary.startswith("the runs agree: 3 launches")


def test_a_copy_that_departs_on_one_rank_counts_in_either_run_but_not_in_both():
    def run(odd):
        numbers = Numbers(2).launch("f", {"x": X}, {"y": Y})
        numbers.stored[1] = Numbers(2).launch("f", {"x": X}, {"y": odd}).stored[1]
        return numbers.report()

    causes = [allranks.diff(run(a), run(b)).cause for a, b in ((Y, 2 * Y), (2 * Y, Y), (2 * Y, 2 * Y))]
    assert causes == ["differs", "differs", "none"]


def test_runs_whose_ranks_all_work_on_their_own_data_are_related_but_not_compared():
    numbers = Numbers(2).launch("f", {"x": X}, {"y": Y}, ranks=[0]).launch("f", {"x": -X}, {"y": -Y}, ranks=[1])
    assert "nothing was compared" in against_one_device(numbers).summary


# Resumptions


def train(state, steps, *, size=1, warms_up=False, has_gradient=True, every=1, leaves=1):
    """Momentum, with an update at `every` step. Returns the numbers, and the state after them."""
    weights, momenta, place = state
    numbers = Numbers(size, split="x")
    for number in [-1] * warms_up + list(range(place, place + steps)):
        x = normal(number + 100, 32, 4)
        inputs = {f"w{leaf}": weights[leaf] for leaf in range(leaves)} | {"x": x}
        inputs |= {f"m{leaf}": momenta[leaf] for leaf in range(leaves)}
        is_due = np.float32((number + 1) % every == 0)
        new_momenta = [m + is_due * (np.tanh(x.T @ x @ w / 32) - m) / 10 for w, m in zip(weights, momenta)]
        new_weights = [w - is_due * m / 20 for w, m in zip(weights, new_momenta)]
        results = {f"result[{position}]": array for position, array in enumerate(new_weights + new_momenta)}
        numbers.launch("step", inputs, results, has_gradient=has_gradient)
        if number >= 0:
            weights, momenta = new_weights, new_momenta
    numbers.launch("evaluate", {"w": weights[0]}, {"result": weights[0].sum()})
    return numbers, (weights, momenta, place + steps)


def start(leaves=1):
    return [normal(leaf, 4, 4) for leaf in range(leaves)], [np.zeros((4, 4), np.float32) for _ in range(leaves)], 0


def after_resuming(state, **options):
    return allranks.diff(train(start(), 20, **options)[0].report(), train(state, 4, **options)[0].report())


@pytest.mark.parametrize("options", [{}, {"warms_up": True}, {"every": 4}, {"size": 2}])
def test_a_resumption_is_aligned_at_its_checkpoint_and_its_last_evaluation_is_left_out(options):
    report = after_resuming(train(start(), 10, **options)[1], **options)
    assert report.summary.startswith("the runs agree: 4 launches"), str(report)
    assert f"after launch {10 + options.get('warms_up', 0)} of step" in words(report)


def test_only_a_program_with_a_gradient_has_an_optimiser():
    weights, _, place = train(start(), 10)[1]
    state = weights, start()[1], place
    assert after_resuming(state).summary == "the resumed run has lost its optimiser state"
    assert after_resuming(state, has_gradient=False).summary == "the resumed run has lost a part of its state"


@pytest.mark.parametrize(("place", "seen"), [(9, "x, as at launch 10 of the other run"), (500, "x Save")])
def test_a_loader_that_goes_on_elsewhere(place, seen):
    weights, momenta, _ = train(start(), 10)[1]
    assert f"its place in the data: {seen}" in words(after_resuming((weights, momenta, place)))


def test_a_checkpoint_that_is_only_near_the_other_run_proves_only_what_began_again():
    weights, momenta, _ = train(start(), 10)[1]
    near = [[array * (1 + normal(7, 4, 4) / 10_000) for array in arrays] for arrays in (weights, momenta)]
    assert after_resuming((*near, 10)).cause == "none"
    assert after_resuming((*near, 9)).summary.startswith("no finding, but the restored state is only near")
    assert after_resuming((*near, 0)).summary == "the resumed run has lost its place in the data"


def test_a_run_that_only_begins_at_another_batch_is_no_resumption():
    report = after_resuming((*start()[:2], 5))
    assert report.summary == "the runs first differ in launch 1 of step, in its input x"


# Damage


def test_a_missing_rank_leaves_the_verdict_open():
    report = allranks.diff(one_launch(Y).report(), one_launch(Y).report(without=[0]))
    assert report.summary == "no finding, but the traces lack a part of the numbers"


def test_numbers_after_a_lost_line_are_not_used():
    whole, damaged = (train(start(), 6, size=2)[0] for _ in range(2))
    del damaged.stored[1].calls[2]
    report = allranks.diff(whole.report(), damaged.report())
    assert report.summary == "no finding, but the traces lack a part of the numbers"
    assert "In the second run: the numbers of rank 1 are damaged" in words(report)


def spoilt(entry, dice):
    """With another length, or an absurd value, in one of its fields."""
    name = dice.choice(
        [name for name in entry.__struct_fields__ if name != "name" and getattr(entry, name) is not None]
    )
    value = getattr(entry, name)
    if isinstance(value, bool):
        return replace(entry, **{name: not value})
    if isinstance(value, int):
        return replace(entry, **{name: dice.choice([-1, 0, 2**62])})
    if isinstance(value, bytes):
        return replace(entry, **{name: dice.choice([b"", value[:-1], value[4:], value * 2, b"\xff" * len(value)])})
    if isinstance(value, str):
        return replace(entry, **{name: dice.choice(["", "f32[0]", "f32[" + "9999999999," * 40 + "]", "f32[2,2,2,2]"])})
    if name == "shards":
        return replace(entry, shards=dice.choice([(0, 0), (-1,), (2**62,), (2, 2, 2, 2)]))
    if name == "built_at":
        return replace(entry, built_at=((0, 2**62), (99, -1)))
    choices = [(), value[1:], value * 2]
    if name in ("inputs", "results"):
        choices += [(spoilt(value[0], dice), *value[1:])] * 6
    if name == "axes":
        choices.append((value[0][:-3], *value[1:]))
    if name in ("fine", "coarse"):
        choices += [(-1e300,), (1e308,)]
    return replace(entry, **{name: dice.choice(choices)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("result", [Y, with_rows(slice(16, 24), 1)], ids=["healthy", "faulty"])
def test_absurd_entries_give_a_verdict_or_a_clear_error(result):
    first = one_launch(Y, size=1).report()
    for seed in range(300):
        dice, numbers = random.Random(seed), one_launch(result, size=2)
        stored = dice.choice(numbers.stored)
        stored.roundings.append(Rounding(0, (1e-6,), (1e-3,)))
        entries = dice.choice([stored.functions, stored.calls, stored.profiles, stored.roundings])
        entries[-1] = spoilt(entries[-1], dice)
        try:
            report = allranks.diff(first, numbers.report())
        except allranks.AllranksError:
            continue
        assert verdict_html(*evidence_of(report))
        if result is Y and entries is not stored.functions:  # a false description of an array may pass for a fact
            assert report.cause == "none", f"seed {seed}: {report}"


# Cost


def calls_to_compare(launches=20, leaves=2, size=1):
    runs = []
    for state in (start(leaves), train(start(leaves), 2, leaves=leaves)[1]):
        runs.append(train(state, launches, size=size, leaves=leaves)[0].report())
    with cProfile.Profile() as profile:
        assert allranks.diff(*runs).cause == "none"
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("larger", [{"launches": 160}, {"leaves": 16}, {"size": 8}])
def test_the_work_grows_in_proportion(larger):
    assert calls_to_compare(**larger) < 9 * calls_to_compare()
