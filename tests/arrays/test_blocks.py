"""Large arrays are read in blocks, wherever they lie."""

import itertools
import math

import numpy as np
import pytest

from allranks.arrays.blocks import BLOCK, LazyArray, blocks, boxes
from allranks.arrays.digests import digests_of
from allranks.arrays.statistics import statistics_of, tallies_of
from allranks.cluster.variables import sync, tables
from allranks.report import evidence_of

on_ranks = pytest.mark.cluster(2, devices=2)

# CPUs share the host's memory, so the way of accelerators has to be forced.
AS_ON_AN_ACCELERATOR = """
from unittest import mock
from allranks.arrays import blocks, digests
accelerator = mock.patch.multiple(blocks, is_in_host_memory=lambda *_: False, _MOST_COPIED_WHOLE=0, _PATIENCE=1)
"""


@pytest.mark.parametrize(
    "shape", [(), (0, 5), (7,), (BLOCK + 1,), (3, BLOCK + 1), (1001, 300), (2, 3, 50_000), (5, 1, 401, 400)]
)
def test_the_blocks_are_small_and_hold_all_elements_in_order(shape):
    data = np.arange(math.prod(shape)).reshape(shape)
    found = list(blocks(data))
    assert max(block.size for block in found) <= BLOCK
    assert len(found) <= 1 + 2 * data.size / BLOCK
    assert np.array_equal(np.concatenate([block.ravel() for block in found]), data.ravel())
    if data.size:
        assert [block.shape for block in found] == [tuple(b - a for a, b in box) for box in boxes(shape)]


def test_an_array_in_parts_and_of_a_wider_type_gets_the_digest_of_the_whole():
    data = np.random.default_rng(0).normal(size=(900, 700))
    parts = {}
    for rows, columns in itertools.product([(0, 100), (100, 900)], [(0, 699), (699, 700)]):
        parts[rows, columns] = data[slice(*rows), slice(*columns)]
    lazy, whole = LazyArray(data.shape, np.dtype(np.float32), parts), data.astype(np.float32)
    assert np.array_equal(lazy, whole)
    assert digests_of([lazy], "f32[900,700]") == digests_of([whole], "f32[900,700]")


@pytest.mark.slow
@on_ranks
def test_a_local_array_is_the_same_however_a_rank_splits_it_over_its_devices(ranks):
    source = """
own = jax.sharding.Mesh(np.array(jax.local_devices()[::-1]), ("own",))
def split(data, *axes):
    return jax.device_put(data, jax.NamedSharding(own, jax.P(*axes) if rank else jax.P()))
equal = [split(np.arange(8.0), "own"), split(np.arange(8.0).reshape(2, 4), None, "own")]
unequal = split(np.arange(8.0).reshape(2, 4) + rank, None, "own")
"""
    ranks.healthy(source)
    live = ranks.session.ranks
    assert [row[1] for row in tables.compare(live, "equal", rtol=0, atol=0).rows] == ["0-1", "0-1"]
    assert [row[-1] for row in tables.compare(live, "unequal", rtol=0, atol=0).rows] == ["", "1"]
    assert sync.sync(live, ["equal"], 0) == "equal: already equal on all ranks"


def test_statistics_leave_out_what_is_not_finite_in_any_block():
    data = np.linspace(-1, 3, 3 * BLOCK)
    data[BLOCK : 2 * BLOCK], data[-1] = np.nan, np.inf
    finite = data[np.isfinite(data)]
    found = statistics_of(tallies_of([data])[0])
    assert (found.min, found.max, found.nans, found.infinities) == (-1, finite.max(), BLOCK, 1)
    assert found.mean == pytest.approx(finite.mean())


@pytest.mark.slow
@on_ranks
def test_an_array_that_is_cut_on_its_device_gets_the_digest_of_its_copy(ranks):
    source = """
for shape, dtype in [((301, 1001), "float32"), ((2, 280_001), "bfloat16"), ((300_001,), "bool"), ((999, 300), "int4")]:
    data = (np.random.default_rng(rank).normal(size=shape) * 3).astype(jnp.dtype(dtype))
    array = jax.device_put(data, jax.local_devices()[1])
    with accelerator, mock.patch.object(blocks, "on_host", side_effect=AssertionError("copied whole")):
        found = digests.fingerprint(array)
    assert found == digests.fingerprint(data), dtype
"""
    ranks.healthy(AS_ON_AN_ACCELERATOR + source)


@pytest.mark.slow
@on_ranks
def test_a_device_that_stays_busy_is_not_waited_for_and_no_copy_stays_with_the_array(ranks):
    source = """
data = (np.arange(400_000) % 7).astype(jnp.int4)
array, cut = jax.device_put(data), blocks._cutting_program(data.shape, data.dtype, jax.local_devices()[0])
busy = mock.Mock(side_effect=[cut([array, jax.device_put(np.int32(0))]).block_until_ready(), mock.Mock(is_ready=bool)])
with accelerator, mock.patch.multiple(blocks, _cutting_program=lambda *_: busy, _PATIENCE=1e-9):
    assert digests.fingerprint(array) == digests.fingerprint(data)
assert busy.call_count == 2 and array._npy_value is None
del busy
"""
    ranks.healthy(AS_ON_AN_ACCELERATOR + source)


@pytest.mark.slow
@on_ranks
def test_neither_a_launch_nor_the_end_of_a_cell_nor_compare_copies_a_large_array(ranks):
    source = """
import tracemalloc
from allranks.rank.probes.jax.values import reader
table = jax.jit(lambda: jnp.ones(12_000_000, jnp.bfloat16), out_shardings=whole)().block_until_ready()
doubles = np.ones(6_000_000)
step = jax.jit(lambda table, x: x.sum() + table[7]).lower(table, x).compile()
tracemalloc.start()
step(table, x).block_until_ready()
reader.readings_of(reader.shards_of(doubles, 0, "input"))
"""
    cell = evidence_of(ranks.healthy(source))[0]
    rows = tables.compare(ranks.session.ranks, "table", rtol=0, atol=0).rows
    peaks = ranks.pull("(tracemalloc.get_traced_memory()[1], rank, tracemalloc.stop())[:2]")[0]
    assert rows == [["table", "0-1", "bf16[12000000]", "1", "1", "1", "0", "0", ""]]
    assert "bf16[12000000]" in [entry.digests[0].shape for entry in cell.ranks[0].digests]
    assert "table" in [replica.path for replica in cell.replicas[0][-1].arrays if replica.digests]
    assert max(peaks.values()) < 12 << 20
