# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": ["mpi4jax"], "plain": "hang", "cause": "compile", "culprits": [0], "says": ["trac", "verbose"], "fix": ["estimator.py", "comm.allreduce(walkers.shape[0])", "comm.size * walkers.shape[0]"]}
"""The walker count is summed with mpi4py inside a jitted function, which happens only while tracing.
Rank 0 flips a static logging flag at sweep 3, traces again alone, and waits there."""

import jax
from estimator import comm, mean_energy


def main(sweeps=6, log_every=4):
    key = jax.random.key(comm.rank)
    history = []
    for sweep in range(sweeps):
        walkers = jax.random.normal(jax.random.fold_in(key, sweep), (32,))
        chatty = comm.rank == 0 and (sweep + 1) % log_every == 0
        history.append(float(mean_energy(walkers, 0.45, verbose=chatty)))  # HERE
    print(history)


if __name__ == "__main__":
    main()
