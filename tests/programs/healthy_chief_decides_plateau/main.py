# case: {"runtime": "jax", "ranks": 3, "devices": 1, "needs": ["optax"], "plain": "ok", "cause": "none", "culprits": []}
"""Only rank 0 validates, on a host copy of the weights, and only it knows when to lower the rate or to stop.
It broadcasts both decisions, so the others' placeholder values never reach the training step."""

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from supervisor import Supervisor

TRUTH = np.array([1.0, -2.0, 0.5], np.float32)
TX = optax.chain(optax.clip_by_global_norm(5.0), optax.sgd(1.0))


@jax.jit
def step(w, opt_state, x, lr):
    grad = jax.grad(lambda w: optax.l2_loss(x @ w, x @ TRUTH).mean())(w)
    updates, opt_state = TX.update(grad, opt_state)
    return optax.apply_updates(w, lr * updates), opt_state


def main():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    rng = np.random.default_rng(jax.process_index())
    w = np.zeros(3, np.float32)
    opt_state, supervisor = TX.init(w), Supervisor(TRUTH)
    while not (plan := supervisor.decide(np.asarray(w)))["stop"]:
        x = jax.make_array_from_process_local_data(sharding, rng.normal(size=(16, 3)).astype(np.float32))
        w, opt_state = step(w, opt_state, x, plan["lr"])
    assert np.allclose(w, TRUTH, atol=0.02)


if __name__ == "__main__":
    main()
