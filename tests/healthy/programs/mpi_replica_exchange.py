# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on parallel tempering: alternating pair swaps, an abort hook, and a summary at exit."""

import argparse
import atexit
import logging
import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank = comm.rank
logging.basicConfig(filename=f"replica{rank}.log", level=logging.INFO)


def abort_on_error(*exc_info):
    sys.__excepthook__(*exc_info)
    comm.Abort(1)


sys.excepthook = abort_on_error
args = None
if rank == 0:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
args = comm.bcast(args)
rng, beta, swaps = np.random.default_rng(rank), 2.0**-rank, 0
walker = np.array([0.5 * rank, rank])  # Position and label.


@atexit.register
def summary():
    counts = comm.gather(swaps)
    if rank == 0:
        logging.getLogger("remd").info("swaps per replica: %s", counts)


for turn in range(args.rounds):
    for _ in range(20):
        trial = walker[0] + rng.normal()
        if np.log(rng.random()) < beta * (walker[0] ** 2 - trial**2):
            walker[0] = trial
    partner = rank + 1 if (rank + turn) % 2 == 0 else rank - 1
    if not 0 <= partner < comm.size:
        continue
    if rank < partner:
        other_beta, other_energy = comm.recv(source=partner, tag=turn)
        accept = np.log(rng.random()) < (beta - other_beta) * (walker[0] ** 2 - other_energy)
        comm.ssend(accept, dest=partner, tag=turn)
    else:
        comm.send((beta, walker[0] ** 2), dest=partner, tag=turn)
        accept = comm.recv(source=partner, tag=turn)
    if accept:
        comm.Sendrecv_replace(walker, dest=partner, source=partner)
        swaps += 1
assert sorted(comm.allgather(walker[1])) == list(range(comm.size))
print(f"rank {rank} answer {swaps} {walker[0]:.4g}\n", end="")
