# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["equinox", "optax"], "plain": "hang", "cause": "absent", "culprits": [1], "fix": ["data.py", "                continue\n", "                rows = np.nan_to_num(rows)\n"]}
"""The loader quietly drops a batch with a missing reading. Rank 1 therefore runs out one step early
and goes to the end-of-epoch barrier while the others take a last step."""

import equinox as eqx
import jax
import optax
from data import SensorLoader
from jax.experimental import multihost_utils

OPTIMIZER = optax.adam(1e-2)


@eqx.filter_jit
def make_step(model, opt_state, rows):
    def loss_fn(model):
        return ((jax.vmap(model)(rows[:, :3]) - rows[:, 3]) ** 2).mean()

    loss, grads = eqx.filter_value_and_grad(loss_fn)(model)
    updates, opt_state = OPTIMIZER.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, loss


def main():
    model = eqx.nn.Linear(3, "scalar", key=jax.random.key(0))
    opt_state = OPTIMIZER.init(eqx.filter(model, eqx.is_array))
    for rows in SensorLoader(station=jax.process_index()):
        model, opt_state, loss = make_step(model, opt_state, rows)  # HERE
        print(f"loss {float(loss):.3f}")
    multihost_utils.sync_global_devices("epoch end")  # HERE


if __name__ == "__main__":
    main()
