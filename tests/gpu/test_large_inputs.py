"""A large replicated input is compared without a copy of it on the host."""

import pytest

from tests.ranks import JAX_SETUP, words

pytestmark = pytest.mark.gpu

SETUP = """
import re
from allranks.arrays import digests

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

def make(shape, dtype, odd=0):
    data = (np.arange(np.prod(shape), dtype=np.int32) % 251).astype(jnp.dtype(dtype)).reshape(shape)
    data.flat[-1] += 10_000 * odd
    return data, jax.make_array_from_callback(shape, whole, lambda _: data).block_until_ready()

step = jax.jit(lambda table, x: x.sum() + table[7, 7])
"""


@pytest.fixture
def ranks(on_gpus):
    ranks = on_gpus(2)
    ranks.healthy(JAX_SETUP + SETUP, timeout=200)
    return ranks


@pytest.mark.parametrize(("shape", "dtype"), [((5003, 9001), "float32"), ((201, 300_001), "bfloat16")])
def test_it_is_cut_on_its_device_and_hashes_as_on_the_host(ranks, shape, dtype):
    source = f"""
from unittest import mock
data, table = make({shape}, {dtype!r})
expected = digests.fingerprint(data)
with mock.patch("allranks.arrays.blocks.on_host", side_effect=AssertionError("it was copied whole")):
    if jax.default_backend() != "cpu":
        assert digests.fingerprint(table.addressable_data(0)) == expected
del data
step(jax.jit(jnp.zeros_like, out_shardings=whole)(table).block_until_ready(), x).block_until_ready()
"""
    ranks.healthy(source, timeout=200)
    ranks.healthy("before = resident('VmRSS')\nstep(table, x).block_until_ready()\ngrown = resident('VmRSS') - before")
    ranks.healthy("assert grown < 32, grown\ndel table")


def test_its_last_element_is_compared(ranks):
    report = ranks.run("step(make((3001, 2003), 'float32', odd=rank)[1], x).block_until_ready()", timeout=200)
    assert report.cause == "values" and "differs, at [3000,2002]" in words(report), str(report)
