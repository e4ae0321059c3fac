"""A comparison claims no more than it knows: neither that runs agree, nor that they differ. On made-up numbers."""

import ml_dtypes
import numpy as np
import pytest

import allranks
from allranks.diagnosis.numbers import patterns
from allranks.report import compared, evidence_of
from allranks.trace.cell import Pair
from allranks.trace.entries.numbers import Rounding
from tests.diff.made_up import Numbers, normal, sketch
from tests.ranks import words

pytestmark = pytest.mark.filterwarnings("error")

X = normal(0, 32, 4)


def diff(first, second):
    return allranks.diff(first.report(), second.report())


def diff_script(first, second, nudged=None, again=None):
    """As `allranks diff SCRIPT` compares its runs."""

    def cell(numbers):
        return evidence_of(numbers.report())[0]

    pair = Pair(cell(first), True, nudged and cell(nudged), again and tuple(map(cell, again)))
    return compared(cell(second), pair)


def descent(size, steps=8, *, noise=0.0, seed=0, extra=lambda number: {}, coarse=None):
    """A loop that hands its weights on, with this much rounding in each launch, which is measured at the first two."""
    numbers, w = Numbers(size), X
    for number in range(1, steps + 1):
        new = 0.99 * w * (1 + np.float32(noise) * normal(100 * seed + number, 32, 4))
        results = {"w": new, **extra(number)}
        numbers.launch("step", {"w": w}, results)
        if number <= 2:
            fine = (noise * float(np.linalg.norm(X)) or 1e-5, *[0.0] * (len(results) - 1))
            numbers.stored[0].roundings.append(Rounding(number - 1, fine, coarse or fine))
        w = new
    return numbers


# Other shapes


def test_a_result_of_another_shape_that_no_launch_takes_is_left_open():
    def run(size):
        return Numbers(size).launch("propose", {"x": X}, {"best": np.sort(X, axis=0)[:size], "total": X.sum()})

    report = diff(run(1), run(4))
    assert report.summary.startswith("no finding, but best of launch 1 of propose is f32[1,4] in the first run")


def test_it_is_settled_by_a_launch_that_takes_it():
    def run(size):
        best = np.sort(X, axis=0)[:size]
        return Numbers(size).launch("propose", {"x": X}, {"best": best}).launch("merge", {"p": best}, {"r": best[0]})

    assert diff(run(1), run(4)).summary.startswith("the runs agree")


@pytest.mark.parametrize("compare", [diff, diff_script])
def test_a_batch_that_grows_is_named_though_all_results_are_per_row(compare):
    def run(size):
        x = normal(1, 8 * size, 4)
        return Numbers(size, split=("x", "y")).launch("predict", {"x": x}, {"y": np.tanh(x)})

    report = compare(run(1), run(4))
    assert report.summary == "the runs first differ in launch 1 of predict, in its input x"
    assert "x is f32[8,4] in the first run, and f32[32,4]" in words(report) and "Keep the global size" in words(report)


def test_a_batch_that_grows_is_named_though_its_means_agree_to_its_few_digits():
    def run(size):
        images = np.random.default_rng(0).uniform(size=(64 * size, 4096)).astype(ml_dtypes.bfloat16)
        return Numbers(size, split=("images",)).launch("step", {"images": images}, {"w": normal(size, 8)})

    assert diff(run(1), run(2)).summary == "the runs first differ in launch 1 of step, in its input images"


@pytest.mark.parametrize("rows", [(30, 32), (1, 4)], ids=["padding", "a row for each device"])
def test_other_shapes_that_may_be_right_are_no_finding(rows):
    runs = [Numbers(size).launch("f", {"x": X[:n]}, {"y": np.tanh(X[:n])}) for size, n in zip((1, 4), rows)]
    assert diff(*runs).summary.startswith("no finding, but y of launch 1 of f")


def test_rows_in_another_order_are_a_note_though_all_results_are_per_row():
    runs = [Numbers(2).launch("f", {"x": x}, {"y": np.tanh(x)}) for x in (X, X[::-1].copy())]
    assert "its input x has the same rows in another order" in words(diff(*runs))


def test_empty_arrays_and_launches_without_any_agree():
    def run(size):
        numbers = Numbers(size).launch("f", {"x": X, "none": X[:0]}, {"y": X[:0] + 1, "z": X + 1})
        return numbers.launch("g", {}, {"y": X[:, :0]}).launch("g", {}, {"y": X[:, :0]})

    assert diff(run(1), run(2)).summary == "the runs agree: 3 launches on 1 device and 2, without any drift"


# NaNs


def test_no_drift_explains_a_nan_in_one_run():
    def run(size, last):
        return descent(size, noise=0.03, seed=size, extra=lambda n: {"loss": np.float32(last if n == 8 else 1)})

    assert diff(run(1, 1), run(2, 1)).cause == "none"
    report = diff(run(1, 1), run(2, np.nan))
    assert report.summary == "the runs first differ in launch 8 of step" and "It has NaNs" in words(report)


