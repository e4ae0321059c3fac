import numpy as np
from mpi4py import MPI


class Grid:
    def __init__(self, cart, rows, width):
        self.cart = cart
        self.u = np.zeros((rows + 2, width))
        self.u[:, 0] = 1.0 + cart.rank

    def shift(self, edge, ghost, direction):
        source, dest = self.cart.Shift(0, direction)
        self.cart.Send(edge, dest=dest)  # HERE
        self.cart.Recv(ghost, source=source)

    def relax(self):
        u = self.u
        self.shift(u[-2], u[0], +1)  # HERE
        self.shift(u[1], u[-1], -1)
        new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        change = np.abs(new - u[1:-1, 1:-1]).max()
        u[1:-1, 1:-1] = new
        return self.cart.allreduce(change, op=MPI.MAX)
