"""Sketches of shards add up to that of the whole, on the host and in a program, and their distance is a norm."""

import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

from allranks.arrays import projections
from allranks.arrays.spelling import shape_of
from allranks.diagnosis.numbers.gaps import kind_of
from allranks.trace import sketches

TYPES = ["float32", "float64", "bfloat16", "float16", "float8_e4m3fn", "complex64", "int32", "uint32", "int8", "bool"]
SHAPES = [(), (1,), (7,), (0, 3), (12, 5), (3, 4, 5, 2), (9001,), (2, 4097, 3), (600, 500)]


def drawn(dice, shape, dtype):
    if dtype in ("int32", "uint32", "int8"):
        return np.asarray(dice.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    array = np.asarray(dice.normal(size=shape))
    if dtype == "complex64":
        array = np.asarray(array + 1j * dice.normal(size=shape))
    if array.size > 4 and dtype != "bool":
        array.flat[dice.integers(array.size, size=2)] = np.nan, -np.inf
    return np.asarray(array > 0) if dtype == "bool" else array.astype(getattr(ml_dtypes, dtype, dtype))


def shards_of(dice, array):
    """Yield the parts of a random split along all axes, each with the indices of its first element."""
    cuts = [sorted({0, length, *dice.integers(length + 1, size=2).tolist()}) for length in array.shape]
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        yield np.asarray(array[tuple(slice(*bounds) for bounds in box)]), [start for start, _ in box]


def sketch(array, starts=None, **options):
    row = np.zeros(sketches.LENGTH)
    projections.add_sketch(row, array, starts or [0] * array.ndim, **options)
    return row


def assert_same(a, b, array):
    """To within the error that the rules allow a sketch."""
    blur = kind_of(shape_of(array)).blur
    assert sketches.distance(a, b) <= blur * sketches.norm(a)
    np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4 * sketches.norm(a))
    assert a[sketches.MARKED] == b[sketches.MARKED]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", TYPES)
def test_the_shards_add_up_to_the_whole(dtype):
    dice = np.random.default_rng(TYPES.index(dtype))
    for shape in SHAPES:
        array = drawn(dice, shape, dtype)
        added = sum((sketch(*shard) for shard in shards_of(dice, array)), np.zeros(sketches.LENGTH))
        assert_same(sketch(array), added, array)


def test_profiles_add_up_too_and_each_axis_has_the_first_sum():
    dice = np.random.default_rng(0)
    for shape in ((12, 5), (9001,), (2, 4097, 3)):
        array = drawn(dice, shape, "float32")
        whole, added = ([np.zeros(-(-n // sketches.bin_width(n))) for n in shape] for _ in range(2))
        projections.add_profile(whole, shape, array, [0] * len(shape))
        for shard, starts in shards_of(dice, array):
            projections.add_profile(added, shape, shard, starts)
        for own, other in zip(whole, added):
            np.testing.assert_allclose(own, other, atol=1e-9)
            assert own.sum() == pytest.approx(sketch(array)[0], abs=1e-3)


@pytest.mark.parametrize(
    ("dtype", "shape", "starts", "is_key"),
    [
        ("float32", (), [], False),
        ("bfloat16", (2, 4097, 3), [1, 5000, 0], False),
        ("complex64", (12, 5), [4090, 3], False),
        ("int32", (9001,), [2**31], False),
        ("uint32", (4, 2), [4, 0], True),
    ],
)
@pytest.mark.cluster(2)
def test_a_program_agrees_with_the_host(ranks, tmp_path, dtype, shape, starts, is_key):
    array = drawn(np.random.default_rng(0), shape, dtype)
    (tmp_path / "array").write_bytes(pickle.dumps(array))
    ranks.healthy(f"""
import pathlib, pickle
from allranks.arrays.projections import sketch_in_program
array = pickle.loads(pathlib.Path({str(tmp_path / "array")!r}).read_bytes())
sums = np.asarray(jax.jit(lambda shard: sketch_in_program(shard, {starts}, jnp, is_key={is_key}))(array))""")
    in_program = ranks.pull("sums")
    assert_same(sketch(array, starts, is_key=is_key), np.asarray(in_program, np.float64), array)


@pytest.mark.parametrize("shape", [(50,), (12, 5), (3, 4, 5, 2), (9001,)])
def test_the_distance_estimates_the_norm_of_a_difference(shape):
    dice, ratios = np.random.default_rng(0), []
    for _ in range(100):
        array = dice.normal(size=shape)
        change = dice.normal(size=shape) * (dice.random(shape) < 0.2) / 1000
        change.flat[dice.integers(change.size)] = 0.001
        ratios.append(sketches.distance(sketch(array), sketch(array + change)) / np.linalg.norm(change))
        assert sketches.norm(sketch(array)) == pytest.approx(np.linalg.norm(array))
    assert np.mean(np.square(ratios)) == pytest.approx(1, abs=0.2) and 0.2 < min(ratios) < max(ratios) < 2.5


def test_no_swap_of_two_rows_hides_from_the_signed_sums_of_more_than_a_few_pairs():
    array = np.random.default_rng(0).normal(size=(48, 3))
    whole, hidden = sketch(array), 0
    for a, b in itertools.combinations(range(48), 2):
        swapped = array.copy()
        swapped[[a, b]] = array[[b, a]]
        np.testing.assert_allclose(sketch(swapped)[sketches.UNORDERED], whole[sketches.UNORDERED])
        hidden += sketches.distance(sketch(swapped), whole) < 1e-9
    assert hidden <= 2 * 1128 / 2**8  # eight signs of each row


def test_of_a_key_only_small_residues_are_kept():
    key = np.array([0xDEADBEEF, 0x12345678], np.uint32)
    np.testing.assert_array_equal(sketch(key, is_key=True), sketch(key % 251))


def test_tiny_numbers_have_a_norm():
    assert sketches.norm(sketch(np.full(64, 1e-30, np.float32))) > 1e-30
