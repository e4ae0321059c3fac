# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a Laplace solver: a Cartesian grid, strided column halos and persistent requests."""

import numpy as np
from mpi4py import MPI

cart = MPI.COMM_WORLD.Create_cart([1, MPI.COMM_WORLD.size], periods=[False, False], reorder=True)
west, east = cart.Shift(1, 1)
ROWS, COLS = 6, 3
u = np.zeros((ROWS + 2, COLS + 2))
u[0] = 1
column = MPI.DOUBLE.Create_vector(ROWS, 1, COLS + 2).Commit()


def column_at(j):
    return [u.reshape(-1)[COLS + 2 + j :], 1, column]


def relax(field):
    new = 0.25 * (field[:-2, 1:-1] + field[2:, 1:-1] + field[1:-1, :-2] + field[1:-1, 2:])
    change = np.abs(new - field[1:-1, 1:-1]).max()
    field[1:-1, 1:-1] = new
    return change


requests = [
    cart.Recv_init(column_at(0), west, tag=1),
    cart.Recv_init(column_at(COLS + 1), east, tag=2),
    cart.Send_init(column_at(COLS), east, tag=1),
    cart.Send_init(column_at(1), west, tag=2),
]
for sweeps in range(1, 200):
    MPI.Prequest.Startall(requests)
    MPI.Request.Waitall(requests)
    change = np.array(relax(u))
    if sweeps % 5 == 0:
        cart.Allreduce(MPI.IN_PLACE, change, op=MPI.MAX)
        if change < 2e-3:
            break
serial = np.zeros((ROWS + 2, COLS * cart.size + 2))
serial[0] = 1
for _ in range(sweeps):
    relax(serial)
first = 1 + COLS * cart.coords[1]
np.testing.assert_allclose(u[1:-1, 1:-1], serial[1:-1, first : first + COLS])
for handle in [*requests, column, cart]:
    handle.Free()
print(f"rank {MPI.COMM_WORLD.rank} answer {sweeps} {u[1:-1, 1:-1].mean():.4g}\n", end="")