@pytest.mark.parametrize(
    ("spoilt", "summary"),
    [(range(3, 9), "no finding, but from launch 3 of step on, loss has only NaNs"), ([1, 2], "the runs agree")],
)
def test_nans_in_both_runs_are_no_agreement_if_they_stay(spoilt, summary):
    runs = [descent(size, extra=lambda n: {"loss": np.float32(np.nan if n in spoilt else 1)}) for size in (1, 2)]
    assert diff(*runs).summary.startswith(summary)


# Whole numbers


def counting(size, count, **options):
    return descent(size, extra=lambda number: {"count": np.int32(count if number == 6 else 100)}, **options)


def test_a_count_that_is_a_multiple_was_not_tipped():
    first = counting(1, 100, noise=1e-5)
    assert diff(first, counting(4, 101, noise=1e-5, seed=1)).summary.startswith("no finding, but from launch 6")
    assert "exactly 4 times" in words(diff(first, counting(4, 400, noise=1e-5, seed=1)))


def test_a_count_that_differs_while_all_floats_are_equal_is_a_finding():
    assert diff(counting(1, 100), counting(4, 101)).summary == "the runs first differ in launch 6 of step"


def test_rounding_may_tip_a_choice_in_a_launch_that_was_not_measured():
    def run(size, last):
        numbers = Numbers(size)
        for number, choice in enumerate((3, 3, last)):
            numbers.launch("classify", {"x": X + number}, {"classes": np.array([choice, *range(12)], np.int32)})
        return numbers

    assert diff(run(1, 3), run(2, 4)).summary.startswith("no finding, but from launch 3 of classify on")


def test_whole_numbers_that_may_differ_are_mentioned_and_never_a_gradual_fault():
    def run(size, count):
        return counting(size, count, noise=1e-5, seed=size, coarse=(1e-2, 1.0))

    for report in (diff(run(1, 100), run(2, 101)), diff_script(run(1, 100), run(2, 101), nudged=run(3, 100))):
        assert report.cause == "none" and "whole numbers differ, first in launch 6 of step" in report.summary


# Loops


def test_a_script_whose_loop_has_another_length():
    report = diff_script(descent(1, 20), descent(2, 19))
    assert report.summary == "no finding, but step is launched 20 times in the first run, and 19 in the second"


def test_an_input_from_a_loop_of_another_length_says_so():
    def run(size):
        numbers, w = Numbers(size), X
        for _ in range(8 // size):
            numbers.launch("step", {"w": w}, {"result": (w := 0.9 * w)})
        return numbers.launch("evaluate", {"w": w}, {"result": w.sum()})

    assert "It comes from launch 8 of step in the first run, and from launch 2" in words(diff(run(1), run(4)))


def test_a_large_drift_is_said_to_hide_faults():
    def report(noise):
        return diff(*(descent(size, noise=noise, seed=size) for size in (1, 2))).summary

    assert "would hide a fault in 7 launches, from launch 2 of step" in report(0.1)
    assert report(1e-4).startswith("the runs agree") and "hide" not in report(1e-4)


def test_jax_s_own_functions_alone_make_no_agreement():
    def run(size):
        numbers = Numbers(2).launch("sin", {"x": X}, {"y": np.sin(X)}, is_of_jax=True)
        for rank in range(size):
            numbers.launch("step", {"x": X + rank}, {"y": X - rank}, ranks=[rank])
        return numbers

    assert diff(run(2), run(2)).summary == "no finding, but only JAX's own functions could be compared"


# Unseeded numbers


@pytest.mark.parametrize(("takes_key", "words_on_it"), [(True, "in its input key"), (False, "closes over something")])
def test_only_what_differs_between_two_like_runs_is_called_unseeded(takes_key, words_on_it):
    def run(size, seed):
        inputs = {"devices": np.int32(size), "key": np.array([0, seed * takes_key], np.uint32)}
        return Numbers(size).launch("draw", inputs, {"y": normal(seed, 32, 4)})

    report = diff_script(run(1, 1), run(2, 2), again=(run(1, 3), run(2, 4)))
    assert words_on_it in words(report) and "Seed every generator" in words(report)


# Patterns


@pytest.mark.parametrize(
    ("first", "second", "allowance", "shape"),
    [
        (np.uint32(7000), np.uint32(5137), 0, "u32[]"),
        (np.float32(1), np.float32(37.3), 0.02, "bf16[]"),
        (X, normal(1, 32, 4) / 500, 0.2, "bf16[32,4]"),
    ],
    ids=["a seed", "any large ratio", "much smaller noise"],
)
def test_no_multiple_is_claimed_by_chance(first, second, allowance, shape):
    assert "times" not in " ".join(patterns.of_array(sketch(first), sketch(second), allowance, shape))


def test_arrays_whose_sums_are_zero_are_not_said_to_be_reordered():
    def standardised(x):
        return (x - x.mean(0)) / x.std(0)

    by_shard = np.concatenate([standardised(shard) for shard in np.split(X, 4)])
    report = diff(*(Numbers().launch("f", {"x": X}, {"y": y}) for y in (standardised(X), by_shard)))
    assert report.cause == "differs" and "order" not in words(report)


def test_a_comparison_is_no_run():
    with pytest.raises(allranks.AllranksError, match="The first report is a comparison"):
        allranks.diff(diff(descent(1), descent(2)), descent(1).report())
