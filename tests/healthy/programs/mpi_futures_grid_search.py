# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a hyperparameter search run through mpi4py.futures on the ranks of the job."""

from concurrent.futures import as_completed

import numpy as np
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor


def score(degree, ridge):
    if degree < 0:
        raise ValueError("degree must not be negative")
    x = np.linspace(-1, 1, 30)
    y = x**3 - x + 0.02 * np.random.default_rng(0).normal(size=30)
    train, test = np.vander(x[::2], degree + 1), np.vander(x[1::2], degree + 1)
    w = np.linalg.solve(train.T @ train + ridge * np.eye(degree + 1), train.T @ y[::2])
    return float(np.mean((test @ w - y[1::2]) ** 2))


def search(executor):
    futures = {executor.submit(score, degree, 1e-3): degree for degree in range(-1, 5)}
    errors = {}
    for future in as_completed(futures):
        if future.exception() is None:
            errors[futures[future]] = future.result()
    assert sorted(errors) == list(range(5))
    degree = min(errors, key=errors.get)
    return degree, min(executor.starmap(score, [(degree, 10.0**-k) for k in range(6)], chunksize=2))


if __name__ == "__main__":
    best = None
    with MPICommExecutor(MPI.COMM_WORLD, root=0) as executor:
        if executor is not None:
            best = search(executor)
    degree, error = MPI.COMM_WORLD.bcast(best)
    assert degree >= 3 and error < 0.01
    print(f"rank {MPI.COMM_WORLD.rank} answer {degree} {error:.4g}\n", end="")
