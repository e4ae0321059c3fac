# case: {"runtime": "mpi", "ranks": 4, "devices": 1, "needs": ["mpi4jax"], "plain": "hang", "cause": "cycle", "culprits": [], "says": ["order"], "fix": ["pencils.py", "np.argsort(self.extent)[::-1]", "range(2)"]}
"""On a 2x2 process grid each rank reduces along the longer side of its own tile first. The tiles' shapes alternate,
so every rank waits in a row or column whose other member is waiting elsewhere."""

import jax.numpy as jnp
from mpi4py import MPI
from pencils import Tile

HEIGHTS, WIDTHS = [(8, 4), (4, 8)], [(6, 6), (6, 6)]


def main():
    cart = MPI.COMM_WORLD.Create_cart([2, 2])
    i, j = cart.coords
    tile = Tile(cart, extent=(HEIGHTS[i][j], WIDTHS[i][j]))
    vorticity = jnp.full(tile.extent, 0.5)
    print("enstrophy", float(tile.global_sum(vorticity**2)))  # HERE


if __name__ == "__main__":
    main()
