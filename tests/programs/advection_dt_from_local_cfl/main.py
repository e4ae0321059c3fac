# case: {"runtime": "jax", "ranks": 3, "devices": 2, "needs": [], "plain": "hang", "cause": "program", "culprits": [1], "says": ["constant|baked"], "fix": ["scheme.py", "float(local_speed.max())", "float(multihost_utils.process_allgather(local_speed).max())"]}
"""The time step follows from the fastest wind on the host, and the jet lies on rank 1.
The jitted stepper closes over it, so rank 1 runs the same halo exchange in a different program."""

import jax
import numpy as np
from scheme import Upwind


def main():
    speed = np.ones(16, np.float32)
    if jax.process_index() == 1:
        speed[4:8] = 2.5
    solver = Upwind(speed, dx=0.1)
    tracer = solver.distribute(np.random.default_rng(jax.process_index()).random(16, np.float32))
    for _ in range(5):
        tracer = solver.advance(tracer, solver.speed)  # HERE
    print("mass", float(tracer.sum()))  # HERE


if __name__ == "__main__":
    main()
