# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": [], "plain": "ok", "cause": "none", "culprits": []}
"""Halos of a 2x2 grid travel by persistent requests, half of them to PROC_NULL, and the convergence test is
a non-blocking sum that is read one sweep late. The root gathers from another line than the rest."""

import numpy as np
from halo import Halo
from mpi4py import MPI


def solve(cart, n=4):
    u = np.ones((n + 2, n + 2))
    u[1:-1, 1:-1] = -cart.rank
    change, pending = np.ones(1), MPI.REQUEST_NULL
    with Halo(cart, u) as halo:
        while True:
            halo.exchange()
            new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
            pending.Wait()
            if change[0] < 1e-4:
                return new
            change[0] = np.abs(new - u[1:-1, 1:-1]).max()
            pending = cart.Iallreduce(MPI.IN_PLACE, change, op=MPI.MAX)
            u[1:-1, 1:-1] = new


def main():
    cart = MPI.COMM_WORLD.Create_cart([2, 2], periods=[False, False])
    tile = solve(cart)
    if cart.rank == 0:
        tiles = np.empty((cart.size, *tile.shape))
        cart.Gather(tile, tiles)
        np.save("solution.npy", tiles)
    else:
        cart.Gather(tile, None)
    assert np.allclose(tile, 1, atol=1e-2)


if __name__ == "__main__":
    main()
