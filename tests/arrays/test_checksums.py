"""Digests must tell rounding from a real difference, without the arrays."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from allranks.arrays.checksums import digest_of
from allranks.diagnosis.digests import is_close

ARRAYS = given(
    st.sampled_from([1, 3, 9, 100, 4096, 20_000]),
    st.sampled_from([np.float32, np.float64, np.complex64]),
    st.integers(-12, 12),
    st.integers(0, 1000),
)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def close(a, b):
    return is_close(digest_of(a, "f32"), digest_of(b, "f32"))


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
