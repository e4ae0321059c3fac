"""Without the guard, a tiny input is copied on its device and read after the launch has donated it."""

import pytest

from tests.ranks import JAX_SETUP, words

pytestmark = pytest.mark.gpu

LOOP = """
everywhere = lambda data: jax.make_array_from_process_local_data(whole, data)
advance = jax.jit(lambda state, x: (jax.tree.map(lambda each: each + 1, state), x.sum()), donate_argnums=0)
def main():
    state = {"step": everywhere(np.array(0, np.int32)), "scale": everywhere(np.ones(3, jnp.bfloat16))}
    for number in range(9):
        if number == 5:
            state["step"] = everywhere(np.array(5 + rank, np.int32)).block_until_ready()
        state, _ = jax.block_until_ready(advance(state, x))
main()
"""


def test_a_donated_step_count_is_named_at_the_first_launch_at_which_it_differs(on_gpus):
    ranks = on_gpus(2)
    ranks.healthy(JAX_SETUP, timeout=200)
    report = ranks.run(LOOP, guard=False, timeout=200)
    assert report.cause == "values", str(report)
    assert "rank 1 state['step'] = 6" in words(report) and "launch 6 of advance" in words(report)
