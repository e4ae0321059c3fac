"""Poisson's equation on a square, by conjugate gradients. Each rank has some rows. benchmarks/solver.py runs this."""

import time

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL


def exchange_halos(field):
    requests = [
        comm.Irecv(field[0], source=above, tag=0),
        comm.Irecv(field[-1], source=below, tag=1),
        comm.Isend(field[-2], dest=below, tag=0),
        comm.Isend(field[1], dest=above, tag=1),
    ]
    MPI.Request.Waitall(requests)


def apply_laplacian(field, out):
    exchange_halos(field)
    np.multiply(field[1:-1], 4, out=out)
    out -= field[:-2]
    out -= field[2:]
    out[:, 1:] -= field[1:-1, :-1]
    out[:, :-1] -= field[1:-1, 1:]


def dot(a, b):
    total = np.array([np.vdot(a, b)])
    comm.Allreduce(MPI.IN_PLACE, total)
    return total[0]


def solve(side, most_iterations, tolerance=1e-6):
    """Return this rank's rows of the solution, and the number of iterations."""
    rows = side // comm.size
    residual = np.random.default_rng(comm.rank).standard_normal((rows, side))
    solution, image, scratch = np.zeros((3, rows, side))
    with_halos = np.zeros((rows + 2, side))
    direction = with_halos[1:-1]
    direction[:] = residual
    first_norm = norm = dot(residual, residual)
    for iterations in range(1, most_iterations + 1):
        apply_laplacian(with_halos, image)
        step = norm / dot(direction, image)
        solution += np.multiply(direction, step, out=scratch)
        residual -= np.multiply(image, step, out=scratch)
        last_norm, norm = norm, dot(residual, residual)
        if norm < tolerance**2 * first_norm:
            return solution, iterations
        direction *= norm / last_norm
        direction += residual
    return solution, most_iterations


def time_iterations(side, count):
    """Return the seconds of one iteration, over as many solves as make up this count."""
    comm.Barrier()
    began = time.perf_counter()
    left = count
    while left:
        left -= solve(side, left)[1]
    return (time.perf_counter() - began) / count
