"""Digests must tell rounding from a real difference, without the arrays."""

import tracemalloc
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from allranks.arrays import digests
from allranks.arrays.digests import digests_of, fingerprint
from allranks.arrays.leaves import portable
from allranks.arrays.rounding import is_rounding
from allranks.arrays.spelling import shape_of
from allranks.diagnosis.pairing.digests import is_close, typical_difference
from allranks.trace.entries.values import Digest

ARRAYS = given(
    st.sampled_from([1, 3, 9, 100, 4096, 100_000]),
    st.sampled_from([np.float32, np.float64, np.complex64]),
    st.integers(-12, 12),
    st.integers(0, 1000),
)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def stored(data):
    digests._latest.clear()
    return msgspec.json.decode(msgspec.json.encode(digests_of([data], shape_of(data))[0]), type=Digest)


def close(a, b):
    """A launch and the check at a cell's end must agree."""
    by_digests = is_close(stored(a), stored(b))
    assert is_rounding(portable(a), portable(b), shape_of(a)) == by_digests
    return by_digests


def weights(shape, dtype=bfloat16, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def moved(data, steps):
    """Away from zero, by whole steps of the type."""
    return (data.view(f"i{data.itemsize}") + steps).astype(f"i{data.itemsize}").view(data.dtype)


@SEEDED
@ARRAYS
def test_a_few_steps_of_rounding_are_close_even_beside_a_mask(size, dtype, exponent, seed):
    rng = np.random.default_rng(seed)
    data = (rng.normal(size=size) * 10.0**exponent).astype(dtype)
    rounded = (data * (1 + np.finfo(dtype).eps * rng.uniform(-4, 4, size))).astype(dtype)
    data[1::5] = rounded[1::5] = -np.inf
    assert close(data, rounded)


@SEEDED
@ARRAYS
def test_one_changed_element_or_another_order_is_not(size, dtype, exponent, seed):
    rng = np.random.default_rng(seed)
    data = (rng.normal(size=size) * 10.0**exponent).astype(dtype)
    for new in (np.abs(data).max() * 1.1, np.nan):
        changed = data.copy()
        changed[rng.integers(size)] = new
        assert not close(data, changed)
    assert close(data, data[::-1]) == (size == 1)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1,), (7,), (9,), (64,), (256, 256)])
def test_one_step_is_rounding_wherever_it_falls(dtype, shape):
    rng = np.random.default_rng(1)
    outlier = weights(shape, dtype)
    outlier.flat[0] = 3000.5
    last_column = np.arange(shape[-1]) == shape[-1] - 1
    for data in (weights(shape, dtype), np.ones(shape, dtype), outlier, weights(shape, dtype) * dtype(1e-6)):
        for steps in (1, rng.integers(0, 2, shape), rng.random(shape) < 0.001, last_column, 2 * (data == data.max())):
            if np.mean(steps) <= 1:
                assert close(data, moved(data, steps))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_a_product_that_is_summed_in_another_order_is_rounding(dtype):
    a, b = weights((64, 2048), np.float32), weights((2048, 64), np.float32, seed=1)
    first, second = (a @ b).astype(dtype), (a[:, :700] @ b[:700] + a[:, 700:] @ b[700:]).astype(dtype)
    assert close(first, second)


@pytest.mark.parametrize("shape", [(64,), (256, 256)])
def test_half_precision_that_is_two_percent_off_is_not(shape):
    for seed in range(20):
        data = weights(shape, np.float64, seed)
        for factor in (1.02, 1 + 0.02 * weights(shape, np.float64, seed + 100)):
            assert not close(data.astype(bfloat16), (data * factor).astype(bfloat16))


@pytest.mark.parametrize(
    ("a", "b", "dtype", "expected"),
    [
        (1.0, 1.03, bfloat16, False),
        (1.0, 1.008, bfloat16, True),
        (256, 258, bfloat16, True),
        (1_000_000, 1_000_003, np.float32, False),
        (4_000_000, 4_000_001, np.float32, False),
        (1_000_000, 1_000_000.0625, np.float32, True),
        (1e9, 1e9 + 64, np.float32, True),
        (1e15, 1e15 + 1, np.float64, False),
        (np.inf, np.nan, np.float32, False),
    ],
)
def test_single_numbers_and_counts(a, b, dtype, expected):
    for shape in ((), (3,), (5000,)):
        assert close(np.full(shape, a, dtype), np.full(shape, b, dtype)) == expected


