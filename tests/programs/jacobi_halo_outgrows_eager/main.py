# case: {"runtime": "mpi", "ranks": 3, "devices": 1, "needs": [], "plain": "hang", "cause": "cycle", "culprits": [], "says": ["sendrecv"], "fix": ["grid.py", "        self.cart.Send(edge, dest=dest)  # HERE\n        self.cart.Recv(ghost, source=source)\n", "        self.cart.Sendrecv(edge, dest=dest, recvbuf=ghost, source=source)\n"]}
"""Every rank of a periodic grid sends its edge before it receives. That works while MPI buffers the coarse rows,
and on the fine grid all three wait in Send."""

from grid import Grid
from mpi4py import MPI


def main():
    world = MPI.COMM_WORLD
    cart = world.Create_cart([world.size], periods=[True])
    for width in (16, 131072):
        grid = Grid(cart, rows=4, width=width)
        for _ in range(3):
            change = grid.relax()  # HERE
        if cart.rank == 0:
            print(f"width {width}: last change {change:.3g}")


if __name__ == "__main__":
    main()
