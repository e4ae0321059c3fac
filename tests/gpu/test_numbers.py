"""Sketches that a GPU computes are those of the host, so that runs on both can be compared."""

import pytest

from tests.ranks import JAX_SETUP

pytestmark = pytest.mark.gpu

SOURCE = """
from allranks.rank.probes.jax.numbers.shards import Plan, Rows
from allranks.trace import sketches
for shape, dtype in [((), "float32"), ((300, 5000), "float32"), ((9001,), "bfloat16"), ((7, 3), "complex64")]:
    data = np.asarray(np.random.default_rng(0).normal(size=shape)).astype(jnp.dtype(dtype))
    both, values = Rows(), [data, jax.device_put(data, jax.local_devices()[0])]
    both.add(Plan(values, [False, False]), values)
    on_host, on_device = both.read()
    assert sketches.distance(on_host, on_device) <= 4e-6 * sketches.norm(on_host), (shape, dtype)
"""


def test_a_sketch_on_a_gpu_keeps_all_digits(on_gpus):
    on_gpus(1).healthy(JAX_SETUP + SOURCE, timeout=200)
