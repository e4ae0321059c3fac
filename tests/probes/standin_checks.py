"""Copies of JAX's values among a rank's variables. test_with_jax.py runs these."""

import jax
import jax.numpy as jnp
import pytest

from allranks.rank.variables.standins import scalars, stand_in, text_of


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int4])
def test_a_number_is_read_in_spite_of_a_transfer_guard(dtype):
    number = jnp.array(3, dtype).block_until_ready()
    with jax.transfer_guard("disallow_explicit"):
        assert float(text_of(stand_in(number))) == 3


def test_a_jitted_function_keeps_the_users_attributes_but_not_its_options():
    step = jax.jit(lambda x: x, donate_argnums=0)
    step.calls = 7
    copy = stand_in(step)
    assert dict(scalars("step", copy, 2)) == {"step.calls": "7"}
    assert not [value for value in vars(copy).values() if hasattr(value, "donate_argnums")]