def test_local_damage_stands_out_in_a_large_matrix():
    data = weights((16384, 128))
    for rows in ([0], [9001], [16383]):
        zeroed, swapped = data.copy(), data.copy()
        zeroed[rows], swapped[[*rows, 32]] = 0, data[[32, *rows]]
        assert not is_close(stored(data), stored(zeroed))
        assert not is_close(stored(data), stored(swapped))


def test_the_size_of_a_difference_is_estimated():
    data = weights(50_000, np.float32)
    assert typical_difference(stored(data), stored(data + 0.25)) == pytest.approx(0.25, rel=0.4)


@pytest.mark.parametrize("dtype", [bfloat16, np.float32, np.int32])
def test_memory_does_not_grow_with_the_array_nor_the_digest_depend_on_its_layout(dtype):
    data = weights((2000, 2000), dtype)
    expected, by_columns = stored(data), np.asfortranarray(data)
    tracemalloc.start()
    found = [stored(data), stored(by_columns)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [expected, expected]
    assert peak < 3 << 20


def test_all_nans_and_both_zeros_hash_alike():
    assert fingerprint(np.array([np.nan, 0.0])) == fingerprint(np.array([-np.nan, -0.0]))
    assert fingerprint(np.zeros((2, 3))) != fingerprint(np.zeros((3, 2)))


def test_the_digests_of_earlier_releases_keep_their_own_slack():
    def old(value):
        return Digest("bf16[]", str(value), is_shown=True, sums=(value,), slacks=(value / 32,))

    assert is_close(old(1.0), old(1.03125))
    assert not is_close(old(1.0), old(1.0625))


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, np.float64, np.complex64, np.int8, bool])
@pytest.mark.parametrize("shape", [(3,), (8, 8), (48, 48), (5000,)])
def test_an_array_gets_the_same_digest_alone_and_among_others(dtype, shape):
    arrays = [(weights(shape, np.float32, seed) * 10.0 ** (seed % 3)).astype(dtype) for seed in range(140)]
    if np.dtype(dtype).kind not in "ib":
        arrays[1].flat[2], arrays[2].flat[1], arrays[3] = np.nan, -np.inf, np.ones(shape, dtype)
    together = digests_of(arrays, shape_of(arrays[0]))
    for position in (0, 1, 2, 3, 139):
        alone, among = stored(arrays[position]), together[position]
        assert among.value == alone.value
        if alone.sketch:
            assert among.sketch.limits == pytest.approx(alone.sketch.limits)
            assert msgspec.structs.replace(among.sketch, limits=alone.sketch.limits) == alone.sketch


@pytest.mark.parametrize("outliers", [1, 30, 3000])
def test_rare_outliers_may_move_as_far_as_their_size_allows(outliers):
    data = weights(1_000_000, np.float32)
    data[np.random.default_rng(2).choice(data.size, outliers)] *= 1e6
    assert is_close(stored(data), stored(moved(data, 12)))
    assert not is_close(stored(data), stored(moved(data, 200)))


def test_the_largest_finite_numbers_can_be_rounded():
    data = np.full(300_000, np.finfo(np.float32).min)
    assert close(data, moved(data, -1))
    assert not close(data, data / 2)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, bool, np.complex128, bfloat16])
def test_a_change_in_any_block_changes_the_hash(dtype):
    versions = np.zeros((5, 3, 100_001), dtype)
    for version, place in zip(versions, (0, 100_000, 150_000, -1)):
        version.flat[place] = 1
    assert len({fingerprint(version) for version in versions}) == len(versions)


def test_a_table_that_comes_again_is_only_hashed_and_a_change_still_shows():
    table = weights((77, 99), np.float32)
    first = [digests_of([table.copy()], "f32[77,99]")[0] for _ in range(2)]
    with mock.patch.object(digests, "Sketcher", side_effect=AssertionError("it was sketched again")):
        assert digests_of([table.copy()], "f32[77,99]")[0] == first[0]
    table[-1, -1] += 1
    assert not is_close(digests_of([table], "f32[77,99]")[0], first[0])
